"""Names for prefixes, and how far the cached blocks under those names can take a sequence."""

import hashlib
import struct
from collections.abc import Callable, Sequence

from ekiden.kv_cache.block_pool import BlockPool, Key
from ekiden.kv_cache.layout import Kind, Layout
from ekiden.protocol.tickets import Fingerprint

Has = Callable[[int, int], bool]  # whether some cache has a group's block of this index


class BlockHashes:
    """Key i names the first i + 1 blocks of a growing list of tokens, under one model and salt."""

    def __init__(self, tokens: Sequence[int], fingerprint: Fingerprint, cache_salt: str) -> None:
        self._tokens = tokens
        self._size = fingerprint.block_size
        self._last = hashlib.sha256(f"{fingerprint!r} {cache_salt}".encode()).digest()
        self._keys: list[Key] = []

    def __getitem__(self, index: int) -> Key:
        while len(self._keys) <= index:
            start = len(self._keys) * self._size
            block = struct.pack(f"<{self._size}I", *self._tokens[start : start + self._size])
            self._last = hashlib.sha256(self._last + block).digest()
            self._keys.append(self._last)
        return self._keys[index]


def in_pool(block_pool: BlockPool, keys: BlockHashes) -> Has:
    return lambda group, index: block_pool.find(group, keys[index]) is not None


def full_run(layout: Layout, has: Has, start: int, limit: int) -> int:
    """The first block from `start` that a full-attention group lacks, or else `limit`."""
    for number, group in enumerate(layout.groups):
        if group.kind is Kind.FULL:
            limit = next((i for i in range(start, limit) if not has(number, i)), limit)
    return limit


def tail(layout: Layout, count: int) -> list[tuple[int, range]]:
    """The window blocks and snapshots, by group, that resuming after `count` blocks needs."""
    return [
        (number, layout.needed(group, count * layout.block_size))
        if group.kind is Kind.WINDOW
        else (number, range(max(count - 1, 0), count))
        for number, group in enumerate(layout.groups)
        if group.kind is not Kind.FULL
    ]


def last_tail(layout: Layout, has: Has, count: int) -> int:
    """The greatest number of blocks, at most `count`, whose tail is all there."""
    while True:
        needed = ((n, i) for n, indices in tail(layout, count) for i in reversed(indices))
        missing = next((index for number, index in needed if not has(number, index)), None)
        if missing is None:
            return count
        count = missing


def resume_position(layout: Layout, has: Has, limit: int) -> int:
    """Return the greatest position, at most `limit`, from which every group can continue."""
    # Not the minimum of each group's best: state exists only where a snapshot was taken.
    count = full_run(layout, has, 0, limit // layout.block_size)
    return last_tail(layout, has, count) * layout.block_size
