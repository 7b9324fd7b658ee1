"""A GGUF tensor as a `Weight`, with the converter's changes to its order and values undone."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Type

from ekiden.backends.interface import Array
from ekiden.backends.quantized import QuantizedWeight, Scheme
from ekiden.backends.weights import ITEM_BYTES, FileWeight, Weight
from ekiden.models.loader.gguf import blocks
from ekiden.models.loader.gguf.header import StoredTensor

FLOAT_TYPES = {Type.F32: "float32", Type.F16: "float16", Type.BF16: "bfloat16"}

Change = Literal["plus_one", "negative_exp"]  # what the converter did to the values


@dataclass(frozen=True)
class Reordering:
    """From index `start` on, the converter swapped the middle axes of this shape."""

    shape: tuple[int, int, int, int]
    start: int = 0

    @property
    def size(self) -> int:
        return self.start + math.prod(self.shape)

    def originals(self) -> Array:
        """The original index of each stored one."""
        moved = np.arange(self.start, self.size).reshape(self.shape).swapaxes(1, 2)
        return np.concatenate([np.arange(self.start), moved.ravel()])

    def positions(self) -> Array:
        """Where each original index is stored."""
        return np.argsort(self.originals())


@dataclass(frozen=True)
class GGUFWeight(Weight):
    tensor: StoredTensor
    dtype: str
    shape: tuple[int, ...]
    first_row: int = 0
    row_order: Reordering | None = None
    column_order: Reordering | None = None
    change: Change | None = None

    def rows(self, start: int, stop: int) -> Self:
        shape = (min(stop, self.shape[0]) - start, *self.shape[1:])
        return replace(self, first_row=self.first_row + start, shape=shape)

    def stored_bytes(self) -> Array:
        """[rows, bytes], with the rows in their original order."""
        tensor, start, stop = self.tensor, self.first_row, self.first_row + self.shape[0]
        row_bytes = tensor.num_bytes(math.prod(self.shape[1:]))

        def read(start: int, stop: int) -> Array:
            offset = tensor.offset + start * row_bytes
            return FileWeight(tensor.path, offset, "uint8", (stop - start, row_bytes)).bits()

        if self.row_order is None:
            return read(start, stop)
        rows = self.row_order.positions()[start:stop]
        lowest = int(rows.min())
        return np.asarray(read(lowest, int(rows.max()) + 1)[rows - lowest])

    def bits(self) -> Array:
        values, unsigned = self.stored_bytes(), f"<u{ITEM_BYTES[self.dtype]}"
        if self.change or self.tensor.type not in FLOAT_TYPES:
            values = quants.dequantize(values, self.tensor.type)
            if self.change == "plus_one":
                values = values - np.float32(1)
            elif self.change == "negative_exp":
                with np.errstate(divide="ignore"):  # the converter's exp may have underflowed
                    values = np.log(-values.astype(np.float64))
            values = values.astype(self.dtype)
        bits = values.view(unsigned).reshape(self.shape)
        return bits.take(self.column_order.positions(), axis=1) if self.column_order else bits


@dataclass(frozen=True)
class QuantizedGGUFWeight(GGUFWeight, QuantizedWeight):
    @property
    def scheme(self) -> Scheme:  # type: ignore[override]
        return blocks.SCHEMES[self.tensor.type]

    def bits(self) -> Array:
        return self.stored_bytes()

    def blocks(self) -> Array:
        return blocks.unpack(self.stored_bytes(), self.tensor.type, self.shape[1])

    def input_order(self) -> Array | None:
        return self.column_order.originals() if self.column_order else None


def make_weight(tensor: StoredTensor, change: Change | None = None) -> GGUFWeight:
    if change:
        return GGUFWeight(tensor, "float32", tensor.shape, change=change)
    if tensor.type in blocks.SCHEMES and len(tensor.shape) == 2:
        return QuantizedGGUFWeight(tensor, blocks.SCHEMES[tensor.type].name, tensor.shape)
    return GGUFWeight(tensor, FLOAT_TYPES.get(tensor.type, "float16"), tensor.shape)


def is_readable(kind: Type) -> bool:
    """Whether the gguf package can turn this type into floats."""
    try:
        quants.dequantize(np.zeros((1, GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True
