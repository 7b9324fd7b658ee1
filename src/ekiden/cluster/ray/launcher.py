"""The front end's side of a deployment on Ray: engines that the placer starts on request."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from os.path import abspath, expanduser, isdir

import msgspec

from ekiden.backends.cuda import gpus
from ekiden.cluster.child import receive
from ekiden.cluster.ray.messages import Connected, Ended, Listening, Plan, Refused, Report, Start
from ekiden.cluster.remote import borrow_tokenizer
from ekiden.cluster.supervisor import plan_members, supervise
from ekiden.config.options import Options
from ekiden.errors import EkidenError
from ekiden.frontend.async_llm import AsyncLLM
from ekiden.ipc.child_process import describe_exit, spawn
from ekiden.ipc.keys import cluster_key

CONNECT_SECONDS = 25.0
STOP_SECONDS = 10.0  # a little over what the placer allows itself

_REPORTS: msgspec.json.Decoder[Report] = msgspec.json.Decoder(Report)

log = logging.getLogger(__name__)


@asynccontextmanager
async def deploy(options: Options) -> AsyncIterator[AsyncLLM]:
    """Place the workers, yield once all are healthy, and leave no actor behind."""
    assert options.cluster.ray_address is not None
    key, members, folder = cluster_key(), plan_members(options), expanduser(options.model.model)
    model = abspath(folder) if isdir(folder) else options.model.model
    placer = _Placer(
        Plan(options.cluster.ray_address, model, {m.name: m.options for m in members}, key)
    )
    engines = {member: _Engine(member.name, placer) for member in members}
    try:
        await placer.connect()
        async with supervise(engines, options, key) as engine_client:
            yield await borrow_tokenizer(options, engine_client)
    finally:
        await placer.stop()


class _Placer:
    """The placer's process. If it dies, so do its actors, and the next `connect` starts anew."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._lock = asyncio.Lock()
        self._process: asyncio.subprocess.Process | None = None
        self._reader: asyncio.Task[None] | None = None
        self._inboxes: dict[str, asyncio.Queue[Listening | Ended | Refused]] = {}

    async def connect(self) -> None:
        async with self._lock:
            if self._reader is not None and not self._reader.done():
                return
            await self.stop()
            self._process = await spawn(f"{__package__}.driver", RAY_USAGE_STATS_ENABLED="0")
            self._send(self._plan)
            try:
                report = await asyncio.wait_for(self._receive(), CONNECT_SECONDS)
            except TimeoutError:
                report = None
            if isinstance(report, Refused):
                raise EkidenError(report.error)
            if not isinstance(report, Connected):
                raise EkidenError(
                    f"Cannot join a Ray cluster at {self._plan.address}. Check with `ray status` "
                    "that it is the head's address, and that this host is one of the nodes."
                )
            log.info("Each worker reserves %s.", report.needs)
            if report.needs.gpus and any(
                o.model.device == "auto" for o in self._plan.workers.values()
            ):
                log.warning("The workers have GPUs. %s", gpus.UNVERIFIED)
            self._reader = asyncio.create_task(self._read())

    def ask(self, name: str) -> asyncio.Queue[Listening | Ended | Refused]:
        """Start an engine, and return where the reports on it will come."""
        self._inboxes[name] = asyncio.Queue()
        self._send(Start(name))
        return self._inboxes[name]

    async def stop(self) -> None:
        if self._process is None or self._process.stdin is None:
            return
        try:
            self._process.stdin.close()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._process.wait(), STOP_SECONDS)
        finally:
            with suppress(ProcessLookupError):
                self._process.kill()
        await self._process.wait()
        if self._reader is not None:
            await self._reader

    def _send(self, message: Plan | Start) -> None:
        assert self._process is not None
        assert self._process.stdin is not None
        if not self._process.stdin.is_closing():
            self._process.stdin.write(msgspec.json.encode(message) + b"\n")

    async def _receive(self) -> Report | None:
        assert self._process is not None
        return await receive(self._process, _REPORTS)

    async def _read(self) -> None:
        assert self._process is not None
        while report := await self._receive():
            if not isinstance(report, Connected) and report.name is not None:
                self._inboxes[report.name].put_nowait(report)
        how = f"was lost with Ray's driver, which {describe_exit(await self._process.wait())}"
        for name, inbox in self._inboxes.items():
            inbox.put_nowait(Refused(name, f"{name} {how}."))
            inbox.put_nowait(Ended(name, how))


class _Engine:
    def __init__(self, name: str, placer: _Placer) -> None:
        self._name = name
        self._placer = placer

    async def start(self) -> str:
        await self._placer.connect()
        self._inbox = self._placer.ask(self._name)
        while True:  # past any late news of the engine before
            match await self._inbox.get():
                case Listening(address=address):
                    log.info("%s is at %s.", self._name, address)
                    return address
                case Refused(error=error):
                    raise EkidenError(error)

    async def ended(self) -> str:
        while not isinstance(report := await self._inbox.get(), Ended):
            pass
        return report.how

    async def kill(self) -> None:
        """The placer does this at the next start, since only it knows whether the actor answers."""
