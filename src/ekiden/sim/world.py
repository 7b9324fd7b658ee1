"""Virtual time, the one source of chance, and processes that can be frozen or killed."""

import heapq
import random
from collections import Counter
from collections.abc import Callable
from functools import partial

Action = Callable[[], None]


class BrokenPromiseError(Exception):
    """A checker saw something that must never happen."""


class World:
    def __init__(self, seed: int, trace: list[str] | None) -> None:
        self.random = random.Random(seed)
        self.now = 0.0
        self.trace = trace
        self.healed = False
        self.counts: Counter[str] = Counter()  # what this run exercised
        self._heap: list[tuple[float, int, Action]] = []
        self._serial = 0

    def at(self, time: float, action: Action) -> None:
        self._serial += 1
        heapq.heappush(self._heap, (time, self._serial, action))

    def after(self, seconds: float, action: Action) -> None:
        self.at(self.now + seconds, action)

    def run_until(self, time: float) -> None:
        while self._heap and self._heap[0][0] <= time:
            self.now, _, action = heapq.heappop(self._heap)
            action()
        self.now = time

    def strikes(self, fault: str, rate: float) -> bool:
        """Whether a fault happens now. None does once the world is healed."""
        if self.healed or not rate or self.random.random() >= rate:
            return False
        self.fault(fault)
        return True

    def fault(self, kind: str, subject: str = "") -> None:
        self.counts[kind] += 1
        self.note("fault", f"{kind} {subject}")

    def note(self, who: str, what: object) -> None:
        if self.trace is not None:
            self.trace.append(f"{self.now:9.4f} {who:<12} {what}")


class Process:
    """One life of a process, with a clock of its own."""

    def __init__(self, world: World, name: str, drift: float) -> None:
        self.world = world
        self.name = name
        self.alive = True
        self._rate = 1 + world.random.uniform(-drift, drift)
        self._offset = world.random.uniform(0, 1e4)
        self._backlog: list[Action] | None = None  # what arrived while it was frozen
        self._alarm: float | None = None

    @property
    def clock(self) -> float:
        return self._offset + self._rate * self.world.now

    @property
    def frozen(self) -> bool:
        return self._backlog is not None

    def do(self, action: Action) -> None:
        if self._backlog is not None:
            self._backlog.append(action)
        elif self.alive:
            action()

    def later(self, seconds: float, action: Action) -> None:
        self.world.after(seconds, partial(self.do, action))

    def freeze(self, seconds: float) -> None:
        if self._backlog is None:
            self._backlog = []
            self.world.after(seconds, self._thaw)

    def wake_at(self, deadline: float | None, action: Action) -> None:
        """Run `action` when our own clock passes `deadline`, unless an earlier alarm is set."""
        if deadline is not None and (self._alarm is None or deadline < self._alarm):
            self._alarm = deadline
            seconds = max(deadline - self.clock, 0) / self._rate + 1e-6
            self.later(seconds, partial(self._ring, deadline, action))

    def _ring(self, deadline: float, action: Action) -> None:
        if self._alarm == deadline:
            self._alarm = None
            action()

    def _thaw(self) -> None:
        backlog, self._backlog = self._backlog or [], None
        for action in backlog:
            self.do(action)
