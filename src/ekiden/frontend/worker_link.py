"""The front end's link to one worker, which reconnects whenever it breaks."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from ekiden.ipc.link import Link
from ekiden.protocol.events import Disconnected
from ekiden.protocol.messages import Describe, Message, ModelFiles, Ping, Pong
from ekiden.protocol.requests import Output
from ekiden.protocol.status import EngineInfo, EngineStatus, WorkerStatus
from ekiden.router.events import Connected, ReceivedBatch, RouterEvent

ENGINE_PORT_HEADER = "Ekiden-Engine-Port"  # on a worker's /health, for `ekiden route`
RECONNECT_SECONDS = (0.05, 1.0)  # the first wait, doubled up to the second
STATUS_WAIT_SECONDS = 1.0

log = logging.getLogger(__name__)


class WorkerLink:
    """`locate` gives the engine's current address, or raises ConnectionError with the reason."""

    def __init__(self, name: str, role: str, locate: Callable[[], Awaitable[str]]) -> None:
        self.name = name
        self.role = role
        self.info: EngineInfo | None = None  # kept while it is disconnected
        self.address: str | None = None
        self.connected = asyncio.Event()
        self._locate = locate
        self._link: Link | None = None
        self._status = EngineStatus()
        self._files: asyncio.Future[ModelFiles] | None = None
        self._was_unreachable = False  # we have logged that it cannot be reached
        self._ping_serial = 0
        self._pongs: dict[int, asyncio.Event] = {}

    async def maintain(self, key: bytes, post: Callable[..., None]) -> None:
        wait, last_reason = RECONNECT_SECONDS[0], None
        while True:
            try:
                self.address = await self._locate()
                self._link = Link.dial(self.address, key, lambda got: post(*self._events(got)))
                reason = await asyncio.shield(self._link.closed)
            except ConnectionError as error:
                reason = str(error)
            finally:
                self.hang_up("the front end is stopping")
            if self.connected.is_set():
                self.connected.clear()
                self._status = EngineStatus()
                for answered in self._pongs.values():  # no answer will come now
                    answered.set()
                log.warning("Lost %s: %s.", self.name, reason)
                post(Disconnected(self.name))
                wait, last_reason = RECONNECT_SECONDS[0], reason
            elif reason != last_reason:
                last_reason, self._was_unreachable = reason, True
                log.warning("Cannot reach %s: %s.", self.name, reason)
            await asyncio.sleep(wait)
            wait = min(2 * wait, RECONNECT_SECONDS[1])

    def send(self, messages: Sequence[Message]) -> None:
        if self._link is not None:
            self._link.send(messages)

    def hang_up(self, reason: str) -> None:
        if self._link is not None:
            self._link.close(reason)

    async def status(self) -> WorkerStatus:
        """The worker's current status, or its last known one if it is slow to answer."""
        if self.connected.is_set():
            self._ping_serial = serial = self._ping_serial + 1
            self._pongs[serial] = answered = asyncio.Event()
            self.send([Ping(serial)])
            try:
                await asyncio.wait_for(answered.wait(), STATUS_WAIT_SECONDS)
            except TimeoutError:
                pass
            finally:
                del self._pongs[serial]
        healthy = self.connected.is_set()
        pid = self.info.pid if healthy and self.info else None
        return WorkerStatus(self.name, self.role, pid, healthy, self._status)

    async def describe(self) -> ModelFiles | None:
        """None if the link breaks first."""
        assert self._link is not None
        self._files = files = asyncio.Future[ModelFiles]()
        self.send([Describe()])
        either: list[asyncio.Future[Any]] = [files, self._link.closed]
        await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        self._files = None
        return files.result() if files.done() else None

    def _events(self, messages: list[Message]) -> list[RouterEvent]:
        events: list[RouterEvent] = []
        for message in messages:
            if isinstance(message, Output):
                continue
            if isinstance(message, EngineInfo):
                events.append(self._on_connected(message))
            elif isinstance(message, ModelFiles) and self._files and not self._files.done():
                self._files.set_result(message)
            elif isinstance(message, Pong):
                self._status = message.status
                if answered := self._pongs.get(message.serial):
                    answered.set()
        # An engine's info is its first message, so it is in order ahead of the batch.
        return [*events, ReceivedBatch(self.name, messages)]

    def _on_connected(self, info: EngineInfo) -> Connected:
        if self.info is not None:
            log.info("%s is back.", self.name)
        elif self._was_unreachable:
            log.info("Reached %s.", self.name)
        self.info = info
        self.connected.set()
        return Connected(self.name, self.role, info)
