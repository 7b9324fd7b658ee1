"""Matrices in the order that the kernels read them, mapped from one file that workers share.

The file holds the matrices, then the checkpoint's digest, then a checksum of both.

A matrix is a row of panels, each of 16 outputs. In int8, a panel is cut into groups of 64 inputs.
A group holds a float32 scale for each output, then its weights as [32 pairs][16 outputs][2].
"""

import hashlib
import mmap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ekiden.backends.cpu import memory
from ekiden.backends.cpu.constants import GROUP, GROUP_WORDS, LANES, PLAIN, STRIP, round_up
from ekiden.backends.cpu.disk_cache import DiskCache
from ekiden.backends.interface import ITEM_BYTES, Array, Weight

_DISK_CACHE = DiskCache("weights-v1", max_entries=64, max_bytes=32 * 2**30)
_PIECE_BYTES = 2**22  # of a matrix held at once while packing
_PAGE_BYTES = 2**21  # whole, aligned writes let the system cache the file in huge pages
_DIGEST_BYTES = 32


@dataclass
class Packed:
    """One matrix, or one for each expert. A gated strip is a panel of gate and a panel of up."""

    experts: Sequence[Sequence[Weight]]
    epilogue: int
    bias: Array | None = None
    quantized: bool = False
    address: int = 0

    @property
    def format(self) -> str:
        if self.quantized:
            return "int8"
        formats = {part.dtype for parts in self.experts for part in parts}
        return formats.pop() if len(formats) == 1 else "float32"

    @property
    def in_features(self) -> int:
        return self.experts[0][0].shape[1]

    @property
    def width(self) -> int:
        parts = self.experts[0]
        return sum(part.shape[0] for part in parts) if self.epilogue == PLAIN else parts[0].shape[0]

    @property
    def strips(self) -> int:
        return -(-self.width // (STRIP if self.epilogue == PLAIN else LANES))

    @property
    def groups(self) -> int:
        return -(-self.in_features // GROUP)

    @property
    def size(self) -> int:
        if self.quantized:
            return len(self.experts) * self.strips * 2 * self.groups * GROUP_WORDS * 4
        return len(self.experts) * self.strips * STRIP * self.in_features * ITEM_BYTES[self.format]


def interleave(gate: Array, up: Array) -> Array:
    """Alternate 16 rows of each."""
    rows, rest = round_up(len(gate), LANES), gate.shape[1:]
    panels = [_pad(half, rows).reshape(-1, LANES, *rest) for half in (gate, up)]
    return np.stack(panels, axis=1).reshape(-1, *rest)


def load(matrices: Sequence[Packed], identity: str, digest: Callable[[], str]) -> tuple[Array, str]:
    """Set each matrix's address. Return the memory that holds them, and the digest."""
    size = sum(matrix.size for matrix in matrices)

    def contents() -> Iterator[bytes]:
        for matrix in matrices:
            yield from _pack(matrix)
        yield bytes.fromhex(digest())

    plan = repr((identity, [(m.experts, m.epilogue, m.format) for m in matrices]))
    key = hashlib.sha256(plan.encode()).hexdigest()[:32]
    data = _DISK_CACHE.get_or_create(
        key, lambda path: _map(path, size), lambda: _sealed(contents())
    )
    if data is None:
        data, at = memory.reserve(size + _DIGEST_BYTES), 0
        for piece in contents():
            data[at : at + len(piece)] = np.frombuffer(piece, np.uint8)
            at += len(piece)
    address = data.ctypes.data
    for matrix in matrices:
        matrix.address = address
        address += matrix.size
    return data, data[size:].tobytes().hex()


def _pad(rows: Array, count: int) -> Array:
    missing = np.zeros((count - len(rows), *rows.shape[1:]), rows.dtype)
    return np.concatenate([rows, missing]) if len(missing) else rows


def _pack(matrix: Packed) -> Iterator[bytes]:
    format, in_features = matrix.format, matrix.in_features
    step = round_up(_PIECE_BYTES // (4 * in_features) + 1, STRIP)
    for parts in matrix.experts:
        for start in range(0, matrix.width, step):
            if matrix.epilogue == PLAIN:
                rows = _read(parts, start, start + step, format)
            else:
                rows = interleave(*(_read([part], start, start + step, format) for part in parts))
            rows = _pad(rows, round_up(len(rows), STRIP))
            if format == "int8":
                yield _quantize(rows)
            elif format == "bfloat16":  # outputs i and i + 8 share a word
                yield rows.reshape(-1, 2, LANES // 2, in_features).transpose(0, 3, 2, 1).tobytes()
            else:
                yield rows.reshape(-1, LANES, in_features).transpose(0, 2, 1).tobytes()


@np.errstate(all="ignore")
def _quantize(rows: Array) -> bytes:
    """Round each group to the nearest of 255 even steps between its extreme and the opposite."""
    panels = len(rows) // LANES
    values = np.pad(rows, ((0, 0), (0, -rows.shape[1] % GROUP))).reshape(panels, LANES, -1, GROUP)
    scales = np.abs(values).max(axis=-1) / np.float32(127)
    steps = np.rint(values / np.where(scales > 0, scales, 1)[..., None]).clip(-127, 127)
    pairs = steps.astype(np.int8).view(np.uint16).transpose(0, 2, 3, 1)
    parts = (scales.transpose(0, 2, 1), pairs.reshape(panels, -1, GROUP // 2 * LANES))
    return np.concatenate([part.copy().view(np.uint8) for part in parts], axis=-1).tobytes()


def _read(parts: Sequence[Weight], start: int, stop: int, format: str) -> Array:
    """Rows [start, stop) of the stacked parts."""
    pieces = []
    for part in parts:
        if start < part.shape[0] and stop > 0:
            piece = part.rows(max(start, 0), stop)
            pieces.append(piece.floats() if format in ("float32", "int8") else piece.bits())
        start, stop = start - part.shape[0], stop - part.shape[0]
    return np.concatenate(pieces)


def _page_sum(page: bytes | Array) -> bytes:
    """A plain sum runs at the speed of memory, so every start can afford to check every page."""
    return bytes(np.frombuffer(page, np.uint64).sum().tobytes())


def _sealed(pieces: Iterable[bytes]) -> Iterator[bytes]:
    checksum, waiting = hashlib.sha256(), bytearray()
    for piece in pieces:
        waiting += piece
        while len(waiting) >= _PAGE_BYTES:
            page = bytes(waiting[:_PAGE_BYTES])
            del waiting[:_PAGE_BYTES]
            checksum.update(_page_sum(page))
            yield page
    if waiting:
        checksum.update(_page_sum(bytes(waiting)))
    yield bytes(waiting) + checksum.digest()


def _map(path: Path, size: int) -> Array | None:
    with path.open("rb") as file:
        if file.seek(0, 2) != size + 2 * _DIGEST_BYTES:
            return None
        region = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    memory.prefer_huge_pages(region)
    data, checksum = np.frombuffer(region, np.uint8, size + _DIGEST_BYTES), hashlib.sha256()
    for start in range(0, len(data), _PAGE_BYTES):
        checksum.update(_page_sum(data[start : start + _PAGE_BYTES]))
    return data if checksum.digest() == region[-_DIGEST_BYTES:] else None
