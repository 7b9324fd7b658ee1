"""Virtual compute: when a step ends, on a worker's own machine or on cores that it shares."""

from functools import partial

from ekiden.protocol.costs import lending_speedup
from ekiden.sim.world import Action, World


class Host:
    """Processor sharing. A step is stated in seconds on its worker's own share of the cores, and
    the shares of idle workers speed up the busy ones."""

    def __init__(self, world: World, workers: int) -> None:
        self._world = world
        self._workers = workers
        self._steps: list[tuple[float, Action]] = []  # the progress at which each one ends
        self._progress = 0.0
        self._updated = 0.0
        self._version = 0  # of the alarm: any change makes the earlier ones void

    def run(self, seconds: float, then: Action) -> None:
        self._advance()
        self._steps.append((self._progress + seconds, then))
        self._steps.sort(key=lambda step: step[0])
        self._set_alarm()

    def _speed(self) -> float:
        return lending_speedup((self._workers - len(self._steps)) / len(self._steps))

    def _advance(self) -> None:
        if self._steps:
            self._progress += (self._world.now - self._updated) * self._speed()
        self._updated = self._world.now

    def _set_alarm(self) -> None:
        self._version += 1
        if self._steps:
            seconds = max(self._steps[0][0] - self._progress, 0) / self._speed()
            self._world.after(seconds, partial(self._finish, self._version))

    def _finish(self, version: int) -> None:
        if version == self._version:
            self._advance()
            _, then = self._steps.pop(0)
            self._set_alarm()
            then()
