"""The CPU as the runner sees it."""

from collections.abc import Callable, Sequence

from ekiden.backends.cpu import packing, sampler
from ekiden.backends.cpu.batch import MAX_LOGIT_ROWS, MAX_ROWS
from ekiden.backends.cpu.graph import Buffer, Graph, GraphReplayer
from ekiden.backends.cpu.operations import CpuOperations
from ekiden.backends.interface import Array
from ekiden.protocol.forward_batch import BlockCopy, SamplingMetadata, SequenceChunk
from ekiden.protocol.requests import Logprob


class CpuDevice(CpuOperations):
    max_rows = MAX_ROWS
    max_logit_rows = MAX_LOGIT_ROWS
    default_batched_tokens = 288  # larger chunks are no faster, and stall streams longer

    def __init__(self, block_size: int, dtype: str, threads: int, quantized: bool = False) -> None:
        """Arithmetic is always float32, so `dtype` decides only how keys and values are kept."""
        super().__init__(block_size, dtype, quantized)
        self._threads = threads

    def load(self, identity: str, digest: Callable[[], str]) -> str:
        self._weights, content = packing.load(self._matrices, identity, digest)
        return content

    def allocate(self, blocks: Sequence[int]) -> list[Array]:
        self._groups = self._ordered_pools()
        return [pool.allocate(count) for pool, count in zip(self._groups, blocks, strict=True)]

    def capture(self, model: Callable[[], Buffer]) -> None:
        self._graph, self._cos_sin = Graph(), {}
        self._logits = model()
        self._replayer = GraphReplayer(self._graph, self._threads)

    def copy(self, copy: BlockCopy) -> None:
        blocks = self._groups[copy.group].blocks
        blocks[copy.target] = blocks[copy.source]

    def forward(self, chunks: Sequence[SequenceChunk], logit_rows: Sequence[int]) -> Array:
        self._batch.fill(chunks, logit_rows)
        for index, pool in enumerate(self._groups):
            pool.set_tables(chunks, index)
        self._replayer.replay()
        return self._logits.values[: len(logit_rows)]

    def logprobs(self, logits: Array, wanted: Sequence[tuple[int, int, int]]) -> list[Logprob]:
        return [sampler.logprobs(logits[row], target, top) for row, target, top in wanted]

    def sample(
        self, logits: Array, wanted: Sequence[tuple[int, SamplingMetadata]]
    ) -> list[tuple[int, Logprob | None]]:
        return [sampler.sample(logits[row], metadata) for row, metadata in wanted]

    def synchronize(self) -> None:
        """Every call has already done so."""
