"""What the current pass holds, as one array of integers that reaches the device in one copy."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from torch import Tensor

from ekiden.backends.interface import Array
from ekiden.backends.kv_layout import Pool
from ekiden.protocol.forward_batch import SequenceChunk

RUN_ROWS = 64  # the most rows in a run of a pass that is not decoding
_ALIGNMENT = 4  # integers. Triton compiles afresh for a pointer that is not on 16 bytes


@dataclass(frozen=True)
class Shape:
    """The room in each part of the array. A pass that needs less is padded with empty rows."""

    rows: int
    slices: int
    runs: int  # neighbouring rows of one slice, which attention takes together
    outputs: int
    groups: int
    decoding: bool  # each row is a run of its own

    @staticmethod
    def for_decode(rows: int, groups: int) -> "Shape":
        return Shape(rows, rows, rows, rows, groups, decoding=True)

    @staticmethod
    def fitting(slices: Sequence[SequenceChunk], outputs: int, groups: int) -> "Shape":
        counts = [len(chunk.tokens) for chunk in slices]
        runs = sum(-(-count // RUN_ROWS) for count in counts)
        # One output at least, so that no operation meets an empty tensor.
        return Shape(sum(counts), len(slices), runs, max(outputs, 1), groups, decoding=False)

    def parts(self) -> list[slice]:
        """Where each field of a `Batch` lies. The tables' entries take all the rest."""
        sizes = [*[self.rows] * 3, self.outputs, 3 * self.slices, 4 * self.runs]
        sizes += [self.slices] * self.groups
        *starts, end = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
        return [*(slice(at, at + n) for at, n in zip(starts, sizes, strict=True)), slice(end, None)]


class Batch:
    """Views of a packed array on the device."""

    def __init__(self, shape: Shape, packed: Tensor) -> None:
        parts = [packed[part] for part in shape.parts()]
        self.decoding = shape.decoding
        self.tokens, self.positions, self.outputs = parts[0], parts[1], parts[3]
        self.owners = parts[2]  # the slice of each row, or -1
        self.slices = parts[4].view(-1, 3)  # first row, rows, first position
        self.runs = parts[5].view(-1, 4)  # the same, and the slice
        *self.origins, self.entries = parts[6:]  # as from Pool.join_tables


def pack(
    shape: Shape, slices: Sequence[SequenceChunk], outputs: Sequence[int], pools: Sequence[Pool]
) -> Array:
    tokens: list[int] = []
    positions: list[int] = []
    owners: list[int] = []
    extents: list[int] = []
    runs: list[int] = []
    step = 1 if shape.decoding else RUN_ROWS
    for index, chunk in enumerate(slices):
        row, count = len(tokens), len(chunk.tokens)
        tokens += chunk.tokens
        positions += range(chunk.start, chunk.start + count)
        owners += [index] * count
        extents += row, count, chunk.start
        for first in reversed(range(0, count, step)):  # the longest tasks go first
            runs += row + first, min(step, count - first), chunk.start + first, index
    owners += [-1] * (shape.rows - len(owners))
    fields: list[Sequence[int]] = [tokens, positions, owners, outputs, extents, runs]
    entries: list[int] = []
    for index, pool in enumerate(pools):
        origins, more = pool.join_tables(slices, index)
        fields.append([origin + len(entries) for origin in origins])
        entries += more
    parts = shape.parts()
    packed = np.zeros(parts[-1].start + len(entries), np.int32)
    for part, values in zip(parts, [*fields, entries], strict=True):
        packed[part][: len(values)] = values
    return packed
