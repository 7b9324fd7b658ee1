"""A connector over a one-sided read library, which cannot cancel a read.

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

from ekiden.kv_transfer.memory import Pool, Region, location, region
from ekiden.kv_transfer.transports import WarnOnce
from ekiden.protocol.events import Settled, Transfer

STAGING_BYTES = 4 * 2**20
MAX_CHUNKS = 512  # in one read. Mooncake refuses more than 2,048 for a peer, and then misbehaves
MAX_ACTIVE_PEERS = 256  # peers that are being read at once
MAX_RETIRED = 16384  # staging buffers; each keeps its address range, but frees its pages
READ_TIMEOUT_SECONDS = 120
NONCE_BYTES = 16

Read = tuple[int, int, int]  # local address, remote address, bytes

log = logging.getLogger(__name__)


class Library(Protocol):
    """Several threads call it, but one at a time for each peer. It raises when it fails."""

    name: str

    def register(self, address: int, size: int, gpu: int | None = None) -> None: ...

    def unregister(self, address: int, size: int) -> None: ...

    def address(self) -> bytes:
        """What a peer needs to read the registered memory. It differs after each restart."""

    def reading(
        self, peer: bytes, reads: list[Read], gpu: int | None
    ) -> AbstractContextManager[Callable[[], bool]]:
        """Start the reads, and give a function that says whether all are done.

        The first read is the nonce, in host memory. The others are on `gpu`, if that is set.
        """

    def close(self) -> None: ...


_VERSION_1_NAMES = {"nonce": "badge", "nonce_address": "badge_address"}  # as sent to peers


class _Endpoint(msgspec.Struct, frozen=True, rename=_VERSION_1_NAMES):
    version: Literal[1]
    peer: bytes
    pools: list[tuple[int, int, int]]  # address, blocks, bytes in a block
    gpu: int | None  # that they are on
    # Read with each batch to identify the peer: another engine may reuse its port or process id.
    nonce: bytes
    nonce_address: int


class _Chunk(NamedTuple):
    remote: int
    size: int
    target: Region


class _StagingBuffer:
    def __init__(self) -> None:
        self.memory = mmap.mmap(-1, NONCE_BYTES + STAGING_BYTES, flags=mmap.MAP_PRIVATE)
        self.array = np.frombuffer(self.memory, np.uint8)
        self.address: int = self.array.ctypes.data


# Buffers of failed reads stay mapped for good: a late write to unmapped memory would crash.
_retired: list[_StagingBuffer] = []


class StagedConnector:
    def __init__(
        self, library: Library, pools: Sequence[Pool], report: Callable[[Settled], None]
    ) -> None:
        self._pools = pools
        self._report = report
        self._library = library
        self._lock = threading.Lock()
        self._active: set[int] = set()
        self._copying: dict[int, bool] = {}  # ops being copied to the pool; True if cancelled
        self._queues: dict[bytes, deque[Transfer]] = {}  # by peer: a frozen one delays no other
        self._free_buffers: list[_StagingBuffer] = []
        self._warn_once = WarnOnce(log)
        self._nonce = np.frombuffer(secrets.token_bytes(NONCE_BYTES), np.uint8).copy()
        extents = [(location(pool)[0], pool.shape[0], pool.shape[1]) for pool in pools]
        _, gpu = location(pools[0])
        for address, blocks, size in extents:
            library.register(address, blocks * size, gpu)
        nonce, nonce_address = self._nonce.tobytes(), self._nonce.ctypes.data
        library.register(nonce_address, NONCE_BYTES)
        self.endpoint = msgspec.msgpack.encode(
            _Endpoint(1, library.address(), extents, gpu, nonce, nonce_address)
        )

    def start(self, transfer: Transfer) -> None:
        with self._lock:
            if transfer.endpoint not in self._queues and len(self._queues) < MAX_ACTIVE_PEERS:
                self._queues[transfer.endpoint] = deque()
                name = f"{self._library.name}-connector"
                threading.Thread(None, self._run, name, (transfer.endpoint,), daemon=True).start()
            if (queue := self._queues.get(transfer.endpoint)) is not None:
                self._active.add(transfer.op)
                queue.append(transfer)
                return
        self._report(Settled(transfer.op, False))

    def cancel(self, op: int) -> None:
        self._settle(op, False)

    def close(self) -> None:
        for op in self._active.copy():
            self.cancel(op)
        if not self._queues:  # closing with reads pending can make UCX abort the peer
            self._library.close()

    def _settle(self, op: int, ok: bool) -> None:
        with self._lock:
            if op in self._copying:
                self._copying[op] = True
                return
            if op not in self._active:
                return
            self._active.remove(op)
        self._report(Settled(op, ok))

    def _run(self, endpoint: bytes) -> None:
        while transfer := self._next(endpoint):
            try:
                peer = msgspec.msgpack.decode(endpoint, type=_Endpoint)
                batches = list(_batches(self._chunks(transfer, peer)))
                ok = all(self._read_batch(transfer.op, peer, batch) for batch in batches)
            except Exception as error:
                ok = False
                self._warn_once(
                    endpoint, "A read over %s has failed: %s", self._library.name, error
                )
            self._settle(transfer.op, ok)

    def _next(self, endpoint: bytes) -> Transfer | None:
        with self._lock:
            if queue := self._queues[endpoint]:
                return queue.popleft()
            del self._queues[endpoint]
            return None

    def _chunks(self, transfer: Transfer, peer: _Endpoint) -> Iterator[_Chunk]:
        for span in transfer.spans:
            pool, (base, blocks, size) = self._pools[span.group], peer.pools[span.group]
            for remote, local in zip(span.remote, span.local, strict=True):
                if size != pool.shape[1] or not 0 <= remote < blocks:
                    raise ValueError(f"the peer has no block {remote} of our size")
                for start in range(0, size, STAGING_BYTES):
                    target = region(pool, local * size + start, min(STAGING_BYTES, size - start))
                    yield _Chunk(base + remote * size + start, len(target), target)

    def _read_batch(self, op: int, peer: _Endpoint, batch: list[_Chunk]) -> bool:
        if op not in self._active:
            return False
        staging = self._take_staging()
        try:
            with self._library.reading(peer.peer, _reads(staging, peer, batch), peer.gpu) as done:
                _wait(done)
        except Exception:
            self._retire(staging)
            raise
        try:
            if staging.memory[:NONCE_BYTES] != peer.nonce:
                raise ConnectionError("another process answers at the peer's address")
            return self._copy_to_pool(op, staging, batch)
        finally:
            self._free_buffers.append(staging)

    def _copy_to_pool(self, op: int, staging: _StagingBuffer, batch: list[_Chunk]) -> bool:
        with self._lock:
            if op not in self._active:
                return False
            self._copying[op] = False
        offset = NONCE_BYTES
        try:
            for chunk in batch:
                chunk.target[:] = staging.array[offset : offset + chunk.size]
                offset += chunk.size
        finally:
            with self._lock:
                cancelled = self._copying.pop(op)
        return not cancelled

    def _take_staging(self) -> _StagingBuffer:
        with self._lock:
            staging = self._free_buffers.pop() if self._free_buffers else None
        if staging is None:
            if len(_retired) >= MAX_RETIRED:
                raise MemoryError(f"{MAX_RETIRED:,} reads have failed. Restart this worker.")
            staging = _StagingBuffer()
            self._library.register(staging.address, staging.array.nbytes)
        staging.array[:NONCE_BYTES] = 0
        return staging

    def _retire(self, staging: _StagingBuffer) -> None:
        _retired.append(staging)
        self._library.unregister(staging.address, staging.array.nbytes)
        staging.memory.madvise(mmap.MADV_DONTNEED)


def _batches(chunks: Iterator[_Chunk]) -> Iterator[list[_Chunk]]:
    batch: list[_Chunk] = []
    size = 0
    for chunk in chunks:
        if size + chunk.size > STAGING_BYTES or len(batch) == MAX_CHUNKS:
            yield batch
            batch, size = [], 0
        batch.append(chunk)
        size += chunk.size
    if batch:
        yield batch


def _reads(staging: _StagingBuffer, peer: _Endpoint, batch: list[_Chunk]) -> list[Read]:
    """The nonce and then the chunks, with the peer's neighbouring blocks joined into one read."""
    reads = [(staging.address, peer.nonce_address, NONCE_BYTES)]
    # Two registered regions may touch, but one read cannot span both.
    pool_starts = {address for address, _, _ in peer.pools}
    for chunk in batch:
        local, remote, size = reads[-1]
        if remote + size == chunk.remote and chunk.remote not in pool_starts:
            reads[-1] = (local, remote, size + chunk.size)
        else:
            reads.append((local + size, chunk.remote, chunk.size))
    return reads


def _wait(done: Callable[[], bool]) -> None:
    """Poll with backoff, because the libraries' own waits are busy loops."""
    started = time.monotonic()
    while not done():
        waited = time.monotonic() - started
        if waited > READ_TIMEOUT_SECONDS:
            raise TimeoutError("the peer is silent")
        time.sleep(min(max(waited / 8, 0.0001), 0.05))
