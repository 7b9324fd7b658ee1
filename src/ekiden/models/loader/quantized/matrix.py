"""A matrix of codes, scales or zero points in a file, however it is packed."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ekiden.backends.weights import ITEM_BYTES, FileWeight
from ekiden.errors import EkidenError


@dataclass(frozen=True)
class Layout:
    transposed: bool = False  # the file holds [inputs, outputs]
    # The axis along which neighbouring values share a word, lowest bits first.
    packed: Literal["inputs", "outputs"] | None = None
    bits: int = 8  # of each packed value
    slots: tuple[int, ...] | None = None  # where in a word each output is, if not in order
    addend: int = 0  # added to each word, with wraparound, before it is unpacked
    height: int = 1  # the outputs that share each stored row, as in a grid of block scales


@dataclass(frozen=True)
class Matrix:
    """Read as [outputs, columns], a few outputs at a time."""

    tensor: FileWeight
    layout: Layout = Layout()

    def words(self, start: int, stop: int) -> NDArray[Any]:
        """The stored words that hold these outputs."""
        step = self._outputs_per_row
        first, end = start // step, -(-stop // step)
        if self.layout.transposed:
            return _read_columns(self.tensor, first, end)
        return self.tensor.rows(first, end).bits()

    def values(self, start: int, stop: int) -> NDArray[Any]:
        """As unsigned integers. A row that is packed along the inputs keeps its padding."""
        layout, words, step = self.layout, self.words(start, stop), self._outputs_per_row
        if layout.addend:
            words += layout.addend
        if layout.packed == "inputs":
            return _split_nibbles(words.view(np.uint8)) if layout.bits == 4 else words.view("u1")
        if layout.packed == "outputs":
            values = np.empty((len(words), step, words.shape[1]), np.uint8)
            for output, slot in enumerate(layout.slots or range(step)):
                values[:, output] = words >> (slot * layout.bits)
            values &= 2**layout.bits - 1
            return values.reshape(-1, words.shape[1])[start % step :][: stop - start]
        return words if step == 1 else words[np.arange(start, stop) // step - start // step]

    @property
    def _outputs_per_row(self) -> int:
        if self.layout.packed == "outputs":
            return 8 * ITEM_BYTES[self.tensor.dtype] // self.layout.bits
        return self.layout.height


def row_scale_shapes(outputs: int) -> list[tuple[int, ...]]:
    """The ways to store one value for each output, or one for them all."""
    return [(outputs, 1), (outputs,), (1, 1), (1,), ()]


def broadcast(tensor: FileWeight, outputs: int, addend: int = 0) -> Matrix:
    """A tensor with a row for each output, or one row for them all. It may lack axes of size 1."""
    shape = (*tensor.shape, 1, 1)[:2]
    return Matrix(replace(tensor, shape=shape), Layout(addend=addend, height=outputs // shape[0]))


def _split_nibbles(pairs: NDArray[Any]) -> NDArray[Any]:
    wide = pairs.astype("<u2")
    wide |= wide << 4
    wide &= 0x0F0F
    return wide.view(np.uint8)


def _read_columns(tensor: FileWeight, start: int, stop: int) -> NDArray[Any]:
    """Some columns, as rows. The file is mapped, so that the other columns are not copied."""
    dtype = f"<u{ITEM_BYTES[tensor.dtype]}"
    try:
        whole = np.memmap(tensor.path, dtype, "r", tensor.offset, tensor.shape)
    except (OSError, ValueError) as error:
        raise EkidenError(f"{tensor.path} changed or failed while being read: {error}.") from None
    # Gathering the columns first keeps the transposition within the cache.
    return np.array(whole[:, start:stop]).T.copy()
