"""The pools, and the arrays through which kernels learn what the current pass holds."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ekiden.backends import blocks
from ekiden.backends.cpu import memory
from ekiden.backends.cpu.shapes import TASK_ROWS
from ekiden.backends.cpu.tape import Rows
from ekiden.backends.interface import ITEM_BYTES, Array
from ekiden.protocol.steps import Slice

MAX_ROWS = 576  # six bands
MAX_OUTPUTS = 64


@dataclass(eq=False)
class Pool(blocks.Pool):
    blocks: Array = field(default_factory=lambda: np.zeros((0, 0), np.uint8))
    tables: Array = field(default_factory=lambda: memory.integers(MAX_ROWS))  # one for each slice
    _entries: Array | None = None  # what the tables point into

    def allocate(self, count: int) -> Array:
        size = self.group.block_bytes
        self.count, self.blocks = count, memory.reserve(count * size).reshape(count, size)
        return self.blocks

    def point_at(self, slices: Sequence[Slice], index: int) -> None:
        origins, entries = self.join_tables(slices, index)
        self._entries = np.array(entries, np.int64)
        address = self._entries.ctypes.data
        self.tables[: len(slices)] = [address + 8 * origin for origin in origins]


Share = blocks.Share[Pool]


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
        self.run_count, self.runs = memory.integers(1), memory.integers(2 * MAX_ROWS)

    def fill(self, slices: Sequence[Slice], outputs: Sequence[int]) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        owners: list[int] = []
        extents: list[int] = []
        runs: list[int] = []
        for index, piece in enumerate(slices):
            row, count = len(tokens), len(piece.tokens)
            tokens += piece.tokens
            positions += range(piece.start, piece.start + count)
            owners += [index] * count
            extents += row, count, piece.start
            for first in reversed(range(0, count, TASK_ROWS)):  # the longest tasks go first
                runs += row + first, min(TASK_ROWS, count - first)
        self.tokens[: len(tokens)] = tokens
        self.positions[: len(tokens)] = positions
        self.owners[: len(tokens)] = owners
        self.slices[: len(extents)] = extents
        self.runs[: len(runs)] = runs
        self.outputs[: len(outputs)] = outputs
        self.slice_count[0], self.run_count[0] = len(slices), len(runs) // 2
        self.rows.resize(len(tokens))
        self.output_rows.resize(len(outputs))
