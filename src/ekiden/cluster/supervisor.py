"""Keeps a deployment's engines running, on this host or elsewhere."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Protocol

from ekiden.config.options import PORTS_PER_ENGINE, Options
from ekiden.errors import EkidenError
from ekiden.frontend.engine_client import EngineClient
from ekiden.frontend.worker_link import WorkerLink
from ekiden.ipc.child_process import FROZEN_TIMEOUTS, BackOff

# A restart may take this many times as long as the first start, and this many worker timeouts more.
RESTART_ALLOWANCE = (3, 12)
REACH_SECONDS = 15.0  # for the first link to an engine that listens

log = logging.getLogger(__name__)


class Engine(Protocol):
    """A place for one engine process after another."""

    async def start(self) -> str:
        """Return its address once it listens. Raises EkidenError if it never will."""

    async def ended(self) -> str:
        """Wait for its end, and say how it came, as in "exited with code 1"."""

    async def kill(self) -> None:
        """Make room for the next `start`, whatever became of the last."""


@dataclass(frozen=True, eq=False)
class Member:
    name: str
    role: str
    options: Options  # the engine's own


def plan_members(options: Options) -> list[Member]:
    counts = {"prefill": options.cluster.prefill, "decode": options.cluster.decode}
    members: list[Member] = []
    for role, count in (counts if options.cluster.decode else {options.cluster.role: 1}).items():
        for number in range(count):
            port = (
                options.network.engine_port
                and options.network.engine_port + PORTS_PER_ENGINE * len(members)
            )
            own = options.updated(api_key=None, port=0, engine_port=port, prefill=0, decode=0)
            members.append(Member(f"{'engine' if role == 'both' else role}-{number}", role, own))
    return members


@asynccontextmanager
async def supervise(
    engines: Mapping[Member, Engine], options: Options, key: bytes
) -> AsyncIterator[EngineClient]:
    """Start the engines, and yield once all are healthy. Stopping them is left to the caller."""
    supervisors = [_Supervisor(member, engine) for member, engine in engines.items()]
    tasks = [asyncio.create_task(supervisor.start()) for supervisor in supervisors]
    try:
        await asyncio.gather(*tasks)
        async with EngineClient(
            [supervisor.link for supervisor in supervisors], options, key
        ) as engine_client:
            for supervisor in supervisors:
                await supervisor.reach()
            tasks = [asyncio.create_task(supervisor.keep_running()) for supervisor in supervisors]
            yield engine_client
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class _Supervisor:
    def __init__(self, member: Member, engine: Engine) -> None:
        self.link = WorkerLink(member.name, member.role, self._locate)
        self._member = member
        self._engine = engine
        self._address = ""
        self._listening = asyncio.Event()
        self._restart_seconds = 0.0

    async def start(self) -> None:
        began, (starts, timeouts) = time.monotonic(), RESTART_ALLOWANCE
        self._address = await self._engine.start()
        self._listening.set()
        self._restart_seconds = self._restart_seconds or (
            starts * (time.monotonic() - began)
            + timeouts * self._member.options.cluster.worker_timeout_seconds
        )

    async def reach(self) -> None:
        try:
            await asyncio.wait_for(self.link.connected.wait(), REACH_SECONDS)
        except TimeoutError:
            raise EkidenError(
                f"{self._member.name} started at {self._address}, but cannot be reached. "
                "If a firewall is between, fix the ports with --engine-port and open them."
            ) from None

    async def keep_running(self) -> None:
        back_off = BackOff()
        while True:
            started = time.monotonic()
            ending = await self._watch()
            self._listening.clear()
            await self._engine.kill()
            back_off.ended(started)
            log.warning("%s %s. Restarting it.", self._member.name, ending)
            while not self._listening.is_set():
                await back_off.wait()
                await self._try_restart()

    async def _try_restart(self) -> None:
        try:
            await asyncio.wait_for(self.start(), self._restart_seconds)
            return
        except TimeoutError:
            reason = f"It was still starting after {self._restart_seconds:.0f} s."
            self._restart_seconds *= 2  # in case it was only slow, as on a node with no model yet
        except Exception as error:  # whatever it is, supervision must go on
            reason = str(error) if isinstance(error, EkidenError | OSError) else repr(error)
        log.warning("Cannot restart %s: %s", self._member.name, reason)
        await self._engine.kill()

    async def _watch(self) -> str:
        """Wait until the engine ends or stays out of reach, and say which."""
        misses = 0
        while misses <= FROZEN_TIMEOUTS:
            with suppress(TimeoutError):
                seconds = self._member.options.cluster.worker_timeout_seconds
                return await asyncio.wait_for(self._engine.ended(), seconds)
            misses = 0 if self.link.connected.is_set() else misses + 1
        return "is frozen or out of reach"

    async def _locate(self) -> str:
        await self._listening.wait()
        return self._address
