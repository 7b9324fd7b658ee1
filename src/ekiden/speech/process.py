"""Keeps one stage process running, and carries its messages."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from ekiden.errors import EkidenError
from ekiden.ipc.child_process import BackOff, describe_exit, spawn
from ekiden.speech import messages
from ekiden.speech.events import Event, Lost
from ekiden.speech.messages import FromStage, Ready, StageSetup, ToStage, Unable

START_SECONDS = 600.0

log = logging.getLogger(__name__)


class StageProcess:
    def __init__(self, setup: StageSetup, tell: Callable[[Event], None]) -> None:
        self.restarts = 0
        self._setup = setup
        self._tell = tell
        self._process: asyncio.subprocess.Process | None = None

    async def start(self) -> None:
        """Returns once the stage can speak. Raises EkidenError if it never will."""
        self._process = await spawn("ekiden.speech")
        self.send(self._setup)
        try:
            answer = await asyncio.wait_for(self._first_answer(), START_SECONDS)
        except TimeoutError:
            answer = None
        if isinstance(answer, Unable):
            raise EkidenError(answer.message)
        if not isinstance(answer, Ready):
            raise EkidenError(f"The speech stage {await self.stop()} while it was starting.")
        self._tell(answer)

    async def keep_running(self) -> None:
        back_off = BackOff()
        while True:
            started = time.monotonic()
            while (message := await self._receive()) and not isinstance(message, Unable):
                self._tell(message)
            self._tell(Lost())
            log.warning("The speech stage %s. Restarting it.", await self.stop())
            back_off.ended(started)
            while self._process is None:
                await back_off.wait()
                try:
                    await self.start()
                except (EkidenError, OSError) as error:
                    log.warning("Cannot restart the speech stage: %s", error)
                    await self.stop()
            self.restarts += 1

    def send(self, message: ToStage) -> None:
        pipe = self._process.stdin if self._process else None
        if pipe is not None and not pipe.is_closing():  # a death shows on the other pipe
            pipe.write(messages.encode(message))

    def kill(self) -> None:
        # A stage has nothing to save, and only this signal ends a frozen one.
        if self._process is not None:
            with suppress(ProcessLookupError):
                self._process.kill()

    async def stop(self) -> str:
        """End the process if it still runs, and say how it ended."""
        if (process := self._process) is None:
            return "is gone"
        assert process.stdin is not None
        assert process.stdout is not None
        self.kill()
        process.stdin.close()
        await process.stdout.read()  # asyncio reports no exit while a pipe is left unread
        code = await process.wait()
        self._process = None
        return describe_exit(code)

    async def _first_answer(self) -> FromStage | None:
        """Something may print before the stage can redirect its output, such as `sitecustomize`."""
        assert self._process is not None
        assert self._process.stdout is not None
        while not self._process.stdout.at_eof():
            with suppress(ValueError):  # too long a line
                if await self._process.stdout.readline() == messages.GREETING:
                    return await self._receive()
        return None

    async def _receive(self) -> FromStage | None:
        assert self._process is not None
        assert self._process.stdout is not None
        pipe = self._process.stdout
        try:
            size = messages.body_size(await pipe.readexactly(messages.HEADER_BYTES))
            return messages.decode_from_stage(await pipe.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError, msgspec.DecodeError):
            return None
