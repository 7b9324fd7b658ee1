"""The weight that every layout becomes: scale * (code - zero point), in groups of inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ekiden.backends.quantized import QuantizedWeight, Scheme
from ekiden.backends.weights import FileWeight, Weight, to_floats
from ekiden.errors import EkidenError
from ekiden.models.loader.quantized.matrix import Matrix


@dataclass(frozen=True)
class GroupedWeight(QuantizedWeight):
    scheme: Scheme
    shape: tuple[int, ...]
    codes: Matrix
    scales: Matrix
    group_size: int | None = None  # None is a whole row
    zero_points: Matrix | None = None
    group_indices: FileWeight | None = None  # the group of each input, with act-order
    first_row: int = 0

    @property
    def dtype(self) -> str:  # type: ignore[override]
        return self.scheme.name

    def rows(self, start: int, stop: int) -> "GroupedWeight":
        shape = (min(stop, self.shape[0]) - start, self.shape[1])
        return replace(self, shape=shape, first_row=self.first_row + start)

    def input_order(self) -> NDArray[Any] | None:
        if self.group_indices is None:
            return None
        return np.argsort(self.group_indices.bits(), kind="stable")

    def bits(self) -> NDArray[Any]:
        """The stored words, which are quicker to read than the blocks, and how to read them."""
        matrices = [m for m in (self.codes, self.scales, self.zero_points) if m]
        layouts = repr([self.group_size, *((m.tensor.dtype, m.layout) for m in matrices)])
        pieces = [np.frombuffer(layouts.encode(), np.uint8)]
        pieces += [matrix.words(*self._span) for matrix in matrices]
        if self.group_indices:
            pieces.append(self.group_indices.bits())
        return np.concatenate([piece.ravel().view(np.uint8) for piece in pieces])

    def blocks(self) -> NDArray[Any]:
        scheme, (rows, inputs) = self.scheme, self.shape
        blocks = scheme.new_blocks(rows, inputs)
        codes = self.codes.values(*self._span)[:, :inputs]
        if (order := self.input_order()) is not None:
            codes = codes.take(order, axis=1)
        if padding := -inputs % scheme.block:
            codes = np.pad(codes, ((0, 0), (0, padding)))
        blocks["codes"] = codes.reshape(*blocks.shape, scheme.block)
        groups = np.arange(0, inputs, scheme.block) // (self.group_size or inputs)
        blocks["scale"] = self._read_scales()[:, groups]
        if self.zero_points:
            zero_points = self.zero_points.values(*self._span).astype(np.int16) - scheme.zero
            if scheme.offset:
                blocks["zero_point"] = zero_points[:, groups]
            elif zero_points.any():
                raise EkidenError(
                    f"config.json calls the quantization symmetric, but the zero points in "
                    f"{self.zero_points.tensor.path} are not. Check its sym and checkpoint_format."
                )
        return blocks

    @property
    def _span(self) -> tuple[int, int]:
        return self.first_row, self.first_row + self.shape[0]

    def _read_scales(self) -> NDArray[Any]:
        stored, dtype = self.scales.values(*self._span), self.scales.tensor.dtype
        if dtype != "uint8":
            return to_floats(stored, dtype)
        bias = 128 if self.scheme.codes == "fp4" else 127  # FP4_VALUES are doubled
        return np.asarray(np.ldexp(np.float32(1), stored.astype(np.int32) - bias))


@dataclass(frozen=True)
class StackedWeight(Weight):
    """[experts, outputs, inputs]"""

    experts: tuple[Weight, ...]

    @property
    def dtype(self) -> str:  # type: ignore[override]
        return self.experts[0].dtype

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return len(self.experts), *self.experts[0].shape

    def rows(self, start: int, stop: int) -> "StackedWeight":
        return StackedWeight(self.experts[start:stop])

    def unstack(self) -> Sequence[Weight]:
        return self.experts

    def bits(self) -> NDArray[Any]:
        return np.concatenate([expert.bits() for expert in self.experts])

    def floats(self) -> NDArray[Any]:
        return np.stack([expert.floats() for expert in self.experts])
