"""One GPU as the runner sees it. Whatever the interpreter cannot run is here, behind `_real`."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ekiden.backends.cuda import gpus, sampler
from ekiden.backends.cuda.batch import BatchShape, CudaInputBatch, pack
from ekiden.backends.cuda.operations import CudaOperations
from ekiden.backends.cuda.pools import StagedPool
from ekiden.errors import EkidenError
from ekiden.protocol.forward_batch import BlockCopy, BlockTable, SamplingMetadata, SequenceChunk
from ekiden.protocol.requests import Sampling

_GRAPH_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128)
_GRAPH_CHUNK_ROWS = 16  # a token and its draft tokens. Each row reads the KV cache separately
_GRAPH_INTEGERS = 2**22  # a pass with longer tables runs without a graph
_CONTEXT_BYTES = 768 * 2**20  # what the driver and libraries hold outside PyTorch's allocator


class CudaDevice(CudaOperations):
    max_rows = default_batched_tokens = 2048
    max_logit_rows = _GRAPH_ROWS[-1]
    logprobs = staticmethod(sampler.logprobs)
    sample = staticmethod(sampler.sample)

    def __init__(self, block_size: int, dtype: str, threads: int) -> None:
        self._real = not gpus.interpreted()
        torch.set_num_threads(threads)
        torch.set_float32_matmul_precision("highest")  # no TF32
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        if self._real:
            super().__init__(block_size, dtype, torch.device("cuda", 0), 4 * _multiprocessors())
        else:
            super().__init__(block_size, dtype, torch.device("cpu"), programs=4)
        self._graphs: dict[int, Callable[[], Tensor]] = {}

    def load(self, identity: str, digest: Callable[[], str]) -> str:
        with ThreadPoolExecutor(1) as beside, _explained("the weights", "Use a smaller model"):
            content = beside.submit(digest)
            for matrix in self._matrices:
                matrix.load(self._dtype, self._device)
            return content.result()

    def spare_bytes(self, model: Callable[[], Tensor], allowance: int | None) -> int:
        """What is left for the cache after the largest pass, of `allowance` or of what is free."""
        if not self._real:
            return 64 * 2**20
        self.allocate([1] * len(self._pools))
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        weights = torch.cuda.memory_reserved()
        with _explained("a step", "Use a smaller model"):
            self.dummy_run(model, self.max_rows)
        working = torch.cuda.max_memory_reserved() - weights
        torch.cuda.empty_cache()
        spare = int(torch.cuda.mem_get_info()[0] * gpus.MEMORY_SHARE)
        if allowance is not None:
            spare = min(spare, allowance - _CONTEXT_BYTES - weights)
        spare -= 2 * working  # graphs keep memory of their own
        if spare <= 0:
            raise EkidenError(
                f"The weights take {weights / 2**30:.1f} GiB, which leaves this engine no GPU "
                "memory for a cache. Use a smaller model, or fewer engines on each GPU."
            )
        return spare

    def dummy_run(self, model: Callable[[], Tensor], rows: int) -> None:
        """Run one long chunk and the costliest sampling. It overwrites block 0."""
        self._model, logit_rows = model, range(min(rows, self.max_logit_rows))
        tables = (BlockTable(0, (0,) * rows),) * len(self._groups)
        logits = self._run_eagerly([SequenceChunk((0,) * rows, 0, tables)], logit_rows)
        metadata = SamplingMetadata(Sampling(top_p=0.9, logprobs=1), 0, (0,), ())
        sampler.sample(logits, [(row, metadata) for row in logit_rows])

    def allocate(self, blocks: Sequence[int]) -> list[StagedPool]:
        self._graphs, self._groups = {}, self._ordered_pools()
        with _explained("the cache", "Lower --kv-cache-memory-bytes"):
            for index, (pool, count) in enumerate(zip(self._groups, blocks, strict=True)):
                pool.allocate(index, count, self._device)
        self.synchronize()
        return [StagedPool(pool) for pool in self._groups]

    def capture(self, model: Callable[[], Tensor]) -> None:
        self._model = model
        self._inputs = torch.empty(_GRAPH_INTEGERS, dtype=torch.int32, device=self._device)
        if not self._real:
            self._graphs = {rows: partial(self._decode, rows) for rows in _GRAPH_ROWS}
            return
        with _explained("a step", "Lower --kv-cache-memory-bytes"):
            memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
            for rows in reversed(_GRAPH_ROWS):  # the smaller ones reuse the largest one's memory
                self._graphs[rows] = self._capture_graph(rows, memory, stream)
            self.dummy_run(model, self.max_rows)  # so that no request waits for the compiler
        self.synchronize()

    def copy(self, copy: BlockCopy) -> None:
        pool = self._groups[copy.group]
        pool.block(copy.target).copy_(pool.block(copy.source))

    def forward(self, chunks: Sequence[SequenceChunk], logit_rows: Sequence[int]) -> Tensor:
        counts = [len(chunk.tokens) for chunk in chunks]
        rows = next((rows for rows in _GRAPH_ROWS if rows >= sum(counts)), None)
        if rows and max(counts) <= _GRAPH_CHUNK_ROWS and self._fill(rows, chunks, logit_rows):
            return self._graphs[rows]()[: len(logit_rows)]
        return self._run_eagerly(chunks, logit_rows)[: len(logit_rows)]

    def synchronize(self) -> None:
        if self._real:
            torch.cuda.current_stream().synchronize()

    def _run_eagerly(self, chunks: Sequence[SequenceChunk], logit_rows: Sequence[int]) -> Tensor:
        shape = BatchShape.fitting(chunks, len(logit_rows), len(self._groups))
        packed = torch.from_numpy(pack(shape, chunks, logit_rows, self._groups))
        self._begin(CudaInputBatch(shape, packed.to(self._device)))
        return self._model()

    def _fill(self, rows: int, chunks: Sequence[SequenceChunk], logit_rows: Sequence[int]) -> bool:
        """Put a pass where the graphs read it, if it fits."""
        packed = pack(
            BatchShape.for_decode(rows, len(self._groups)), chunks, logit_rows, self._groups
        )
        if fits := len(packed) <= len(self._inputs):
            self._inputs[: len(packed)].copy_(torch.from_numpy(packed))
        return fits

    def _decode(self, rows: int) -> Tensor:
        self._begin(CudaInputBatch(BatchShape.for_decode(rows, len(self._groups)), self._inputs))
        return self._model()

    def _capture_graph(
        self, rows: int, memory: Any, stream: torch.cuda.Stream
    ) -> Callable[[], Tensor]:
        self._fill(rows, [], [])  # all padding, which touches no block
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self._decode(rows)  # compiling and loading kernels cannot be captured
        with torch.cuda.graph(graph, pool=memory, stream=stream):
            logits = self._decode(rows)

        def replay() -> Tensor:
            graph.replay()
            return logits

        return replay


def _multiprocessors() -> int:
    try:
        torch.ones(1, device="cuda").item()  # only a kernel shows that this build suits the card
        count: int = torch.cuda.get_device_properties(0).multi_processor_count
    except RuntimeError as error:
        reason = str(error).partition("\n")[0].rstrip(".")
        raise EkidenError(
            f"PyTorch cannot use the GPU: {reason}. Check that the card is free and that this "
            "build of PyTorch suits it and its driver, or use --device cpu."
        ) from None
    return count


@contextmanager
def _explained(what: str, advice: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise EkidenError(
            f"The GPU has too little free memory for {what}. {advice}, "
            "or run fewer engines on each GPU."
        ) from None
