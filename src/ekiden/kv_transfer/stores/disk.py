"""A store in a folder, which several workers may share.

Each entry is a file in a private subfolder. Writers take turns under a file lock, and keep a count
of the bytes in use there. Readers take no lock, as a file appears whole or not at all. Nothing is
synced: an entry that a power cut tears fails its checksum.
"""

import os
import re
import stat
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from ekiden.kv_transfer.stores import urls

SUBFOLDER = "ekiden-kv-1"  # the number is the version of the folder's layout
MAX_FILES = 2**18
PAGE_BYTES = 4096
KEEP_SHARE = 0.9  # eviction lists every file, so it makes room for many at once
LOCK_SECONDS = 10

_ENTRY = re.compile(r"[0-9a-f]{64}\.kv")


class DiskStore:
    def __init__(self, url: str) -> None:
        parent, self._limit = urls.disk(url)
        self._folder = parent / SUBFOLDER
        self._counted = False  # a crash may have left the shared count wrong
        try:
            self._make_folder()
        except (PermissionError, FileExistsError, NotADirectoryError) as error:
            raise OSError(f"{parent}: {error.strerror}. Choose another folder.") from None
        except OSError:
            pass  # a disk that is full now may have room later

    def has(self, keys: Sequence[str]) -> list[bool]:
        return [self._touch(key) for key in reversed(keys)][::-1]  # so the end is evicted first

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        with suppress(FileNotFoundError):
            self._check_owner()
            return [self._read(key) for key in keys]
        return [None] * len(keys)

    def put(self, entries: Mapping[str, bytes]) -> None:
        self._make_folder()  # clearing the cache by deleting it is allowed at any time
        lock = FileLock(self._folder / "lock", timeout=LOCK_SECONDS, mode=0o600)
        with lock, open(self._folder / "used", "r+b", 0, opener=_private) as counter:
            record = counter.read(8)
            known = self._counted and len(record) == 8
            used = int.from_bytes(record, "little") if known else self._evict(self._limit)
            self._counted = True
            for key, value in entries.items():
                cost = self._cost(len(value))
                if cost > self._limit:
                    raise ValueError(f"its size is under one entry of {len(value):,} bytes")
                if used + cost > self._limit:
                    used = self._evict(int(self._limit * KEEP_SHARE) - cost)
                # Count before writing: after a crash, an overcount only causes an early recount.
                used += cost
                os.pwrite(counter.fileno(), used.to_bytes(8, "little"), 0)
                self._write(key, value)

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            with suppress(FileNotFoundError):
                os.unlink(self._path(key))

    def close(self) -> None:
        pass

    def _path(self, key: str) -> str:
        return f"{self._folder}/{key}.kv"

    def _touch(self, key: str) -> bool:
        try:
            os.utime(self._path(key), follow_symlinks=False)
        except FileNotFoundError:
            return False
        except OSError:
            return os.path.isfile(self._path(key))  # a read-only disk still serves
        return True

    def _read(self, key: str) -> bytes | None:
        try:
            with open(self._path(key), "rb", 0) as file:
                return file.readall() if os.fstat(file.fileno()).st_size <= self._limit else None
        except OSError:
            return None

    def _write(self, key: str, value: bytes) -> None:
        # Under the lock one name is enough, so killed writers leave at most one partial file.
        temporary = self._folder / "incoming"
        try:
            with open(temporary, "wb", opener=_private) as file:
                file.write(value)
            os.replace(temporary, self._path(key))
        except OSError:
            temporary.unlink(missing_ok=True)
            raise

    def _evict(self, target: int) -> int:
        """Evict least recently used entries down to `target` bytes. Returns the bytes in use."""
        files = []
        with os.scandir(self._folder) as listing:
            for file in listing:
                if _ENTRY.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                    with suppress(FileNotFoundError):
                        info = file.stat()
                        files.append((info.st_mtime_ns, file.path, self._cost(info.st_size)))
        used = sum(cost for _, _, cost in files)
        for _, path, cost in sorted(files):
            if used <= target:
                break
            Path(path).unlink(missing_ok=True)
            used -= cost
        return used

    def _cost(self, size: int) -> int:
        return max(-(-size // PAGE_BYTES) * PAGE_BYTES, self._limit // MAX_FILES)

    def _make_folder(self) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self._check_owner() & 0o077:
            self._folder.chmod(0o700)

    def _check_owner(self) -> int:
        """In a shared place like /tmp, somebody else may have made the subfolder first."""
        info = self._folder.lstat()
        if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.geteuid():
            raise PermissionError(0, f"{SUBFOLDER} there is a link, or another user's")
        return info.st_mode


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT | os.O_NOFOLLOW, 0o600)
