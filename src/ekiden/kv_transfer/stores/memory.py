"""A store in the engine's own memory. It outlives eviction from the pool, but not a restart."""

import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence

from ekiden.kv_transfer.stores import urls

OVERHEAD_BYTES = 256  # an entry's key, and its place in the table


class MemoryStore:
    def __init__(self, url: str) -> None:
        self._limit = urls.memory(url)
        self._used = 0
        self._lock = threading.Lock()
        self._entries: OrderedDict[str, bytes] = OrderedDict()  # least recently used first

    def has(self, keys: Sequence[str]) -> list[bool]:
        return [value is not None for value in self.get(keys)]

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        with self._lock:
            for key in reversed(keys):  # so a prefix's end is evicted before its start
                if key in self._entries:
                    self._entries.move_to_end(key)
            return [self._entries.get(key) for key in keys]

    def put(self, entries: Mapping[str, bytes]) -> None:
        with self._lock:
            for key, value in entries.items():
                if len(value) + OVERHEAD_BYTES > self._limit:
                    raise ValueError(f"its size is under one entry of {len(value):,} bytes")
                self._remove(key)
                self._entries[key] = value
                self._used += len(value) + OVERHEAD_BYTES
                while self._used > self._limit:
                    self._remove(next(iter(self._entries)))

    def delete(self, keys: Sequence[str]) -> None:
        with self._lock:
            for key in keys:
                self._remove(key)

    def close(self) -> None:
        self.delete(list(self._entries))

    def _remove(self, key: str) -> None:
        if (value := self._entries.pop(key, None)) is not None:
            self._used -= len(value) + OVERHEAD_BYTES
