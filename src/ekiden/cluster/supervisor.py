"""Keeps a deployment's engines running, on this host or on Ray."""

import asyncio
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Protocol

from ekiden.config.options import PORTS_PER_ENGINE, EngineOptions, Options
from ekiden.errors import EkidenError
from ekiden.frontend.engine_client import EngineClient
from ekiden.frontend.worker_link import WorkerLink
from ekiden.ipc.restart import FROZEN_TIMEOUTS, keep_running
from ekiden.router.worker import AUTO_ROLE

# A restart may take this many times as long as the first start, plus this many worker timeouts.
RESTART_STARTS, RESTART_TIMEOUTS = 3, 12
CONNECT_SECONDS = 15.0  # for the first link to an engine that listens


class EngineHandle(Protocol):
    """Runs one worker's engine process, and each one that replaces it."""

    async def start(self) -> str:
        """Return the engine's address once it listens. Raises EkidenError if it never will."""

    async def wait(self) -> str:
        """Wait for the engine's end, and describe it, as in "exited with code 1"."""

    async def kill(self) -> None:
        """End the engine, in whatever state it is, so that `start` may be called again."""


@dataclass(frozen=True, eq=False)
class WorkerSpec:
    name: str
    role: str
    options: EngineOptions


def plan_workers(options: EngineOptions) -> list[WorkerSpec]:
    cluster, first_port = options.cluster, options.network.engine_port
    counts: dict[str, int] = {cluster.role: 1}
    if cluster.decode:
        counts = {"prefill": cluster.prefill, "decode": cluster.decode}
    elif cluster.num_engines > 1:
        counts = {AUTO_ROLE: cluster.num_engines}
    workers: list[WorkerSpec] = []
    for role, count in counts.items():
        for number in range(count):
            name = f"{'engine' if role in ('both', AUTO_ROLE) else role}-{number}"
            port = first_port and first_port + PORTS_PER_ENGINE * len(workers)
            draft = None if role == "prefill" else options.scheduler.speculative_model
            own = options.updated(engine_port=port, speculative_model=draft)
            workers.append(WorkerSpec(name, role, own))
    return workers


@asynccontextmanager
async def supervise(
    engines: Mapping[WorkerSpec, EngineHandle], options: Options, key: bytes
) -> AsyncIterator[EngineClient]:
    """Start the engines, and yield once all are healthy. Stopping them is left to the caller."""
    workers = [_SupervisedWorker(spec, engine) for spec, engine in engines.items()]
    tasks = [asyncio.create_task(worker.start()) for worker in workers]
    try:
        await asyncio.gather(*tasks)
        async with EngineClient([worker.link for worker in workers], options, key) as engine_client:
            for worker in workers:
                await worker.wait_connected()
            tasks = [asyncio.create_task(keep_running(worker.name, worker)) for worker in workers]
            yield engine_client
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


class _SupervisedWorker:
    """A `Restartable` engine, and the link that follows it to each new address."""

    def __init__(self, spec: WorkerSpec, engine: EngineHandle) -> None:
        self.name = spec.name
        self.link = WorkerLink(spec.name, spec.role, self._locate)
        self._engine = engine
        self._timeout_seconds = spec.options.cluster.worker_timeout_seconds
        self._restart_seconds = 0.0
        self._address = ""
        self._listening = asyncio.Event()

    async def start(self) -> None:
        started = time.monotonic()
        await self._start_engine()
        seconds = time.monotonic() - started
        self._restart_seconds = RESTART_STARTS * seconds + RESTART_TIMEOUTS * self._timeout_seconds

    async def wait_connected(self) -> None:
        try:
            await asyncio.wait_for(self.link.connected.wait(), CONNECT_SECONDS)
        except TimeoutError:
            raise EkidenError(
                f"{self.name} started at {self._address}, but cannot be reached. "
                "If a firewall is between, fix the ports with --engine-port and open them."
            ) from None

    async def watch(self) -> str:
        misses = 0
        while misses <= FROZEN_TIMEOUTS:
            with suppress(TimeoutError):
                return await asyncio.wait_for(self._engine.wait(), self._timeout_seconds)
            misses = 0 if self.link.connected.is_set() else misses + 1
        return "is frozen or out of reach"

    async def kill(self) -> None:
        self._listening.clear()
        await self._engine.kill()

    async def restart(self) -> None:
        seconds = self._restart_seconds
        try:
            await asyncio.wait_for(self._start_engine(), seconds)
        except TimeoutError:
            self._restart_seconds *= 2  # in case it was only slow, as on a node with no model yet
            raise EkidenError(f"It was still starting after {seconds:.0f} s.") from None

    async def _start_engine(self) -> None:
        self._address = await self._engine.start()
        self._listening.set()

    async def _locate(self) -> str:
        await self._listening.wait()
        return self._address
