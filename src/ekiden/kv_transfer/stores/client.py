"""Puts one blocking store to work for an engine, which must never wait for it.

All decisions are taken on the event loop. Threads only call the store and work out checksums, and
never write to a pool: so a fetch can be given up at once, whatever the store is doing.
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
from ekiden.kv_transfer.regions import Bytes, Region
from ekiden.kv_transfer.stores import urls
from ekiden.kv_transfer.stores.entries import seal, unseal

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
REST_SECONDS = 2.0  # before a store that failed is tried again
QUIET_SECONDS = 300.0  # trouble that follows this long without any is worth another warning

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
        self._asking, self._fetching = asyncio.Semaphore(1), asyncio.Semaphore(MAX_READS)
        self._calls: set[asyncio.Future[Any]] = set()
        self._recovery: asyncio.Task[None] | None = None  # while this runs, the store is down
        self._writes: deque[asyncio.Future[None]] = deque()
        self._unsaved_bytes = 0
        self._writable_at = 0.0
        self._last_trouble = -QUIET_SECONDS

    async def connect(self) -> None:
        """Connect now, so that no request pays for it and a wrong address is reported early."""
        await self._read(self._asking, partial(self._has, _PROBE), REST_SECONDS)

    async def look_up(self, keys: Sequence[str]) -> list[bool]:
        answer = await self._read(self._asking, partial(self._has, keys), SLOW_SECONDS)
        return answer or [False] * len(keys)

    async def fetch(self, blocks: Sequence[Block]) -> bool:
        """Fill every block, or return False. Nothing is written once the task is cancelled."""
        batches = list(_batches(blocks))
        reads = (self._loop.create_task(self._read_batch(batch)) for batch in batches)
        ahead = deque(islice(reads, MAX_READS))  # so that the store works while we copy
        try:
            for number, batch in enumerate(batches):
                if (found := await ahead.popleft()) is None:
                    return False
                if len(found) < len(batch):
                    # Damage seldom comes alone. This runs before the recompute's saves, which
                    # would skip whatever still exists.
                    self._write(partial(self._scrub, batches[number:]), 0)
                    return False
                ahead.extend(islice(reads, 1))
                await asyncio.sleep(0)  # lets that read begin
                for (_, target), block in zip(batch, found, strict=True):
                    target[:] = block
            return True
        finally:
            for read in ahead:
                read.cancel()

    def admit(self, blocks: Sequence[Block]) -> int:
        """Set room aside for as many of the first blocks as fit, and say how many.

        `save` or `withdraw` must follow.
        """
        if time.monotonic() < self._writable_at or self._recovery:
            return 0
        for count, (_, block) in enumerate(blocks):
            if self._unsaved_bytes and self._unsaved_bytes + len(block) > MAX_UNSAVED_BYTES:
                self._warn("takes saves too slowly, so some are dropped")
                return count
            self._unsaved_bytes += len(block)
        return len(blocks)

    def withdraw(self, blocks: Sequence[Block], error: Exception) -> None:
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
        result = await self._read(self._fetching, partial(self._get, batch), seconds)
        if result is None:
            return None
        found, damaged = result
        if damaged:
            self._warn("has a damaged entry, which is deleted and computed again")
        return found

    async def _read(
        self, turn: asyncio.Semaphore, call: Callable[[], T], seconds: float
    ) -> T | None:
        """The call's result, or None if the store is down or turns out to be."""
        await turn.acquire()
        if self._recovery:
            turn.release()
            return None
        future = self._loop.run_in_executor(self._readers, call)
        self._calls.add(future)
        future.add_done_callback(self._calls.discard)
        # Apart from the caller, whose cancellation must not hide a store that hangs.
        verdict = self._loop.create_task(self._judge(future, seconds))
        verdict.add_done_callback(lambda _: turn.release())
        return await asyncio.shield(verdict)

    async def _judge(self, future: asyncio.Future[T], seconds: float) -> T | None:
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
            await asyncio.sleep(REST_SECONDS)
            if self._calls:  # still hanging
                continue
            started = self._last_trouble = time.monotonic()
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
                    self._writable_at = time.monotonic() + REST_SECONDS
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
        if now - self._last_trouble >= QUIET_SECONDS:
            log.warning("The %s store %s.", self._name, what)
        self._last_trouble = now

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

    def _get(self, batch: list[Block]) -> tuple[list[Bytes], list[str]]:
        """The blocks that are intact, and the keys of those that are there but are not."""
        found, damaged = [], []
        values = self._store.get([key for key, _ in batch])
        for (key, target), value in zip(batch, values, strict=True):
            if (block := unseal(key, value, len(target))) is not None:
                found.append(block)
            elif value is not None:
                damaged.append(key)
        return found, damaged

    def _put(self, batch: list[Copy]) -> None:
        pairs = zip(batch, self._has([key for key, _ in batch]), strict=True)
        if fresh := {key: seal(key, block) for (key, block), there in pairs if not there}:
            self._store.put(fresh)

    def _scrub(self, batches: list[list[Block]]) -> None:
        """Delete what cannot be read too, since the store may go on claiming to have it."""
        for batch in batches:
            pairs = zip(batch, self._store.get([key for key, _ in batch]), strict=True)
            if bad := [key for (key, to), value in pairs if unseal(key, value, len(to)) is None]:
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
