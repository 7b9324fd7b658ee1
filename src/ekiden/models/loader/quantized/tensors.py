"""The stored tensors of quantized modules, each checked as it is taken."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from ekiden.backends.weights import FileWeight, Weight
from ekiden.errors import EkidenError
from ekiden.models.loader.quantized.weight import StackedWeight

_T = TypeVar("_T")

# Tensors of other types than floats keep safetensors' names. These read them as words.
_WORDS = {"I32": "int32", "I64": "int64"}
_WORDS |= dict.fromkeys(("I8", "U8", "F8_E4M3", "F8_E8M0"), "uint8")


@dataclass(frozen=True)
class Tensors:
    stored: Mapping[str, Weight]
    expert: tuple[int, int] | None = None  # (index, count): see only this slice of each tensor

    def has(self, name: str) -> bool:
        return name in self.stored

    def stems(self, suffix: str) -> list[str]:
        return [name.removesuffix(suffix) for name in self.stored if name.endswith(suffix)]

    def get(self, name: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> FileWeight:
        """A tensor with one of these types and shapes. A size of -1 stands for any."""
        tensor = self.stored.get(name)
        if not isinstance(tensor, FileWeight):
            raise EkidenError(
                f"The quantized checkpoint has no tensor {name}. "
                "It is incomplete, or does not match the quantization_config in its config.json."
            )
        if tensor.dtype not in dtypes:
            raise EkidenError(
                f"The tensor {name} is stored as {tensor.dtype}, but with this "
                f"quantization_config Ekiden reads only {' or '.join(dtypes)}."
            )
        if self.expert:
            shapes = tuple((self.expert[1], *shape) for shape in shapes)
        if not any(_fits(tensor.shape, shape) for shape in shapes):
            implied = " or ".join(str(list(shape)).replace("-1", "any") for shape in shapes)
            raise EkidenError(
                f"The tensor {name} has shape {list(tensor.shape)}, but the quantization_config "
                f"in config.json implies {implied}. Download the checkpoint again."
            )
        tensor = replace(tensor, dtype=_WORDS.get(tensor.dtype, tensor.dtype))
        if self.expert:
            return replace(tensor.rows(self.expert[0], self.expert[0] + 1), shape=tensor.shape[1:])
        return tensor

    def group_indices(self, name: str, inputs: int, group_size: int | None) -> FileWeight | None:
        """A g_idx tensor, or None if it leaves the inputs in order."""
        tensor = self.get(name, ("I32", "I64"), (inputs,))
        found, in_order = tensor.bits(), np.arange(inputs) // (group_size or inputs)
        if np.array_equal(found, in_order):
            return None
        if not np.array_equal(np.sort(found), in_order):
            raise EkidenError(
                f"The tensor {name} does not divide its {inputs} inputs into groups of "
                f"{group_size or inputs}. Download the checkpoint again."
            )
        return tensor

    def each_expert(self, name: str, read: Callable[["Tensors"], Weight], axes: int = 2) -> Weight:
        """Read a matrix, or a stack of them if the tensor `name` has more than `axes` axes."""
        shape = self.stored[name].shape
        if len(shape) != axes + 1 or 0 in shape:
            return read(self)
        experts = (replace(self, expert=(index, shape[0])) for index in range(shape[0]))
        return StackedWeight(tuple(map(read, experts)))


def first_that_fits(candidates: Sequence[_T], read: Callable[[_T], Weight]) -> Weight:
    """Where a config has settings for different modules, their tensors show which are whose."""
    errors = []
    for candidate in candidates:
        try:
            return read(candidate)
        except EkidenError as error:
            errors.append(error)
    raise errors[0]


def _fits(shape: tuple[int, ...], pattern: tuple[int, ...]) -> bool:
    return len(shape) == len(pattern) and all(
        size > 0 and wanted in (size, -1) for size, wanted in zip(shape, pattern, strict=True)
    )
