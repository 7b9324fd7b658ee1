"""Keeps one engine process running."""

import asyncio
import logging
import os
import signal
import sys
import time
from contextlib import suppress

import msgspec

from ekiden.engine.launch import Launch, Launched
from ekiden.errors import EkidenError
from ekiden.server.links import WorkerLink
from ekiden.wire import addresses

BACK_OFF_SECONDS = (0.1, 30.0)  # the first wait, doubled up to the second
STABLE_SECONDS = 10.0  # an engine that lasted this long starts the back-off afresh
FROZEN_TIMEOUTS = 3  # an engine that is out of reach for this many worker timeouts is replaced
SAVE_SECONDS = 3.0  # a little over what an engine allows itself

log = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, launch: Launch, role: str) -> None:
        self.link = WorkerLink(launch.name, role, self._locate)
        self._launch = launch
        self._process: asyncio.subprocess.Process | None = None
        self._address = ""
        self._listening = asyncio.Event()

    async def start(self) -> None:
        """Returns once the engine listens. Raises EkidenError if it never will."""
        # In a session of its own, so that Ctrl-C reaches us alone and we choose how it ends.
        self._process = process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "ekiden.engine"),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env={"OPENBLAS_NUM_THREADS": "1", **os.environ},
            start_new_session=True,
        )
        assert process.stdin is not None
        assert process.stdout is not None
        process.stdin.write(msgspec.json.encode(self._launch) + b"\n")
        line = await process.stdout.readline()
        if not line:
            ending = _describe(await process.wait())
            raise EkidenError(f"{self._launch.name} {ending} while it was starting.")
        launched = msgspec.json.decode(line, type=Launched)
        if launched.error is not None:
            raise EkidenError(launched.error)
        host = addresses.from_this_host(self._launch.options.host)
        self._address = addresses.join(host, launched.port)
        self._listening.set()

    async def keep_running(self) -> None:
        wait = BACK_OFF_SECONDS[0]
        while True:
            started = time.monotonic()
            ending = await self._watch()
            self._listening.clear()
            await self.kill()
            if time.monotonic() - started > STABLE_SECONDS:
                wait = BACK_OFF_SECONDS[0]
            log.warning("%s %s. Restarting it.", self._launch.name, ending)
            while not self._listening.is_set():
                await asyncio.sleep(wait)
                wait = min(2 * wait, BACK_OFF_SECONDS[1])
                try:
                    await self.start()
                except (EkidenError, OSError) as error:
                    log.warning("Cannot restart %s: %s", self._launch.name, error)
                    await self.kill()

    async def stop(self) -> None:
        """End the engine now, but for a moment in which it writes out its pending saves."""
        try:
            if self._process and self._launch.options.kv_store and self._listening.is_set():
                with suppress(ProcessLookupError, TimeoutError):
                    self._process.send_signal(signal.SIGINT)
                    await asyncio.wait_for(self._process.wait(), SAVE_SECONDS)
        finally:
            await self.kill()

    async def kill(self) -> None:
        # Only this signal ends a frozen engine.
        if self._process is not None:
            with suppress(ProcessLookupError):
                self._process.kill()
            await self._process.wait()
            if self._process.stdin is not None:
                self._process.stdin.close()

    async def _watch(self) -> str:
        """Wait until the engine exits or stays out of reach, and say which."""
        assert self._process is not None
        misses = 0
        while misses <= FROZEN_TIMEOUTS:
            with suppress(TimeoutError):
                seconds = self._launch.options.worker_timeout_seconds
                return _describe(await asyncio.wait_for(self._process.wait(), seconds))
            misses = 0 if self.link.connected.is_set() else misses + 1
        return "is frozen"

    async def _locate(self) -> str:
        await self._listening.wait()
        return self._address


def _describe(code: int) -> str:
    return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
