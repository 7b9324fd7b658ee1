"""A connector over a library that reads remote memory, but cannot take a read back.

NIXL and Mooncake go on writing after a release, a timeout or an error, and never say when that is
over. So they never get the address of a block. They fill a small staging buffer, which is copied
to the pool if the transfer is still wanted, and is never used again if a read into it failed.
"""

import logging
import mmap
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Literal, NamedTuple, Protocol

import msgspec
import numpy as np

from ekiden.kv_transfer.regions import Pool, Region, place, region
from ekiden.kv_transfer.transports.warn_once import FailingPeers
from ekiden.protocol.events import Settled, Transfer

STAGING_BYTES = 4 * 2**20
MAX_PIECES = 512  # in one read. Mooncake refuses more than 2,048 for a peer, and then misbehaves
MAX_LANES = 256  # peers that are being read at once
MAX_RETIRED = 16384  # each keeps its addresses, but gives its memory back
SILENCE_SECONDS = 120
BADGE_BYTES = 16

Read = tuple[int, int, int]  # local address, remote address, bytes

log = logging.getLogger(__name__)


class Library(Protocol):
    """Several threads call it, but one at a time for each peer. It raises when it fails."""

    name: str

    def register(self, address: int, size: int, gpu: int | None = None) -> None: ...

    def unregister(self, address: int, size: int) -> None: ...

    def address(self) -> bytes:
        """What a peer needs to read all that has been registered. No two starts share one."""

    def reading(
        self, peer: bytes, reads: list[Read], gpu: int | None
    ) -> AbstractContextManager[Callable[[], bool]]:
        """Start the reads, and give a function that says whether all are done.

        The first is of the peer's host memory. The others are of its `gpu`, if it names one.
        """

    def close(self) -> None: ...


class _Endpoint(msgspec.Struct, frozen=True):
    version: Literal[1]
    peer: bytes
    pools: list[tuple[int, int, int]]  # address, blocks, bytes in a block
    gpu: int | None  # that they are on
    # Read along with the blocks: a dead peer's port or process id may be another engine's by now.
    badge: bytes
    badge_address: int


class _Piece(NamedTuple):
    remote: int
    size: int
    target: Region


class _Staging:
    def __init__(self) -> None:
        self.memory = mmap.mmap(-1, BADGE_BYTES + STAGING_BYTES, flags=mmap.MAP_PRIVATE)
        self.array = np.frombuffer(self.memory, np.uint8)
        self.address: int = self.array.ctypes.data


# For the life of the process: a late write to unmapped memory is a crash.
_retired: list[_Staging] = []


class StagedConnector:
    def __init__(
        self, library: Library, pools: Sequence[Pool], report: Callable[[Settled], None]
    ) -> None:
        self._pools = pools
        self._report = report
        self._library = library
        self._lock = threading.Lock()
        self._wanted: set[int] = set()
        self._copying: dict[int, bool] = {}  # into the pool right now; True once cancelled
        self._lanes: dict[bytes, deque[Transfer]] = {}  # so that a frozen peer delays no other
        self._spare: list[_Staging] = []
        self._failing = FailingPeers()
        self._badge = np.frombuffer(secrets.token_bytes(BADGE_BYTES), np.uint8).copy()
        places = [(place(pool)[0], pool.shape[0], pool.shape[1]) for pool in pools]
        _, gpu = place(pools[0])
        for address, blocks, size in places:
            library.register(address, blocks * size, gpu)
        badge, badge_address = self._badge.tobytes(), self._badge.ctypes.data
        library.register(badge_address, BADGE_BYTES)
        self.endpoint = msgspec.msgpack.encode(
            _Endpoint(1, library.address(), places, gpu, badge, badge_address)
        )

    def start(self, transfer: Transfer) -> None:
        with self._lock:
            if transfer.endpoint not in self._lanes and len(self._lanes) < MAX_LANES:
                self._lanes[transfer.endpoint] = deque()
                name = f"{self._library.name}-connector"
                threading.Thread(None, self._run, name, (transfer.endpoint,), daemon=True).start()
            if (lane := self._lanes.get(transfer.endpoint)) is not None:
                self._wanted.add(transfer.op)
                lane.append(transfer)
                return
        self._report(Settled(transfer.op, False))

    def cancel(self, op: int) -> None:
        self._settle(op, False)

    def close(self) -> None:
        for op in self._wanted.copy():
            self.cancel(op)
        if not self._lanes:  # an agent that goes with reads pending can make UCX abort its peer
            self._library.close()

    def _settle(self, op: int, ok: bool) -> None:
        with self._lock:
            if op in self._copying:
                self._copying[op] = True
                return
            if op not in self._wanted:
                return
            self._wanted.remove(op)
        self._report(Settled(op, ok))

    def _run(self, endpoint: bytes) -> None:
        while transfer := self._next(endpoint):
            try:
                peer = msgspec.msgpack.decode(endpoint, type=_Endpoint)
                batches = list(_batches(self._pieces(transfer, peer)))
                ok = all(self._move(transfer.op, peer, batch) for batch in batches)
            except Exception as error:
                ok = False
                if self._failing.is_news(endpoint):
                    log.warning("A read over %s has failed: %s", self._library.name, error)
            self._settle(transfer.op, ok)

    def _next(self, endpoint: bytes) -> Transfer | None:
        with self._lock:
            if lane := self._lanes[endpoint]:
                return lane.popleft()
            del self._lanes[endpoint]
            return None

    def _pieces(self, transfer: Transfer, peer: _Endpoint) -> Iterator[_Piece]:
        for span in transfer.spans:
            pool, (base, blocks, size) = self._pools[span.group], peer.pools[span.group]
            for remote, local in zip(span.remote, span.local, strict=True):
                if size != pool.shape[1] or not 0 <= remote < blocks:
                    raise ValueError(f"the peer has no block {remote} of our size")
                for start in range(0, size, STAGING_BYTES):
                    target = region(pool, local * size + start, min(STAGING_BYTES, size - start))
                    yield _Piece(base + remote * size + start, len(target), target)

    def _move(self, op: int, peer: _Endpoint, batch: list[_Piece]) -> bool:
        if op not in self._wanted:
            return False
        staging = self._take_staging()
        try:
            with self._library.reading(peer.peer, _reads(staging, peer, batch), peer.gpu) as done:
                _wait(done)
        except Exception:
            self._retire(staging)
            raise
        try:
            if staging.memory[:BADGE_BYTES] != peer.badge:
                raise ConnectionError("another process answers at the peer's address")
            return self._deliver(op, staging, batch)
        finally:
            self._spare.append(staging)

    def _deliver(self, op: int, staging: _Staging, batch: list[_Piece]) -> bool:
        with self._lock:
            if op not in self._wanted:
                return False
            self._copying[op] = False
        offset = BADGE_BYTES
        try:
            for piece in batch:
                piece.target[:] = staging.array[offset : offset + piece.size]
                offset += piece.size
        finally:
            with self._lock:
                cancelled = self._copying.pop(op)
        return not cancelled

    def _take_staging(self) -> _Staging:
        with self._lock:
            staging = self._spare.pop() if self._spare else None
        if staging is None:
            if len(_retired) >= MAX_RETIRED:
                raise MemoryError(f"{MAX_RETIRED:,} reads have failed. Restart this worker.")
            staging = _Staging()
            self._library.register(staging.address, staging.array.nbytes)
        staging.array[:BADGE_BYTES] = 0
        return staging

    def _retire(self, staging: _Staging) -> None:
        _retired.append(staging)
        self._library.unregister(staging.address, staging.array.nbytes)
        staging.memory.madvise(mmap.MADV_DONTNEED)


def _batches(pieces: Iterator[_Piece]) -> Iterator[list[_Piece]]:
    batch: list[_Piece] = []
    size = 0
    for piece in pieces:
        if size + piece.size > STAGING_BYTES or len(batch) == MAX_PIECES:
            yield batch
            batch, size = [], 0
        batch.append(piece)
        size += piece.size
    if batch:
        yield batch


def _reads(staging: _Staging, peer: _Endpoint, batch: list[_Piece]) -> list[Read]:
    """The badge and then the pieces, with the peer's neighbouring blocks joined into one read."""
    reads = [(staging.address, peer.badge_address, BADGE_BYTES)]
    # Two registered regions may touch, but one read cannot span both.
    edges = {address for address, _, _ in peer.pools}
    for piece in batch:
        local, remote, size = reads[-1]
        if remote + size == piece.remote and piece.remote not in edges:
            reads[-1] = (local, remote, size + piece.size)
        else:
            reads.append((local + size, piece.remote, piece.size))
    return reads


def _wait(done: Callable[[], bool]) -> None:
    """Poll ever more slowly: the libraries' own waits spin."""
    started = time.monotonic()
    while not done():
        waited = time.monotonic() - started
        if waited > SILENCE_SECONDS:
            raise TimeoutError("the peer is silent")
        time.sleep(min(max(waited / 8, 0.0001), 0.05))
