"""Replays a trace on a virtual fleet, and counts the requests that meet their targets."""

import gc
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ekiden.bench.traces import TraceRequest, make_prompts
from ekiden.planner.fleet import VOCAB_SIZE, Fleet
from ekiden.planner.layouts import FleetLayout
from ekiden.protocol.costs import Targets
from ekiden.protocol.requests import Exported, Failed, Generate, Output, Request, Sampling
from ekiden.protocol.status import WorkerProfile
from ekiden.router.events import Start
from ekiden.sim.world import World

LATE, GAP, FAILED = MISSES = ("late first token", "long gap", "failed")
SWEEP_SECONDS = 1.0


@dataclass(frozen=True)
class Run:
    requests: Sequence[TraceRequest]
    layout: FleetLayout
    profile: WorkerProfile
    ttft_seconds: float
    itl_seconds: float
    shared_cores: bool = False
    give_up_below: float = 0.0  # stop once the share within targets must end under this


@dataclass(frozen=True)
class Prediction:
    within_targets: float  # a share of the requests
    misses: dict[str, int]  # by cause
    decisions: dict[str, int]  # of the router


def predict(run: Run) -> Prediction:
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)  # by default, collections take a third of the time
    try:
        return _Replay(run).play()
    finally:
        gc.set_threshold(*thresholds)


class _Replay:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._world = World(0, None)
        targets = Targets(run.ttft_seconds, run.itl_seconds)
        self._fleet = Fleet(
            self._world, run.layout, run.profile, targets, run.shared_cores, self._on_result
        )
        self._due: dict[str, float] = {}  # the next token of each request that is still on time
        self._started: set[str] = set()
        self._misses: Counter[str] = Counter()
        self._sweep()

    def play(self) -> Prediction:
        run, world = self._run, self._world
        longest = min(run.profile.max_model_len, run.profile.pool_tokens)
        prompts = make_prompts(run.requests, VOCAB_SIZE, 0)
        for number, (request, prompt) in enumerate(zip(run.requests, prompts, strict=True)):
            world.run_until(request.at)
            if self._share() < run.give_up_below:
                break
            if request.prompt_tokens + request.output_tokens > longest:
                self._misses[FAILED] += 1
                continue
            self._due[str(number)] = world.now + run.ttft_seconds
            goal = Generate(Sampling(), request.output_tokens)
            self._fleet.tell(Start(Request(str(number), prompt, goal)))
        # What has missed already need not be played to its end.
        while self._due and self._share() >= run.give_up_below:
            world.run_until(world.now + SWEEP_SECONDS)
        misses = {cause: self._misses[cause] for cause in MISSES}
        return Prediction(self._share(), misses, self._fleet.router.decisions)

    def _share(self) -> float:
        return 1 - self._misses.total() / len(self._run.requests)

    def _sweep(self) -> None:
        for name in [name for name, due in self._due.items() if due < self._world.now]:
            self._miss(name)
        self._world.after(SWEEP_SECONDS, self._sweep)

    def _on_result(self, result: Output | Exported | Failed) -> None:
        name, now = result.id, self._world.now
        if (due := self._due.get(name)) is None:
            return
        if now > due or not isinstance(result, Output):
            self._miss(name, failed=isinstance(result, Failed))
        elif result.finish:
            del self._due[name]
        else:
            self._started.add(name)
            self._due[name] = now + self._run.itl_seconds

    def _miss(self, name: str, failed: bool = False) -> None:
        del self._due[name]
        self._misses[FAILED if failed else GAP if name in self._started else LATE] += 1
