"""Runs of a pool's bytes, which look alike whether the pool is in host memory or in a GPU's."""

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from ekiden.backends.interface import DevicePool

Bytes: TypeAlias = NDArray[np.uint8]
Pool: TypeAlias = Bytes | DevicePool  # [blocks, block bytes], contiguous


@dataclass(frozen=True)
class DeviceRegion:
    """Has what connectors and stores use of an array. Each copy goes through pinned memory."""

    pool: DevicePool
    start: int
    size: int

    def __len__(self) -> int:
        return self.size

    def copy(self) -> Bytes:
        pinned = self.pool.buffer(self.size)
        self.pool.read(self.start, pinned)
        return pinned.copy()  # it may wait long in a queue, and pinned memory is scarce

    def __setitem__(self, everything: slice, source: Bytes) -> None:
        pinned = self.pool.buffer(self.size)
        pinned[everything] = source
        self.pool.write(self.start, pinned)


Region: TypeAlias = Bytes | DeviceRegion


def region(pool: Pool, start: int, size: int) -> Region:
    if isinstance(pool, np.ndarray):
        return pool.reshape(-1)[start : start + size]
    return DeviceRegion(pool, start, size)


def block_region(pool: Pool, block: int) -> Region:
    return region(pool, block * pool.shape[1], pool.shape[1])


def place(pool: Pool) -> tuple[int, int | None]:
    """The pool's address, and the GPU that it is on."""
    return (pool.ctypes.data, None) if isinstance(pool, np.ndarray) else (pool.address, pool.gpu)
