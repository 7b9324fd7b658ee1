"""A copy of a GPU's pools in host memory, for connectors that can reach nothing else.

Leased blocks are copied here before a peer hears where they are. Blocks that a connector has read
are copied to the GPU before their transfer settles.
"""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import psutil

from ekiden.errors import EkidenError
from ekiden.kv_transfer.regions import Pool, block_region
from ekiden.protocol.events import Settled, Stuck, Transfer

log = logging.getLogger(__name__)


class Mirror:
    def __init__(self, pools: Sequence[Pool], report: Callable[[Settled | Stuck], None]) -> None:
        size = sum(pool.shape[0] * pool.shape[1] for pool in pools)
        if size > (free := psutil.virtual_memory().available):
            raise EkidenError(
                f"This connector needs a copy of the GPU's cache in host memory: {size / 2**30:.1f}"
                f" GiB, with {free / 2**30:.1f} free. Lower --kv-cache-memory-bytes, or use "
                "--connector tcp or nixl."
            )
        # Pages are never given back, since a network card may have pinned them.
        self.arrays = [np.zeros(pool.shape, np.uint8) for pool in pools]
        self._pools = pools
        self._report = report
        self._copier = ThreadPoolExecutor(1, "mirror")  # one, so that a later copy lands later
        self._lock = threading.Lock()
        self._transfers: dict[int, list[tuple[int, int]]] = {}
        self._arriving: set[tuple[int, int]] = set()

    def refresh(self, blocks: Sequence[Sequence[int]]) -> Future[None]:
        """Copy these blocks of each group from the GPU."""
        return self._copier.submit(self._refresh, blocks)

    def expect(self, transfer: Transfer) -> None:
        """Call before a connector starts it."""
        blocks = [(span.group, block) for span in transfer.spans for block in span.local]
        with self._lock:
            self._transfers[transfer.op] = blocks
            self._arriving.update(blocks)

    def report(self, event: Settled | Stuck) -> None:
        """What the connectors report to."""
        self._copier.submit(self._deliver, event)

    def _refresh(self, blocks: Sequence[Sequence[int]]) -> None:
        for group, numbers in enumerate(blocks):
            for number in numbers:
                contents = block_region(self._pools[group], number).copy()
                with self._lock:
                    # Its lease may have ended meanwhile, and the block have gone to a transfer.
                    if (group, number) not in self._arriving:
                        self.arrays[group][number] = contents

    def _deliver(self, event: Settled | Stuck) -> None:
        if isinstance(event, Settled):
            with self._lock:
                blocks = self._transfers.pop(event.op, [])
            try:
                for group, number in blocks if event.ok else ():
                    block_region(self._pools[group], number)[:] = self.arrays[group][number]
            except Exception as error:
                log.warning("Cannot copy blocks to the GPU: %s", error)
                event = Settled(event.op, False)
            with self._lock:
                self._arriving.difference_update(blocks)
        self._report(event)
