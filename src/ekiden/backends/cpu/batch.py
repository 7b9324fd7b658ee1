"""The KV pools, and the input arrays that kernels read in each forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ekiden.backends import kv_layout
from ekiden.backends.cpu import memory
from ekiden.backends.cpu.constants import SPAN, TASK_ROWS, WHOLE
from ekiden.backends.cpu.graph import Rows
from ekiden.backends.interface import ITEM_BYTES, Array
from ekiden.protocol.forward_batch import SequenceChunk

MAX_ROWS = 576  # six bands
MAX_LOGIT_ROWS = 64
MAX_PARTS = 1024  # rows times spans, over the chunks whose attention is divided by span


@dataclass(eq=False)
class CpuKVPool(kv_layout.KVPool):
    blocks: Array = field(default_factory=lambda: np.zeros((0, 0), np.uint8))
    tables: Array = field(default_factory=lambda: memory.integers(MAX_ROWS))  # one for each chunk
    _entries: Array | None = None  # what the tables point into

    def allocate(self, count: int) -> Array:
        size = self.group.block_bytes
        self.count, self.blocks = count, memory.reserve(count * size).reshape(count, size)
        return self.blocks

    def set_tables(self, chunks: Sequence[SequenceChunk], index: int) -> None:
        table_offsets, entries = self.join_tables(chunks, index)
        self._entries = np.array(entries, np.int64)
        address = self._entries.ctypes.data
        self.tables[: len(chunks)] = [address + 8 * origin for origin in table_offsets]


CpuLayerCache = kv_layout.LayerCache[CpuKVPool]


def locate(cache: CpuLayerCache) -> tuple[Array, int, int]:
    """The kernels' (tables, cells, block_values)."""
    pool = cache.pool
    cache_data = pool.blocks.ctypes.data + cache.offset * ITEM_BYTES[pool.format]
    return pool.tables, cache_data, pool.block_values


class CpuInputBatch:
    def __init__(self) -> None:
        self.rows, self.logit_rows = Rows(MAX_ROWS), Rows(MAX_LOGIT_ROWS)
        self.tokens = memory.integers(MAX_ROWS)
        self.positions = memory.integers(MAX_ROWS)
        self.row_chunks = memory.integers(MAX_ROWS)  # the chunk of each row
        self.logit_sources = memory.integers(MAX_LOGIT_ROWS)
        self.chunk_count, self.chunks = memory.integers(1), memory.integers(3 * MAX_ROWS)
        self.run_count, self.runs = memory.integers(1), memory.integers(4 * (MAX_ROWS + MAX_PARTS))
        self.join_count, self.joins = memory.integers(1), memory.integers(3 * MAX_ROWS)
        self.parts = Rows(MAX_PARTS)

    def fill(self, chunks: Sequence[SequenceChunk], logit_rows: Sequence[int]) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        row_chunks: list[int] = []
        extents: list[int] = []
        runs: list[int] = []
        joins: list[int] = []
        parts = 0
        for index, chunk in enumerate(chunks):
            row, count = len(tokens), len(chunk.tokens)
            tokens += chunk.tokens
            positions += range(chunk.start, chunk.start + count)
            row_chunks += [index] * count
            extents += row, count, chunk.start
            spans = (chunk.start + count - 1) // SPAN + 1
            if count <= TASK_ROWS and spans > 1 and parts + spans * count <= MAX_PARTS:
                # Split-KV decoding: a long context would otherwise get one thread per KV head.
                for span in range(spans):
                    runs += row, count, span, parts + span * count
                for offset in range(count):
                    joins += row + offset, parts + offset, count
                parts += spans * count
            else:
                for first in reversed(range(0, count, TASK_ROWS)):  # the longest tasks go first
                    runs += row + first, min(TASK_ROWS, count - first), WHOLE, 0
        self.tokens[: len(tokens)] = tokens
        self.positions[: len(tokens)] = positions
        self.row_chunks[: len(tokens)] = row_chunks
        self.chunks[: len(extents)] = extents
        self.runs[: len(runs)] = runs
        self.joins[: len(joins)] = joins
        self.logit_sources[: len(logit_rows)] = logit_rows
        self.chunk_count[0], self.run_count[0] = len(chunks), len(runs) // 4
        self.join_count[0] = len(joins) // 3
        self.rows.resize(len(tokens))
        self.logit_rows.resize(len(logit_rows))
