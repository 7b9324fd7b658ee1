"""A fleet with no faults: a real router and real cores, whose steps take what a profile says."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from ekiden.core.context import CoreConfig
from ekiden.core.engine_core import EngineCore
from ekiden.kv_cache.layout import Group, Kind, Layout
from ekiden.planner.host import Host
from ekiden.planner.layouts import FleetLayout
from ekiden.protocol.costs import Targets, lending_speedup
from ekiden.protocol.events import Accepted, Event, Received, Send, Settled, Transfer
from ekiden.protocol.forward_batch import SequenceOutput
from ekiden.protocol.messages import Message
from ekiden.protocol.requests import Exported, Failed, Output
from ekiden.protocol.scheduler_output import SchedulerOutput, StepDone
from ekiden.protocol.status import WorkerProfile
from ekiden.protocol.tickets import Fingerprint
from ekiden.router.events import Connected, Deliver, ReceivedBatch, RouterEvent
from ekiden.router.router import Router, RouterConfig
from ekiden.sim.world import Action, World

VOCAB_SIZE = 30000
LINK_SECONDS = 0.0002
STEP_NOISE = 0.05  # the standard deviation of a step's time, as a share of it
_ROUTER = "router"
_NO_TOKEN, _ONE_TOKEN = SequenceOutput(), SequenceOutput((0,))


class Fleet:
    """With `shared_cores`, the profile is of one engine with all of the cores that they share."""

    def __init__(
        self,
        world: World,
        layout: FleetLayout,
        profile: WorkerProfile,
        targets: Targets,
        shared_cores: bool,
        deliver: Callable[[Output | Exported | Failed], None],
    ) -> None:
        self.world = world
        self.router = Router(RouterConfig(targets=targets, worker_timeout_seconds=5))
        self.engines: dict[str, _Engine] = {}
        self._deliver = deliver
        self._alarm = _Alarm(world, self.tell)
        roles = layout.roles
        shared = Host(world, len(roles)) if shared_cores else None
        if shared:
            slower = profile.costs.with_slower_steps(lending_speedup(len(roles) - 1))
            profile = replace(profile, costs=slower)
        for number, role in enumerate(roles):
            name = f"{role}-{number}"
            self.engines[name] = engine = _Engine(self, name, profile, shared or Host(world, 1))
            engine.tell(Accepted(_ROUTER))
            info = replace(engine.core.info(0), bytes_per_sequence=profile.bytes_per_sequence)
            self.tell(Connected(name, role, info))

    def tell(self, event: RouterEvent | None = None) -> None:
        router, now = self.router, self.world.now
        if event is not None:
            router.handle(event, now)
        sends = []
        for command in router.plan(now):
            if isinstance(command, Deliver):
                self._deliver(command.message)
            elif isinstance(command, Send):
                sends.append(command)
        self.send(_ROUTER, sends)
        self._alarm.set(router.next_deadline())

    def send(self, sender: str, sends: list[Send]) -> None:
        batches: dict[str, list[Message]] = {}
        for send in sends:
            batches.setdefault(send.link, []).append(send.message)
        for name, messages in batches.items():
            if name == _ROUTER:
                arrive = partial(self.tell, ReceivedBatch(sender, messages))
            else:
                arrive = partial(self.engines[name].tell, *(Received(sender, m) for m in messages))
            self.world.after(LINK_SECONDS, arrive)


class _Engine:
    def __init__(self, fleet: Fleet, name: str, profile: WorkerProfile, host: Host) -> None:
        self.core = EngineCore(_core_config(name, profile))
        self._fleet = fleet
        self._world = fleet.world
        self._name = name
        self._profile = profile
        self._host = host
        self._alarm = _Alarm(fleet.world, self.tell)
        self._link_free_at = 0.0  # its transfers share one link

    def tell(self, *events: Event) -> None:
        core, now = self.core, self._world.now
        for event in events:
            core.handle(event, now)
        sends = []
        for command in core.plan(now):
            if isinstance(command, Send):
                sends.append(command)
            elif isinstance(command, SchedulerOutput):
                self._run(command)
            elif isinstance(command, Transfer):
                self._transfer(command)
        self._fleet.send(self._name, sends)
        self._alarm.set(core.next_deadline())

    def _run(self, step: SchedulerOutput) -> None:
        costs, outputs = self._profile.costs, []
        seconds = costs.step
        for chunk in step.scheduled:
            count = len(chunk.input) if isinstance(chunk.input, tuple) else 1
            seconds += costs.prefill(chunk.start, chunk.start + count)
            seconds += costs.sample if chunk.sample else 0
            outputs.append(_ONE_TOKEN if chunk.sample else _NO_TOKEN)
        seconds *= self._world.random.lognormvariate(0, STEP_NOISE)
        self._host.run(seconds, partial(self.tell, StepDone(step.id, tuple(outputs))))

    def _transfer(self, transfer: Transfer) -> None:
        costs = self._profile.costs
        size = self.core.transfer_bytes(transfer) + self._profile.bytes_per_sequence
        self._link_free_at = max(self._link_free_at, self._world.now) + costs.byte * size
        settle = partial(self.tell, Settled(transfer.op, True))
        self._world.at(self._link_free_at + costs.transfer, settle)


class _Alarm:
    def __init__(self, world: World, action: Action) -> None:
        self._world = world
        self._action = action
        self._deadline: float | None = None

    def set(self, deadline: float | None) -> None:
        if deadline is not None and (self._deadline is None or deadline < self._deadline):
            self._deadline = deadline
            self._world.at(deadline, partial(self._ring, deadline))

    def _ring(self, deadline: float) -> None:
        if self._deadline == deadline:
            self._deadline = None
            self._action()


def _core_config(name: str, profile: WorkerProfile) -> CoreConfig:
    size = profile.block_size
    layout = Layout((Group(Kind.FULL, size * profile.bytes_per_token),), size, "virtual")
    return CoreConfig(
        boot=name,
        address=name,
        cluster_key=b"a virtual fleet",
        endpoints={"virtual": b""},
        fingerprint=Fingerprint("virtual", "virtual", size, layout.digest()),
        layout=layout,
        pool_blocks=(layout.blocks_for(profile.pool_tokens),),
        vocab_size=VOCAB_SIZE,
        max_model_len=profile.max_model_len,
        max_num_seqs=profile.max_num_seqs,
        max_num_batched_tokens=profile.max_num_batched_tokens,
        max_waiting=2**30,
        prefix_caching=profile.prefix_caching,
        max_steps_in_flight=1,  # scheduling takes no virtual time, so there is none to overlap
        costs=profile.costs,
        lease_seconds=30,
        transfer_timeout_seconds=10,
    )
