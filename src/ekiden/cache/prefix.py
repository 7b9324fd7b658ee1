"""Names for prefixes, and how far the cached blocks under those names can take a sequence."""

import hashlib
import struct
from collections.abc import Sequence

from ekiden.cache.layout import Kind, Layout
from ekiden.cache.ledger import Key, Ledger
from ekiden.protocol.tickets import Fingerprint


class KeyChain:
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


def cached_run(layout: Layout, ledger: Ledger, keys: KeyChain, limit: int) -> int:
    """How many blocks from the start, at most `limit`, every full-attention group has."""
    for number, group in enumerate(layout.groups):
        if group.kind is Kind.FULL:
            missing = (i for i in range(limit) if ledger.find(number, keys[i]) is None)
            limit = next(missing, limit)
    return limit


def resume_position(layout: Layout, ledger: Ledger, keys: KeyChain, limit: int) -> int:
    """Return the greatest position, at most `limit`, from which every group can continue."""
    # Not the minimum of each group's best: state exists only where a snapshot was taken.
    count = cached_run(layout, ledger, keys, limit // layout.block_size)
    while count and (missing := _last_missing(layout, ledger, keys, count)) is not None:
        count = missing
    return count * layout.block_size


def _last_missing(layout: Layout, ledger: Ledger, keys: KeyChain, count: int) -> int | None:
    """The index of a window block or snapshot that resuming after `count` blocks would lack."""
    for number, group in enumerate(layout.groups):
        if group.kind is Kind.STATE:
            if ledger.find(number, keys[count - 1]) is None:
                return count - 1
        elif group.kind is Kind.WINDOW:
            for index in reversed(layout.needed(group, count * layout.block_size)):
                if ledger.find(number, keys[index]) is None:
                    return index
    return None
