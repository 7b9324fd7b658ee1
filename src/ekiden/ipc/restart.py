"""Restarts a process that ends, with exponential back-off. Engines and the speech stage use it."""

import asyncio
import logging
import time
from typing import Protocol

from ekiden.errors import EkidenError

FIRST_DELAY_SECONDS = 0.1
MAX_DELAY_SECONDS = 30.0
STABLE_SECONDS = 10.0  # a process that ran for this long resets the back-off
FROZEN_TIMEOUTS = 3  # a process that is silent for this many worker timeouts is replaced

log = logging.getLogger(__name__)


class Restartable(Protocol):
    async def watch(self) -> str:
        """Wait until the process needs replacing, and say why, as in "exited with code 1"."""

    async def kill(self) -> None:
        """End whatever is left of it."""

    async def restart(self) -> None:
        """Return once a new one is ready."""


async def keep_running(name: str, process: Restartable) -> None:
    """Runs until it is cancelled. The first start is the caller's, as its failure is fatal."""
    delay = FIRST_DELAY_SECONDS
    while True:
        started = time.monotonic()
        how = await process.watch()
        await process.kill()
        log.warning("%s %s. Restarting it.", name, how)
        if time.monotonic() - started > STABLE_SECONDS:
            delay = FIRST_DELAY_SECONDS
        while True:
            await asyncio.sleep(delay)
            delay = min(2 * delay, MAX_DELAY_SECONDS)
            try:
                await process.restart()
                break
            except Exception as error:  # whatever it is, supervision must go on
                reason = str(error) if isinstance(error, EkidenError | OSError) else repr(error)
                log.warning("Cannot restart %s: %s", name.lower(), reason)
                await process.kill()
