"""Engines on one host lend each other their idle cores.

They share a page of counters: for each engine, its own threads that are at work, and the threads
that it runs on borrowed cores. A borrowing thread reads the page before each task that it claims,
so an owner gets its core back within one task. No lock is involved, so an engine that dies or
freezes can only stop its own cores from being lent.
"""

import mmap
import os

import numpy as np

from ekiden.backends.cpu import memory
from ekiden.protocol.costs import lending_speedup

_WORDS_PER_ENGINE = 2


class SharedCores:
    def __init__(self, file: int, index: int, engines: int, cores: int, threads: int) -> None:
        """`file` is the shared page's descriptor. This engine owns `threads` of the `cores`."""
        self.cores = cores
        os.ftruncate(file, size := 8 * _WORDS_PER_ENGINE * engines)
        self.counters = np.frombuffer(mmap.mmap(file, size), np.int64)
        self.own, self.borrowed = np.split(self.counters.reshape(engines, -1)[index], 2)
        self.own[0] = self.borrowed[0] = 0  # as an engine that crashed may have left them
        # Kernel calls, and the sum of the borrowed threads over them. The thread pool counts both.
        self.usage = memory.integers(2)
        self._threads = threads

    def set_busy(self, busy: bool) -> None:
        self.own[0] = self._threads if busy else 0

    def take_speedup(self) -> float:
        """How much faster the borrowed cores have made this engine, since the last call."""
        calls, borrowed = self.usage.tolist()
        self.usage[:] = 0
        return lending_speedup(borrowed / max(calls, 1) / self._threads)
