"""An asynchronous client for one blocking store, with timeouts and a circuit breaker.

All decisions are taken on the event loop. Threads only call the store and work out checksums, and
never write to a pool, so a fetch can be cancelled at once, whatever the store is doing.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from ekiden.kv_transfer.base import Store
from ekiden.kv_transfer.memory import Bytes, Region
from ekiden.kv_transfer.stores import urls
from ekiden.kv_transfer.stores.entries import decode_entry, encode_entry

Block = tuple[str, Region]  # a key, and its place in a pool
Copy = tuple[str, Bytes]
T = TypeVar("T")
B = TypeVar("B", bound=Block)

BATCH_BYTES = 4 * 2**20
BATCH_KEYS = 256
MAX_READS = 3  # batches that are being fetched at once
MAX_UNSAVED_BYTES = 512 * 2**20
SLOW_SECONDS = 0.75  # less than the core waits for a look-up
SLOW_BYTES_PER_SECOND = 10e6
RETRY_SECONDS = 2.0  # before a store that failed is tried again
QUIET_SECONDS = 300.0  # warn again only after this long without an error

_PROBE = ["0" * 64]

log = logging.getLogger(__name__)


class StoreClient:
    def __init__(self, name: str, url: str, store: Store) -> None:
        self._name = name
        self._url = url
        self._store = store
        self._loop = asyncio.get_running_loop()
        self._readers = ThreadPoolExecutor(MAX_READS + 1, f"{name}-read")
        self._writer = ThreadPoolExecutor(1, f"{name}-write")
        self._lookup_slots, self._fetch_slots = asyncio.Semaphore(1), asyncio.Semaphore(MAX_READS)
        self._calls: set[asyncio.Future[Any]] = set()
        self._recovery: asyncio.Task[None] | None = None  # while this runs, the store is down
        self._writes: deque[asyncio.Future[None]] = deque()
        self._unsaved_bytes = 0
        self._writable_at = 0.0
        self._last_error_at = -QUIET_SECONDS

    async def connect(self) -> None:
        """Connect now, so that no request pays for it and a wrong address is reported early."""
        await self._read(self._lookup_slots, partial(self._has, _PROBE), RETRY_SECONDS)

    async def look_up(self, keys: Sequence[str]) -> list[bool]:
        answer = await self._read(self._lookup_slots, partial(self._has, keys), SLOW_SECONDS)
        return answer or [False] * len(keys)

    async def fetch(self, blocks: Sequence[Block]) -> bool:
        """Fill every block, or return False. Nothing is written once the task is cancelled."""
        batches = list(_batches(blocks))
        reads = (self._loop.create_task(self._read_batch(batch)) for batch in batches)
        prefetched = deque(islice(reads, MAX_READS))  # so that the store works while we copy
        try:
            for number, batch in enumerate(batches):
                if (found := await prefetched.popleft()) is None:
                    return False
                if len(found) < len(batch):
                    # Later entries may be damaged too. Delete them before the recompute's saves,
                    # which skip any key that still exists.
                    self._write(partial(self._delete_damaged, batches[number:]), 0)
                    return False
                prefetched.extend(islice(reads, 1))
                await asyncio.sleep(0)  # lets that read begin
                for (_, target), block in zip(batch, found, strict=True):
                    target[:] = block
            return True
        finally:
            for read in prefetched:
                read.cancel()

    def reserve(self, blocks: Sequence[Block]) -> int:
        """Reserve queue space for as many of the first blocks as fit, and return how many.

        `save` or `unreserve` must follow.
        """
        if time.monotonic() < self._writable_at or self._recovery:
            return 0
        for count, (_, block) in enumerate(blocks):
            if self._unsaved_bytes and self._unsaved_bytes + len(block) > MAX_UNSAVED_BYTES:
                self._warn("takes saves too slowly, so some are dropped")
                return count
            self._unsaved_bytes += len(block)
        return len(blocks)

    def unreserve(self, blocks: Sequence[Block], error: Exception) -> None:
        self._unsaved_bytes -= _size(blocks)
        self._warn(f"misses blocks that cannot be copied ({self._describe(error)})")

    def save(self, copies: Sequence[Copy]) -> None:
        for batch in _batches(copies):
            self._write(partial(self._put, batch), _size(batch))

    async def close(self) -> None:
        """Waits for the saves that are pending, so give it a deadline."""
        if self._recovery:
            self._recovery.cancel()
        elif self._writes:
            await asyncio.wait(self._writes)
        self._readers.shutdown(wait=False, cancel_futures=True)
        try:
            await self._loop.run_in_executor(None, self._store.close)
        except Exception as error:
            self._warn(f"cannot be closed ({self._describe(error)})")

    async def _read_batch(self, batch: list[Block]) -> list[Bytes] | None:
        seconds = SLOW_SECONDS + _size(batch) / SLOW_BYTES_PER_SECOND
        result = await self._read(self._fetch_slots, partial(self._get, batch), seconds)
        if result is None:
            return None
        found, damaged = result
        if damaged:
            self._warn("has a damaged entry, which is deleted and computed again")
        return [found[key] for key, _ in batch if key in found]

    async def _read(
        self, slots: asyncio.Semaphore, call: Callable[[], T], seconds: float
    ) -> T | None:
        """The call's result, or None if the store is down or turns out to be."""
        await slots.acquire()
        if self._recovery:
            slots.release()
            return None
        future = self._loop.run_in_executor(self._readers, call)
        self._calls.add(future)
        future.add_done_callback(self._calls.discard)
        # In its own task, so that a hung store is noticed even if the caller is cancelled.
        outcome = self._loop.create_task(self._await_call(future, seconds))
        outcome.add_done_callback(lambda _: slots.release())
        return await asyncio.shield(outcome)

    async def _await_call(self, future: asyncio.Future[T], seconds: float) -> T | None:
        future.add_done_callback(lambda _: future.cancelled() or future.exception())
        await asyncio.wait([future], timeout=seconds)
        if future.cancelled():
            return None
        if not future.done():
            self._warn(f"took over {seconds:.2g} s to answer. It is left out until it is quicker")
        elif error := future.exception():
            self._warn(f"has failed ({self._describe(error)}). It is left out until it answers")
        else:
            return future.result()
        self._recovery = self._recovery or self._loop.create_task(self._recover())
        return None

    async def _recover(self) -> None:
        while True:
            await asyncio.sleep(RETRY_SECONDS)
            if self._calls:  # still hanging
                continue
            started = self._last_error_at = time.monotonic()
            probe = self._loop.run_in_executor(self._readers, self._has, _PROBE)
            (outcome,) = await asyncio.gather(probe, return_exceptions=True)
            if isinstance(outcome, list) and time.monotonic() - started < SLOW_SECONDS:
                self._recovery = None
                return

    def _write(self, job: Callable[[], None], size: int) -> None:
        def run() -> None:
            if time.monotonic() >= self._writable_at:
                try:
                    job()
                except Exception:
                    self._writable_at = time.monotonic() + RETRY_SECONDS
                    raise

        def done(future: asyncio.Future[None]) -> None:
            self._writes.remove(future)
            self._unsaved_bytes -= size
            if not future.cancelled() and (error := future.exception()):
                self._warn(f"cannot save ({self._describe(error)}). What it has is still used")

        self._writes.append(self._loop.run_in_executor(self._writer, run))
        self._writes[-1].add_done_callback(done)

    def _warn(self, what: str) -> None:
        now = time.monotonic()
        if now - self._last_error_at >= QUIET_SECONDS:
            log.warning("The %s store %s.", self._name, what)
        self._last_error_at = now

    def _describe(self, error: BaseException) -> str:
        text = urls.redact(str(error) or type(error).__name__, self._url)
        return " ".join(text.split())[:300].rstrip(".")

    # These run on the threads.

    def _has(self, keys: Sequence[str]) -> list[bool]:
        present: list[bool] = []
        for start in range(0, len(keys), BATCH_KEYS):
            some = keys[start : start + BATCH_KEYS]
            present += (bool(there) for _, there in zip(some, self._store.has(some), strict=True))
        return present

    def _get(self, batch: list[Block]) -> tuple[dict[str, Bytes], bool]:
        """Return the intact blocks by key, and whether any entry was damaged."""
        found, damaged = {}, False
        values = self._store.get([key for key, _ in batch])
        for (key, target), value in zip(batch, values, strict=True):
            if (block := decode_entry(key, value, len(target))) is not None:
                found[key] = block
            elif value is not None:
                damaged = True
        return found, damaged

    def _put(self, batch: list[Copy]) -> None:
        pairs = zip(batch, self._has([key for key, _ in batch]), strict=True)
        if fresh := {key: encode_entry(key, block) for (key, block), there in pairs if not there}:
            self._store.put(fresh)

    def _delete_damaged(self, batches: list[list[Block]]) -> None:
        """Unreadable entries are deleted too, since `has` may go on reporting them."""
        for batch in batches:
            found, _ = self._get(batch)
            if bad := [key for key, _ in batch if key not in found]:
                self._store.delete(bad)


def _batches(blocks: Sequence[B]) -> Iterator[list[B]]:
    batch: list[B] = []
    size = 0
    for block in blocks:
        if batch and (size + len(block[1]) > BATCH_BYTES or len(batch) == BATCH_KEYS):
            yield batch
            batch, size = [], 0
        batch.append(block)
        size += len(block[1])
    if batch:
        yield batch


def _size(blocks: Sequence[Block]) -> int:
    return sum(len(block) for _, block in blocks)
