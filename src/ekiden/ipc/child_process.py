"""What engines, speech stages and Ray's driver share: each is a child that talks over pipes."""

import asyncio
import ctypes
import os
import signal
import sys
import time

BACK_OFF_SECONDS = (0.1, 30.0)  # the first wait, doubled up to the second
STABLE_SECONDS = 10.0  # a process that lasted this long starts the back-off afresh
FROZEN_TIMEOUTS = 3  # a process that is silent for this many worker timeouts is replaced

_PR_SET_PDEATHSIG = 1


async def spawn(module: str, **environment: str) -> asyncio.subprocess.Process:
    # In a session of its own, so that Ctrl-C reaches us alone and we choose how it ends.
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", module),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env={"OPENBLAS_NUM_THREADS": "1", **os.environ, **environment},
        start_new_session=True,
    )


def describe_exit(code: int) -> str:
    return f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"


class BackOff:
    """Paces the restarts of a process that keeps failing."""

    def __init__(self) -> None:
        self._seconds = BACK_OFF_SECONDS[0]

    def ended(self, started: float) -> None:
        """The process that has run since this moment of `time.monotonic` is gone."""
        if time.monotonic() - started > STABLE_SECONDS:
            self._seconds = BACK_OFF_SECONDS[0]

    async def wait(self) -> None:
        await asyncio.sleep(self._seconds)
        self._seconds = min(2 * self._seconds, BACK_OFF_SECONDS[1])


def die_with_parent() -> None:
    """For a child, on top of watching its input: a frozen one would never see that close."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def take_output() -> int:
    """Return a child's pipe to its parent, which nothing that a library prints can now reach."""
    to_parent = os.dup(1)
    os.dup2(2, 1)
    return to_parent
