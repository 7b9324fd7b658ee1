"""An engine process on this host."""

import asyncio
import signal
from contextlib import suppress
from typing import TypeVar

import msgspec

from ekiden.engine.launch import Launch, Launched
from ekiden.errors import EkidenError
from ekiden.ipc import addresses
from ekiden.ipc.child_process import describe_exit, spawn

T = TypeVar("T")

SAVE_SECONDS = 3.0  # a little over what an engine allows itself


class Child:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._process: asyncio.subprocess.Process | None = None
        self._listening = False

    async def start(self) -> str:
        self._listening = False
        self._process = process = await spawn("ekiden.engine")
        assert process.stdin is not None
        process.stdin.write(msgspec.json.encode(self._launch) + b"\n")
        launched = await receive(process, msgspec.json.Decoder(Launched))
        if launched is None:
            raise EkidenError(f"{self._launch.name} {await self.ended()} while it was starting.")
        if launched.error is not None:
            raise EkidenError(launched.error)
        self._listening = True
        return addresses.join(
            addresses.from_this_host(self._launch.options.network.host), launched.port
        )

    async def ended(self) -> str:
        assert self._process is not None
        return describe_exit(await self._process.wait())

    async def stop(self) -> None:
        """End the engine now, but for a moment in which it writes out its pending saves."""
        try:
            if self._process and self._launch.options.transfer.kv_store and self._listening:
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


async def receive(
    process: asyncio.subprocess.Process, decoder: msgspec.json.Decoder[T]
) -> T | None:
    """The next message on a child's output, or None at its end.

    Something may print there before the child can redirect it, such as a `sitecustomize` module.
    """
    assert process.stdout is not None
    while not process.stdout.at_eof():
        with suppress(ValueError, msgspec.DecodeError):  # too long a line, or not ours
            return decoder.decode(await process.stdout.readline())
    return None
