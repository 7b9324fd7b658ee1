"""The workers that a router can reach: which have its model, and which have gone silent."""

from collections.abc import Callable
from functools import partial

from ekiden.protocol.events import Send, Warn
from ekiden.protocol.messages import Draining, Message, Ping
from ekiden.protocol.status import EngineInfo
from ekiden.protocol.tickets import difference
from ekiden.router.events import Hangup, RouterCommand
from ekiden.router.policy import Worker
from ekiden.timers import Timers

PINGS_PER_TIMEOUT = 5


class WorkerRegistry:
    def __init__(
        self,
        timeout_seconds: float,
        timers: Timers,
        command: Callable[[RouterCommand], None],
        lost: Callable[[Worker], None],
    ) -> None:
        self.workers: dict[str, Worker] = {}
        self._reference: Worker | None = None  # the first decoder: its model is the one we serve
        self._ping_seconds = timeout_seconds / PINGS_PER_TIMEOUT
        self._timers = timers
        self._command = command
        self._lost = lost

    def add(self, worker: Worker) -> None:
        self.workers[worker.link] = worker
        unchecked = [worker]
        if self._reference is None and worker.role != "prefill":
            self._reference, unchecked = worker, list(self.workers.values())
        for other in unchecked:
            self._warn_if_different(other)
        self._ping(worker)

    def remove(self, worker: Worker) -> None:
        del self.workers[worker.link]
        self._timers.cancel(worker)
        self._lost(worker)

    def settle_model(self) -> None:
        """A request cannot wait for a decoder to say which model we serve."""
        self._reference = self._reference or next(iter(self.workers.values()), None)

    def serves(self, info: EngineInfo) -> bool:
        """Whether an engine has our model. Another would answer in the wrong model's words."""
        ours = (self._reference.info if self._reference else info).fingerprint
        return (ours.weights, ours.dtype) == (info.fingerprint.weights, info.fingerprint.dtype)

    def hear(self, worker: Worker, message: Message) -> None:
        worker.unanswered_pings = 0
        if isinstance(message, Draining):
            worker.draining = True

    def send(self, worker: Worker, message: Message) -> None:
        if self.workers.get(worker.link) is worker:
            self._command(Send(worker.link, message))

    def _warn_if_different(self, worker: Worker) -> None:
        if self._reference is None:
            return
        if field := difference(self._reference.info.fingerprint, worker.info.fingerprint):
            cost = "they cannot hand off" if self.serves(worker.info) else "it gets no work"
            self._command(Warn(f"{worker.link} differs from the first decoder in {field}: {cost}."))

    def _ping(self, worker: Worker) -> None:
        # Counting pings, not seconds, so that a pause of our own condemns nobody.
        if worker.unanswered_pings >= PINGS_PER_TIMEOUT:
            self._command(Hangup(worker.link))
            self.remove(worker)
            return
        worker.unanswered_pings += 1
        self.send(worker, Ping())
        self._timers.set(worker, self._ping_seconds, partial(self._ping, worker))
