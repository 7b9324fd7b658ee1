"""The CPU as the runner sees it."""

from collections.abc import Callable, Sequence

from ekiden.backends.cpu import packing, sampling
from ekiden.backends.cpu.batch import MAX_OUTPUTS, MAX_ROWS, Pool
from ekiden.backends.cpu.operations import Operations
from ekiden.backends.cpu.tape import Buffer, Player, Tape
from ekiden.backends.interface import Array
from ekiden.cache.layout import Kind, Layout
from ekiden.protocol.steps import Copy, Slice

_ENCODING = "cpu-v1"  # change it whenever the order of the values in a block changes


class Cpu(Operations):
    max_rows = MAX_ROWS
    max_outputs = MAX_OUTPUTS
    score = staticmethod(sampling.score)
    draw = staticmethod(sampling.draw)

    def __init__(self, block_size: int, dtype: str, threads: int) -> None:
        """Arithmetic is always float32, so `dtype` decides only how keys and values are kept."""
        # bfloat16 would keep three bits fewer of each.
        super().__init__(block_size, "float32" if dtype == "float32" else "float16")
        self._threads = threads

    def layout(self) -> Layout:
        groups = tuple(pool.group for pool in self._ordered_pools())
        return Layout(groups, self._block_size, f"{_ENCODING}-{self._cache_format}")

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

    def copy(self, copy: Copy) -> None:
        blocks = self._groups[copy.group].blocks
        blocks[copy.target] = blocks[copy.source]

    def forward(self, slices: Sequence[Slice], outputs: Sequence[int]) -> Array:
        self._batch.fill(slices, outputs)
        for index, pool in enumerate(self._groups):
            pool.point_at(slices, index, self._block_size)
        self._player.play()
        return self._scores.values[: len(outputs)]

    def _ordered_pools(self) -> list[Pool]:
        return sorted(self._pools.values(), key=lambda p: (list(Kind).index(p.kind), p.window))
