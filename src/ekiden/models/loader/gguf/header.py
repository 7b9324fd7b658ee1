"""A GGUF file's metadata and list of tensors, checked against the file's size.

`gguf.GGUFReader` makes several arrays for every string, which takes seconds for one vocabulary.
"""

import math
import mmap
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from ekiden.errors import EkidenError
from ekiden.models.loader.gguf.parts import MAGIC, find_parts

T = TypeVar("T")

_FORMATS = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
_LENGTH = struct.Struct("<Q")
_MAX_DIMENSIONS = 4


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    offset: int
    type: GGMLQuantizationType
    shape: tuple[int, ...]  # in NumPy's order, which is the reverse of the file's

    def num_bytes(self, values: int) -> int:
        block_values, block_bytes = GGML_QUANT_SIZES[self.type]
        return values // block_values * block_bytes


@dataclass(frozen=True)
class Header:
    """Of all the parts together."""

    paths: list[Path]
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """`{arch}` in a key stands for the architecture. With no default, the key is required."""
        key = self._spell(key)
        value = self.metadata.get(key, default)
        if type(value) is not kind:
            found = "is missing" if value is None else f"is {value!r:.60}, not one {kind.__name__}"
            raise self.error(f"has unusable metadata: {key} {found}.")
        return value

    def get_list(self, key: str, kind: type[T], length: int | None = None) -> list[T]:
        values = self.get(key, list)
        if not values or type(values[0]) is not kind or length not in (None, len(values)):
            raise self.error(
                f"has unusable metadata: {self._spell(key)} has the wrong type or length."
            )
        return values

    def value(self, key: str) -> object:
        """Unchecked, and None if it is absent."""
        return self.metadata.get(self._spell(key))

    def error(self, problem: str) -> EkidenError:
        return EkidenError(f"{self.paths[0]} {problem}")

    def _spell(self, key: str) -> str:
        return key.replace("{arch}", str(self.metadata.get("general.architecture")))


def read_header(first: Path, with_vocabulary: bool = False) -> Header:
    paths = find_parts(first)
    parts = [_read_part(path, with_vocabulary) for path in paths]
    for index, part in enumerate(parts):
        number, count = part.get("split.no", int, 0), part.get("split.count", int, 1) or 1
        if (number, count) != (index, len(paths)):
            raise part.error(
                f"is part {number + 1} of {count}, so its name must end in "
                f"-{number + 1:05}-of-{count:05}.gguf, with the other parts beside it."
            )
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    header = Header(paths, parts[0].metadata, tensors)
    if len(paths) > 1 and header.get("split.tensors.count", int) != len(tensors):
        raise header.error("and its other parts do not belong together. Download them again.")
    return header


def _read_part(path: Path, with_vocabulary: bool) -> Header:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _parse(path, _Reader(data), with_vocabulary)
    except (struct.error, ValueError, KeyError, OverflowError):
        raise EkidenError(
            f"{path} is cut off or damaged in its header. Download it again."
        ) from None
    except OSError as error:
        raise EkidenError(f"Cannot read {path}: {error.strerror}.") from None


def _parse(path: Path, reader: "_Reader", with_vocabulary: bool) -> Header:
    header = Header([path], {}, {})
    version = reader.number("I")
    if version not in (2, 3):
        found = f"has GGUF version {version}" if version % 2**16 else "is big-endian"
        raise header.error(f"{found}. Ekiden reads little-endian files of versions 2 and 3.")
    num_tensors, num_keys = reader.numbers("Q", 2)
    for _ in range(num_keys):
        key = reader.string()
        skip = key.startswith("tokenizer.") and not with_vocabulary
        header.metadata[key] = reader.value(skip)
    entries = [reader.tensor_entry() for _ in range(num_tensors)]
    alignment = header.get("general.alignment", int, GGUF_DEFAULT_ALIGNMENT)
    if alignment < 1:
        raise ValueError("alignment")
    start = reader.position + -reader.position % alignment
    end, target = 0, path.resolve()
    for name, shape, number, offset in entries:
        if number not in GGML_QUANT_SIZES:
            raise header.error(
                f"stores {name} in the unknown type {number}. "
                "Choose another quantization, or upgrade the gguf package."
            )
        tensor = StoredTensor(target, start + offset, GGMLQuantizationType(number), shape)
        if shape[-1] % GGML_QUANT_SIZES[tensor.type][0]:
            raise ValueError("a row ends within a block")
        header.tensors[name] = tensor
        end = max(end, tensor.offset + tensor.num_bytes(math.prod(shape)))
    if end > reader.size:
        raise header.error(
            f"is cut off: it has {reader.size:,} of its {end:,} bytes. Download it again."
        )
    return header


class _Reader:
    """Reading beyond the end raises `struct.error`, and an unknown type `KeyError`."""

    def __init__(self, data: mmap.mmap) -> None:
        self._data, self.size, self.position = data, len(data), len(MAGIC)

    def numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = struct.Struct(f"<{count}{code}")
        values = layout.unpack_from(self._data, self.position)
        self.position += layout.size
        return values

    def number(self, code: str) -> Any:
        return self.numbers(code, 1)[0]

    def string(self) -> str:
        return self._strings(1, skip=False)[0]

    def value(self, skip: bool) -> Any:
        """With `skip`, a list of strings comes back empty."""
        kind = self.number("I")
        if kind == GGUFValueType.STRING:
            return self.string()
        if kind == GGUFValueType.FLOAT32:  # as it was written: 1e-05, not 9.99999974e-06
            return float(str(np.float32(self.number("f"))))
        if kind != GGUFValueType.ARRAY:
            return self.number(_FORMATS[kind])
        kind, count = self.number("I"), self.number("Q")
        if kind == GGUFValueType.STRING:
            return self._strings(count, skip)
        return list(self.numbers(_FORMATS[kind], count))

    def tensor_entry(self) -> tuple[str, tuple[int, ...], int, int]:
        """Its name, shape, type and offset."""
        name, rank = self.string(), self.number("I")
        if not 0 < rank <= _MAX_DIMENSIONS:
            raise ValueError("rank")
        return name, self.numbers("Q", rank)[::-1], self.number("I"), self.number("Q")

    def _strings(self, count: int, skip: bool) -> list[str]:
        data, end, strings = self._data, self.position, []
        for _ in range(count):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            if end > self.size:
                raise struct.error
            if not skip:
                strings.append(data[start:end].decode(errors="replace"))
        self.position = end
        return strings
