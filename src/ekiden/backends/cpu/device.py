"""The CPU as the runner sees it."""

from collections.abc import Callable, Sequence

from ekiden.backends.cpu import packing, sampler
from ekiden.backends.cpu.batch import MAX_OUTPUTS, MAX_ROWS
from ekiden.backends.cpu.graph import Buffer, Player, Tape
from ekiden.backends.cpu.operations import Operations
from ekiden.backends.interface import Array
from ekiden.protocol.forward_batch import BlockCopy, SamplingMetadata, SequenceChunk
from ekiden.protocol.requests import Logprob


class Cpu(Operations):
    max_rows = MAX_ROWS
    max_outputs = MAX_OUTPUTS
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

    def prepare(self, model: Callable[[], Buffer]) -> None:
        self._tape, self._angles = Tape(), {}
        self._scores = model()
        self._player = Player(self._tape, self._threads)

    def copy(self, copy: BlockCopy) -> None:
        blocks = self._groups[copy.group].blocks
        blocks[copy.target] = blocks[copy.source]

    def forward(self, slices: Sequence[SequenceChunk], outputs: Sequence[int]) -> Array:
        self._batch.fill(slices, outputs)
        for index, pool in enumerate(self._groups):
            pool.point_at(slices, index)
        self._player.play()
        return self._scores.values[: len(outputs)]

    def score(self, scores: Array, wanted: Sequence[tuple[int, int, int]]) -> list[Logprob]:
        return [sampler.score(scores[row], target, top) for row, target, top in wanted]

    def draw(
        self, scores: Array, wanted: Sequence[tuple[int, SamplingMetadata]]
    ) -> list[tuple[int, Logprob | None]]:
        return [sampler.draw(scores[row], draw) for row, draw in wanted]

    def finish(self) -> None:
        """Every call has already done so."""
