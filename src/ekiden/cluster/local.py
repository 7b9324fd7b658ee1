"""A deployment on this host: a front end's fleet, and the engine processes behind it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from msgspec.structs import replace

from ekiden.cluster.resources import resolve
from ekiden.cluster.supervisor import Supervisor
from ekiden.engine.launch import Launch
from ekiden.options import Options
from ekiden.server.fleet import Fleet
from ekiden.wire.keys import cluster_key


@asynccontextmanager
async def deploy(options: Options, folder: Path) -> AsyncIterator[Fleet]:
    """Start the engines, yield once all are healthy, and leave none behind."""
    key, roles = cluster_key(), _roles(options)
    shared = replace(resolve(options, folder, len(roles)), api_key=None)
    supervisors = [Supervisor(Launch(name, str(folder), shared, key), role) for name, role in roles]
    tasks = [asyncio.create_task(supervisor.start()) for supervisor in supervisors]
    try:
        await asyncio.gather(*tasks)
        tasks = [asyncio.create_task(supervisor.keep_running()) for supervisor in supervisors]
        async with Fleet([supervisor.link for supervisor in supervisors], options, key) as fleet:
            for supervisor in supervisors:
                await supervisor.link.connected.wait()
            yield fleet
    finally:
        await _cancel(tasks)
        await asyncio.gather(*(supervisor.stop() for supervisor in supervisors))


def _roles(options: Options) -> list[tuple[str, str]]:
    if not options.decode:
        return [("engine-0" if options.role == "both" else f"{options.role}-0", options.role)]
    counts = {"prefill": options.prefill, "decode": options.decode}
    return [(f"{role}-{i}", role) for role, count in counts.items() for i in range(count)]


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
