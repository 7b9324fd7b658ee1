"""The disposable cache on disk, which holds compiled kernels, packed weights and their digests."""

import functools
import hashlib
import logging
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import platformdirs
from filelock import FileLock

T = TypeVar("T")
Chunks = Iterable[bytes | memoryview]

_TEMPORARY, _LOCK = ".draft", ".lock"
_CHECKSUM_BYTES = 32


@dataclass(frozen=True)
class DiskCache:
    """One folder of the cache. Beyond its limits, the least recently used entries are deleted."""

    name: str
    max_entries: int
    max_bytes: int

    def get_or_create(
        self, key: str, read: Callable[[Path], T | None], make: Callable[[], Chunks]
    ) -> T | None:
        """Read an entry, making it first if `read` rejects it. None if it cannot be stored."""
        root = os.environ.get("EKIDEN_CACHE_DIR") or platformdirs.user_cache_dir("ekiden")
        path = Path(root).expanduser() / self.name / key
        if (found := _try(read, path)) is not None:
            return found
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_name(_LOCK)):
                if (found := _try(read, path)) is not None:  # made while we waited
                    return found
                _write(path, make())
                self._prune(path)
                return read(path)
        except OSError as error:
            _warn(root, error.strerror)
            return None

    def get_bytes(self, key: str, make: Callable[[], bytes]) -> bytes:
        """A small entry, under a checksum. It is made in memory if it cannot be stored."""
        made = functools.cache(make)
        found = self.get_or_create(key, _read_checked, lambda: [_checksum(made()), made()])
        return made() if found is None else found

    def _prune(self, newest: Path) -> None:
        others = [path for path in newest.parent.iterdir() if path.name not in (_LOCK, newest.name)]
        others.sort(key=lambda path: path.stat().st_mtime, reverse=True)
        size = newest.stat().st_size
        for count, path in enumerate(others, start=2):
            size += path.stat().st_size
            if count > self.max_entries or size > self.max_bytes:
                path.unlink()  # whoever has it mapped keeps it


def _checksum(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def _read_checked(path: Path) -> bytes | None:
    entry = path.read_bytes()
    checksum, data = entry[:_CHECKSUM_BYTES], entry[_CHECKSUM_BYTES:]
    return data if _checksum(data) == checksum else None


def _try(read: Callable[[Path], T | None], path: Path) -> T | None:
    with suppress(OSError):
        os.utime(path)
    try:
        return read(path)
    except OSError:
        return None


def _write(path: Path, chunks: Chunks) -> None:
    temporary = path.with_name(_TEMPORARY)  # one name, so that crashes leave one file
    try:
        with temporary.open("wb") as file:
            file.writelines(chunks)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@functools.cache
def _warn(root: str, reason: str) -> None:
    logging.getLogger("ekiden").warning(
        "Cannot write the cache in %s (%s), so starts are slow and workers cannot share weights. "
        "Set EKIDEN_CACHE_DIR to a writable folder.",
        root,
        reason,
    )
