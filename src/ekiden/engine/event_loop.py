"""Drives one core with real time, sockets and a compute thread. It makes no decisions."""

import asyncio
import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable
from functools import partial

from ekiden.core.engine_core import EngineCore
from ekiden.ipc.alarm import Alarm
from ekiden.ipc.handshake import MAX_STRANGERS
from ekiden.ipc.link import Link
from ekiden.kv_transfer.dispatcher import TransferDispatcher
from ekiden.protocol.events import (
    ComputeMask,
    Disconnected,
    Event,
    Received,
    ReleaseGrammar,
    Send,
    StepDone,
    Warn,
)
from ekiden.protocol.forward_batch import ForwardBatch, SequenceOutput
from ekiden.protocol.messages import Describe, Draining, Granted, Message, ModelFiles
from ekiden.protocol.status import EngineInfo
from ekiden.structured_output.mask_worker import MaskWorker

ACCEPTED = "accepted "  # starts the name of a link that we did not dial; no address has a space
DRAIN_POLL_SECONDS = 0.1

log = logging.getLogger(__name__)


class EngineLoop:
    def __init__(
        self,
        core: EngineCore,
        run_step: Callable[[ForwardBatch], tuple[SequenceOutput, ...]],
        dispatcher: TransferDispatcher,
        info: EngineInfo,
        describe: Callable[[], ModelFiles],
        cluster_key: bytes,
        mask_worker: MaskWorker,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self.finished: asyncio.Future[None] = self._loop.create_future()
        self._core = core
        self._switchboard = dispatcher
        self._greeting: list[Message] = [info]
        self._describe = describe
        self._key = cluster_key
        self._mask_worker = mask_worker
        self._links: dict[str, Link] = {}
        self._strangers: dict[str, Link] = {}
        self._serials = itertools.count()
        self._alarm = Alarm(self._turn)
        self._steps: queue.SimpleQueue[ForwardBatch] = queue.SimpleQueue()
        threading.Thread(
            target=self._compute, args=(run_step,), name="compute", daemon=True
        ).start()

    def accept(self) -> Link:
        name = f"{ACCEPTED}{next(self._serials)}"
        link = self._keep(name, Link(self._key, partial(self._receive, name), dialled=False))
        link.send(self._greeting)
        self._strangers[name] = link
        link.trusted.add_done_callback(lambda _: self._strangers.pop(name, None))
        if len(self._strangers) > MAX_STRANGERS:
            self._strangers.pop(next(iter(self._strangers))).close("it did not answer")
        return link

    def post(self, event: Event) -> None:
        """Hand the core an event from another thread."""
        self._loop.call_soon_threadsafe(self._turn, event)

    def drain(self, seconds: float) -> None:
        """Ask routers to send no more, and finish once idle or after `seconds`."""
        self._announce_drain()
        self._loop.call_later(DRAIN_POLL_SECONDS, self._finish_if_idle, time.monotonic() + seconds)

    def _announce_drain(self) -> None:
        if Draining() not in self._greeting:
            self._greeting.append(Draining())
            for name, link in self._links.items():
                if name.startswith(ACCEPTED):
                    link.send([Draining()])

    def _finish_if_idle(self, deadline: float) -> None:
        if self._core.status().busy and time.monotonic() < deadline:
            self._loop.call_later(DRAIN_POLL_SECONDS, self._finish_if_idle, deadline)
        elif not self.finished.done():
            self.finished.set_result(None)

    def _compute(self, run_step: Callable[[ForwardBatch], tuple[SequenceOutput, ...]]) -> None:
        try:
            while True:
                self.post(StepDone(run_step(self._steps.get())))
        except BaseException as error:
            self._loop.call_soon_threadsafe(self._fail, error)

    def _fail(self, error: BaseException) -> None:
        # Nothing about the cache is certain now. A restart costs less than one wrong answer.
        if not self.finished.done():
            self.finished.set_exception(error)

    def _receive(self, name: str, messages: list[Message]) -> None:
        # Peers are greeted like routers, and their draining is not ours.
        if Draining() in messages and name.startswith(ACCEPTED):
            self._announce_drain()
        if Describe() in messages:
            self._links[name].send([self._describe()])
        self._turn(*(Received(name, message) for message in messages))

    def _turn(self, *events: Event) -> None:
        if self.finished.done():
            return
        try:
            now = time.monotonic()
            for event in events:
                self._core.handle(event, now)
            self._execute(now)
        except Exception as error:
            self._fail(error)

    def _execute(self, now: float) -> None:
        outgoing: dict[str, list[Message]] = {}
        for command in self._core.plan(now):
            match command:
                case Send(name, Granted() as grant) if mirror := self._switchboard.mirror:
                    copied = asyncio.wrap_future(mirror.refresh(grant.blocks))
                    copied.add_done_callback(partial(self._grant, name, grant))
                case Send(name, message):
                    outgoing.setdefault(name, []).append(message)
                case ForwardBatch():
                    self._steps.put(command)
                case ComputeMask() | ReleaseGrammar():
                    self._mask_worker.execute(command)
                case Warn(text):
                    log.warning("%s", text)
                case _:
                    self._switchboard.execute(command)
        for name, messages in outgoing.items():
            if name not in self._links and not name.startswith(ACCEPTED):
                self._keep(name, Link.dial(name, self._key, partial(self._receive, name)))
            if link := self._links.get(name):
                link.send(messages)
        self._alarm.set(self._core.next_deadline(), now)

    def _grant(self, name: str, grant: Granted, copied: asyncio.Future[None]) -> None:
        if error := copied.exception():
            self._fail(error)
        elif link := self._links.get(name):
            link.send([grant])

    def _keep(self, name: str, link: Link) -> Link:
        self._links[name] = link
        link.closed.add_done_callback(lambda closed: self._forget(name, closed.result()))
        return link

    def _forget(self, name: str, reason: str) -> None:
        link = self._links.pop(name)
        self._strangers.pop(name, None)
        if not name.startswith(ACCEPTED) and not link.trusted.done():
            log.warning("Cannot reach the prefiller at %s: %s.", name, reason)
        self._turn(Disconnected(name))
