"""The order of the values in a block. Every back end keeps to it, so any two can hand off.

A block holds its group's layers one after another. Within a layer:

- Attention is [head][page]. A page holds gcd(block size, PANEL) positions: their keys as
  [head_dim][position], then their values as [position][head_dim].
- A convolution is [CONV_CHANNELS channels][kernel size - 1 inputs, oldest first][channel].
- A scan is [head][PANEL channels][state size][channel].
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from ekiden.backends.interface import ITEM_BYTES
from ekiden.kv_cache.layout import Group, Kind, Layout
from ekiden.protocol.forward_batch import SequenceChunk

PANEL = 16
CONV_CHANNELS = 256
NO_WINDOW = 2**30

_ENCODING = "v1"  # change it whenever the order of the values in a block changes


@dataclass(eq=False)
class KVPool:
    """A group's memory. Its blocks grow as layers claim their shares, until it is allocated."""

    kind: Kind
    window: int
    format: str
    block_size: int
    block_values: int = 0
    count: int = 0  # of blocks

    @property
    def group(self) -> Group:
        return Group(self.kind, self.block_values * ITEM_BYTES[self.format], self.window)

    @property
    def page_size(self) -> int:
        return math.gcd(self.block_size, PANEL)

    @property
    def effective_window(self) -> int:
        """How many positions a query sees."""
        return min(self.window or NO_WINDOW, NO_WINDOW)

    def join_tables(
        self, chunks: Sequence[SequenceChunk], index: int
    ) -> tuple[list[int], list[int]]:
        """Return (origins, entries): block b of chunk s is entries[origins[s] + b].

        Kernels check no bounds, so a table that would send them astray stops here.
        """
        table_offsets: list[int] = []
        entries: list[int] = []
        for chunk in chunks:
            table = chunk.tables[index]
            oldest = newest = first = 0
            if self.kind is not Kind.STATE:
                oldest = max(chunk.start - self.effective_window + 1, 0) // self.block_size
                newest = (chunk.start + len(chunk.tokens) - 1) // self.block_size
                first = table.first
            if oldest < first or newest >= first + len(table.blocks):
                raise ValueError(f"a table of group {index} does not cover its chunk")
            table_offsets.append(len(entries) - oldest)
            entries += table.blocks[oldest - first : newest - first + 1]
        if entries and (min(entries) < 0 or max(entries) >= self.count):
            raise ValueError(f"a table of group {index} names a block outside the pool")
        return table_offsets, entries


P = TypeVar("P", bound=KVPool)


@dataclass(frozen=True)
class LayerCache(Generic[P]):
    """One layer's part of every block of a pool."""

    pool: P
    offset: int  # in values
    heads: int
    dim: int
    size: int = 0  # a scan's state size, or a convolution's taps


class Caches(Generic[P]):
    """The `Backend` operations that declare caches, and the layout that results."""

    def __init__(self, pool_type: type[P], block_size: int, dtype: str) -> None:
        self._pool_type = pool_type
        self._block_size = block_size
        # bfloat16 would keep three bits fewer of each key and value.
        self._cache_format = "float32" if dtype == "float32" else "float16"
        self._pools: dict[tuple[Kind, int], P] = {}

    def attention_cache(self, heads: int, head_dim: int, window: int | None) -> LayerCache[P]:
        kind = Kind.WINDOW if window else Kind.FULL
        values = heads * self._block_size * 2 * head_dim
        return LayerCache(*self._claim(kind, window or 0, values), heads, head_dim)

    def conv_cache(self, channels: int, kernel_size: int) -> LayerCache[P]:
        values = (kernel_size - 1) * (channels + -channels % CONV_CHANNELS)
        return LayerCache(*self._claim(Kind.STATE, 0, values), 1, channels, kernel_size)

    def ssm_cache(self, heads: int, head_dim: int, state_size: int) -> LayerCache[P]:
        values = heads * (head_dim + -head_dim % PANEL) * state_size
        return LayerCache(*self._claim(Kind.STATE, 0, values), heads, head_dim, state_size)

    def layout(self) -> Layout:
        groups = tuple(pool.group for pool in self._ordered_pools())
        return Layout(groups, self._block_size, f"{_ENCODING}-{self._cache_format}")

    def _ordered_pools(self) -> list[P]:
        return sorted(self._pools.values(), key=lambda p: (list(Kind).index(p.kind), p.window))

    def _claim(self, kind: Kind, window: int, values: int) -> tuple[P, int]:
        if (kind, window) not in self._pools:
            # Rounding errors in a recurrent state pile up, so it is always float32.
            format = "float32" if kind is Kind.STATE else self._cache_format
            self._pools[kind, window] = self._pool_type(kind, window, format, self._block_size)
        pool = self._pools[kind, window]
        pool.block_values += values
        return pool, pool.block_values - values
