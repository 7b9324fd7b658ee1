"""The format of a stored block: a version, a checksum that also covers the key, and the bytes."""

import hashlib

import numpy as np
import xxhash
from numpy.typing import NDArray

MAGIC = b"EKV\x01"  # the last byte is the version of the format
HEADER_BYTES = len(MAGIC) + 16

# Names the arithmetic that computed a block: the release that first gave these bits. It does not
# follow the package's version, so entries survive an upgrade. A released precision keeps its bits,
# and new arithmetic gets a new precision name, which the fingerprint in each key already covers.
# Change this only if a released precision's bits must change: every stored entry then misses.
ARITHMETIC_VERSION = "0.1.0"

_KEY_PREFIX = hashlib.sha256(MAGIC + ARITHMETIC_VERSION.encode()).digest()


def store_key(group: int, key: bytes) -> str:
    return hashlib.sha256(_KEY_PREFIX + group.to_bytes(4, "little") + key).hexdigest()


def encode_entry(key: str, block: NDArray[np.uint8]) -> bytes:
    return b"".join((_header(key, block.data), block.data))


def decode_entry(key: str, value: bytes | None, size: int) -> NDArray[np.uint8] | None:
    """The block, unless the entry is missing, damaged or another key's."""
    if value is None or len(value) != HEADER_BYTES + size:
        return None
    block = memoryview(value)[HEADER_BYTES:]
    return np.frombuffer(block, np.uint8) if value[:HEADER_BYTES] == _header(key, block) else None


def _header(key: str, block: memoryview) -> bytes:
    checksum = xxhash.xxh3_128(key.encode())
    checksum.update(block)
    return MAGIC + checksum.digest()
