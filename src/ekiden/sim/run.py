"""One run: a storm of requests and faults, then calm, in which everything must drain."""

import traceback
from collections import Counter
from dataclasses import dataclass
from functools import partial

from ekiden.protocol.events import CostsMeasured, Shutdown
from ekiden.sim.connectors import StoreContents
from ekiden.sim.engine import Engine
from ekiden.sim.front import Front
from ekiden.sim.network import Network
from ekiden.sim.scenario import STORM_SECONDS, random_config, random_costs, random_scenario
from ekiden.sim.workload import Workload
from ekiden.sim.world import BrokenPromiseError, World

DRAIN_SECONDS = 40.0


@dataclass(frozen=True)
class Verdict:
    seed: int
    failure: str | None
    counts: Counter[str]


def simulate(seed: int, trace: list[str] | None = None) -> Verdict:
    """Run one seed, appending a line to `trace` for every event."""
    world = World(seed, trace)
    failure = None
    try:
        _Run(world).play()
    except BrokenPromiseError as error:
        failure = str(error)
    except Exception:
        failure = f"a crash:\n{traceback.format_exc()}"
    return Verdict(seed, failure, world.counts)


class _Run:
    def __init__(self, world: World) -> None:
        self._world = world
        self._scenario = scenario = random_scenario(world.random)
        world.note("scenario", scenario)
        self._network = Network(world, scenario.rates)
        self._engines: dict[str, Engine] = {}
        self._stored: StoreContents = {name: {} for name in scenario.stores}
        self._boots = 0
        for number, role in enumerate(scenario.roles):
            self._boot(f"{role}-{number}")
        self._front = Front(self._network, scenario, self._engines)
        self._workload = Workload(world, lambda: self._front, scenario.requests)
        for _ in range(scenario.outages):
            world.after(world.random.random() ** 2 * STORM_SECONDS, self._outage)

    def play(self) -> None:
        world = self._world
        world.run_until(STORM_SECONDS)
        world.healed = True
        while (unfinished := self._unfinished()) is not None:
            if world.now > STORM_SECONDS + DRAIN_SECONDS:
                raise BrokenPromiseError(f"long after the faults were healed, {unfinished}")
            world.run_until(world.now + 0.2)
        for engine in self._engines.values():
            engine.record()
        world.counts["failover"] += self._front.router.failovers
        world.counts.update(
            {k.replace("_", " "): n for k, n in self._front.router.decisions.items()}
        )

    def _unfinished(self) -> str | None:
        front = self._front
        if self._workload.pending or front.clients or front.router.requests:
            return f"clients still wait for {list(front.clients)}"
        if any(any(worker.load) for worker in front.router.workers.values()):
            return "the router still counts load on a worker"
        for engine in self._engines.values():
            if left := engine.audit.unfinished() if engine.alive else "not restarted":
                return f"{engine.name} has {left}"
            if engine.executor.batch:
                return f"{engine.name}'s executor still has a sequence"
        return None

    def _boot(self, name: str) -> None:
        self._boots += 1
        config = random_config(self._world.random, self._scenario, name, f"boot-{self._boots}")
        self._world.note(name, config)
        self._engines[name] = Engine(self._network, config, self._engines, self._stored)
        self._engines[name].on_crash = partial(self._restart, name, 0.0)

    def _restart(self, name: str, seconds: float) -> None:
        self._engines[name].kill()
        self._world.after(seconds, partial(self._boot, name))

    def _outage(self) -> None:
        world, rng = self._world, self._world.random
        engine = rng.choice(list(self._engines.values()))
        seconds = rng.random() * rng.choice((0.02, 0.2, 1.5))
        kind = rng.choice(
            ("restart",) * 3
            + ("freeze", "partition") * 2
            + ("reset", "router restart", "drain", "new costs")
        )
        if not engine.alive:
            return
        world.fault(kind, engine.name)
        if kind == "restart":
            self._restart(engine.name, seconds)
        elif kind == "freeze":
            engine.freeze(seconds)
        elif kind == "drain":
            engine.do(partial(engine.tell, Shutdown(seconds)))
        elif kind == "new costs":
            engine.do(partial(engine.tell, CostsMeasured(random_costs(rng))))
        elif kind == "partition":
            self._network.partition(engine.name, rng.choice(["router", *self._engines]), seconds)
        elif kind == "router restart":
            self._front.kill()
            self._front = Front(self._network, self._scenario, self._engines)
        elif end := self._front.links.get(engine.name):
            rng.choice((end, end.other)).reset()
