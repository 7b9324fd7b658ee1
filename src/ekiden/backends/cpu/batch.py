"""The pools, and the arrays through which kernels learn what the current pass holds."""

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
MAX_OUTPUTS = 64
MAX_PARTS = 1024  # rows times spans, over the slices whose attention is divided by span


@dataclass(eq=False)
class Pool(kv_layout.Pool):
    blocks: Array = field(default_factory=lambda: np.zeros((0, 0), np.uint8))
    tables: Array = field(default_factory=lambda: memory.integers(MAX_ROWS))  # one for each slice
    _entries: Array | None = None  # what the tables point into

    def allocate(self, count: int) -> Array:
        size = self.group.block_bytes
        self.count, self.blocks = count, memory.reserve(count * size).reshape(count, size)
        return self.blocks

    def point_at(self, slices: Sequence[SequenceChunk], index: int) -> None:
        origins, entries = self.join_tables(slices, index)
        self._entries = np.array(entries, np.int64)
        address = self._entries.ctypes.data
        self.tables[: len(slices)] = [address + 8 * origin for origin in origins]


Share = kv_layout.LayerCache[Pool]


def locate(share: Share) -> tuple[Array, int, int]:
    """The kernels' (tables, cells, block_values)."""
    pool = share.pool
    cells = pool.blocks.ctypes.data + share.offset * ITEM_BYTES[pool.format]
    return pool.tables, cells, pool.block_values


class Batch:
    def __init__(self) -> None:
        self.rows, self.output_rows = Rows(MAX_ROWS), Rows(MAX_OUTPUTS)
        self.tokens = memory.integers(MAX_ROWS)
        self.positions = memory.integers(MAX_ROWS)
        self.owners = memory.integers(MAX_ROWS)  # the slice of each row
        self.outputs = memory.integers(MAX_OUTPUTS)
        self.slice_count, self.slices = memory.integers(1), memory.integers(3 * MAX_ROWS)
        self.run_count, self.runs = memory.integers(1), memory.integers(4 * (MAX_ROWS + MAX_PARTS))
        self.join_count, self.joins = memory.integers(1), memory.integers(3 * MAX_ROWS)
        self.parts = Rows(MAX_PARTS)

    def fill(self, slices: Sequence[SequenceChunk], outputs: Sequence[int]) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        owners: list[int] = []
        extents: list[int] = []
        runs: list[int] = []
        joins: list[int] = []
        parts = 0
        for index, chunk in enumerate(slices):
            row, count = len(tokens), len(chunk.tokens)
            tokens += chunk.tokens
            positions += range(chunk.start, chunk.start + count)
            owners += [index] * count
            extents += row, count, chunk.start
            spans = (chunk.start + count - 1) // SPAN + 1
            if count <= TASK_ROWS and spans > 1 and parts + spans * count <= MAX_PARTS:
                # A few rows with a long context would otherwise keep one thread for each key head.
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
        self.owners[: len(tokens)] = owners
        self.slices[: len(extents)] = extents
        self.runs[: len(runs)] = runs
        self.joins[: len(joins)] = joins
        self.outputs[: len(outputs)] = outputs
        self.slice_count[0], self.run_count[0] = len(slices), len(runs) // 4
        self.join_count[0] = len(joins) // 3
        self.rows.resize(len(tokens))
        self.output_rows.resize(len(outputs))
