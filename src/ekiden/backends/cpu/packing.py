"""Packs weights in the order that the kernels read them, into one file that workers share.

The file holds the packed matrices, then a checksum.
"""

import hashlib
import mmap
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from ekiden.backends.cpu import memory
from ekiden.backends.cpu.constants import LANES, STRIP, round_up
from ekiden.backends.cpu.formats import FORMATS
from ekiden.backends.cpu.formats.base import PackedLinear
from ekiden.backends.disk_cache import DiskCache
from ekiden.backends.interface import Array
from ekiden.backends.weights import Linear, slice_rows

_DISK_CACHE = DiskCache("weights-v1", max_entries=64, max_bytes=32 * 2**30)
_PIECE_BYTES = 2**22  # of a matrix held at once while packing
_PAGE_BYTES = 2**21  # whole, aligned writes let the system cache the file in huge pages
_CHECKSUM_BYTES = 32


def load(linears: Sequence[Linear], identity: str) -> tuple[Array, dict[str, PackedLinear]]:
    """Return the memory that holds the weights, which the caller must keep, and each layer."""
    layers = {linear.name: _describe(linear) for linear in linears}
    sharing: dict[tuple[object, ...], list[PackedLinear]] = {}
    for layer in layers.values():
        sharing.setdefault(layer.linear.storage_key(), []).append(layer)
    distinct = [same[0] for same in sharing.values()]
    size = sum(layer.size_bytes for layer in distinct)

    def contents() -> Iterator[bytes]:
        for layer in distinct:
            yield from _pack(layer)

    key = hashlib.sha256(repr((identity, list(sharing))).encode()).hexdigest()[:32]
    data = _DISK_CACHE.get_or_create(
        key, lambda path: _map(path, size), lambda: _with_checksum(contents())
    )
    if data is None:
        data, at = memory.reserve(size), 0
        for piece in contents():
            data[at : at + len(piece)] = np.frombuffer(piece, np.uint8)
            at += len(piece)
    address = data.ctypes.data
    for same in sharing.values():
        for layer in same:
            layer.address = address
        address += same[0].size_bytes
    return data, layers


def _describe(linear: Linear) -> PackedLinear:
    if (bias := linear.shard_bias()) is not None:
        bias = memory.floats(_interleave(*np.split(bias, 2)) if linear.activation else bias)
    return PackedLinear(linear, FORMATS[linear.format or linear.stored_dtype], bias)


def _pack(layer: PackedLinear) -> Iterator[bytes]:
    linear, format = layer.linear, layer.format
    parts, width = linear.shard_parts(), linear.out_features

    def read(projection: int, start: int, stop: int) -> Array:
        pieces = slice_rows(parts, projection * width + start, projection * width + stop)
        return np.concatenate([format.read(piece) for piece in pieces])

    step = round_up(_PIECE_BYTES // (4 * linear.in_features) + 1, STRIP)
    for expert in range(linear.num_experts):
        for start in range(0, width, step):
            stop = min(start + step, width)
            if linear.activation:
                rows = _interleave(read(2 * expert, start, stop), read(2 * expert + 1, start, stop))
            else:
                rows = read(expert, start, stop)
            yield format.pack(_pad(rows, STRIP))


def _interleave(gate: Array, up: Array) -> Array:
    """Alternate 16 rows of each."""
    rest = gate.shape[1:]
    panels = [_pad(half, LANES).reshape(-1, LANES, *rest) for half in (gate, up)]
    return np.stack(panels, axis=1).reshape(-1, *rest)


def _pad(rows: Array, multiple: int) -> Array:
    missing = np.zeros((-len(rows) % multiple, *rows.shape[1:]), rows.dtype)
    return np.concatenate([rows, missing]) if len(missing) else rows


def _page_sum(page: bytes | Array) -> bytes:
    """A plain sum runs at the speed of memory, so every start can afford to check every page."""
    return bytes(np.frombuffer(page, np.uint64).sum().tobytes())


def _with_checksum(pieces: Iterable[bytes]) -> Iterator[bytes]:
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
        if file.seek(0, 2) != size + _CHECKSUM_BYTES:
            return None
        region = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    memory.prefer_huge_pages(region)
    data, checksum = np.frombuffer(region, np.uint8, size), hashlib.sha256()
    for start in range(0, len(data), _PAGE_BYTES):
        checksum.update(_page_sum(data[start : start + _PAGE_BYTES]))
    return data if checksum.digest() == region[-_CHECKSUM_BYTES:] else None
