"""The front end's handle on its speech stage: drives the scheduler with real time and pipes."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Iterable
from typing import Self

from ekiden.errors import UnavailableError
from ekiden.ipc.alarm import Alarm
from ekiden.speech.events import Abort, Append, Closed, Event, Frozen, Lost, Open, Play, Read
from ekiden.speech.messages import Chunk, StageSetup, StageStep, VoiceInfo
from ekiden.speech.process import StageProcess
from ekiden.speech.scheduler import StageScheduler
from ekiden.speech.status import SlotCounts, StageStatus, VoiceStatus

log = logging.getLogger(__name__)


class Utterance:
    """Both ends of one stream: chunks go in and samples come out. Always `close` it."""

    def __init__(self, name: int, tell: Callable[[Event], None]) -> None:
        self.closed: Closed | None = None
        self._name = name
        self._tell = tell
        self._unread: list[bytes] = []
        self._changed = asyncio.Event()

    def write(self, chunks: Iterable[Chunk]) -> None:
        for chunk in chunks:
            self._tell(Append(self._name, chunk))

    async def read(self) -> bytes:
        """All of the samples that are waiting; none at the end. An error follows its audio."""
        while not self._unread and self.closed is None:
            self._changed.clear()
            await self._changed.wait()
        if not self._unread and self.closed is not None and self.closed.error is not None:
            raise self.closed.error
        unread, self._unread = self._unread, []
        self._tell(Read(self._name))
        return b"".join(unread)

    def close(self, error: Exception | None = None) -> None:
        self._tell(Abort(self._name, error))

    def put(self, command: Play | Closed) -> None:
        if isinstance(command, Play):
            self._unread.append(command.samples)
        else:
            self.closed = command
        self._changed.set()


class Stage:
    """An async context manager. Restarts of the process are invisible from here."""

    def __init__(self, setup: StageSetup, timeout_seconds: float) -> None:
        self.pipeline = setup.pipeline
        self._scheduler = StageScheduler(setup.pipeline, timeout_seconds)
        self._process = StageProcess(setup, self._tell)
        self._utterances: dict[int, Utterance] = {}
        self._names = itertools.count()
        self._alarm = Alarm(self._tell)

    async def __aenter__(self) -> Self:
        try:
            await self._process.start()
        except BaseException:
            await self._process.stop()
            raise
        self._keeper = asyncio.create_task(self._process.keep_running())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._tell(Lost())
        for utterance in list(self._utterances.values()):
            utterance.close(UnavailableError("The server is stopping."))
        self._keeper.cancel()
        await asyncio.wait([self._keeper])
        await self._process.stop()
        self._alarm.cancel()

    @property
    def voices(self) -> dict[str, VoiceInfo]:
        return self._scheduler.voices

    def open(self, voice: str, live: bool, from_model: bool) -> Utterance:
        """Raises at once if the stream cannot be served."""
        name = next(self._names)
        self._utterances[name] = utterance = Utterance(name, self._tell)
        self._tell(Open(name, voice, live, from_model))
        if utterance.closed is not None and utterance.closed.error is not None:
            raise utterance.closed.error
        return utterance

    def status(self) -> StageStatus:
        scheduler = self._scheduler
        return StageStatus(
            id="piper-0" if self.pipeline.codec is None else "codec-0",
            pid=scheduler.pid,
            healthy=scheduler.pid is not None,
            async_chunks=self.pipeline.async_chunks,
            slots=SlotCounts(self.pipeline.slots, len(scheduler.held)),
            streams=len(scheduler.streams),
            voices={
                voice: VoiceStatus(round(scheduler.admission.cost(voice), 4))
                for voice in scheduler.voices
            },
            spoken_seconds=round(scheduler.spoken_seconds, 3),
            refused=scheduler.refused,
            restarts=self._process.restarts,
        )

    def _tell(self, event: Event | None = None) -> None:
        now = time.monotonic()
        if event is not None:
            self._scheduler.handle(event, now)
        for command in self._scheduler.plan(now):
            match command:
                case StageStep():
                    self._process.send(command)
                case Play():
                    self._utterances[command.id].put(command)
                case Closed():
                    self._utterances.pop(command.id).put(command)
                case Frozen():
                    log.warning("The speech stage is not answering.")
                    self._process.kill()
        self._alarm.set(self._scheduler.next_deadline(), now)
