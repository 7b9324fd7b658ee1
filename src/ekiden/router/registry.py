"""The workers that a router can reach: which have its model, and which have gone silent."""

from collections.abc import Callable
from functools import partial

from ekiden.protocol.events import Send, Warn
from ekiden.protocol.messages import Message, Ping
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
        emit: Callable[[RouterCommand], None],
        on_lost: Callable[[Worker], None],
    ) -> None:
        self.workers: dict[str, Worker] = {}
        self._reference: Worker | None = None  # the first decode worker, whose model we serve
        self._ping_seconds = timeout_seconds / PINGS_PER_TIMEOUT
        self._timers = timers
        self._emit = emit
        self._on_lost = on_lost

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
        self._on_lost(worker)

    def pin_model(self) -> None:
        """Serve the first worker's model if a request comes before any decode worker has."""
        self._reference = self._reference or next(iter(self.workers.values()), None)

    def serves(self, info: EngineInfo) -> bool:
        """Whether an engine has our model. One with other weights would change the answer."""
        ours = (self._reference.info if self._reference else info).fingerprint
        return (ours.weights, ours.dtype) == (info.fingerprint.weights, info.fingerprint.dtype)

    def workers_for(self, num_tokens: int) -> list[Worker]:
        """Those that have our model, and KV cache for a sequence of this length."""
        return [
            worker
            for worker in self.workers.values()
            if num_tokens <= worker.info.cache_tokens and self.serves(worker.info)
        ]

    def prefill_workers(self, decode_worker: Worker, num_tokens: int) -> list[Worker]:
        """Those that can hand off a prompt of this length to `decode_worker`."""
        return [
            worker
            for worker in self.workers.values()
            if worker.role == "prefill"
            and not worker.draining
            and num_tokens <= worker.info.cache_tokens
            and worker.info.fingerprint == decode_worker.info.fingerprint
        ]

    def send(self, worker: Worker, message: Message) -> None:
        if self.workers.get(worker.link) is worker:
            self._emit(Send(worker.link, message))

    def _warn_if_different(self, worker: Worker) -> None:
        if self._reference is None:
            return
        if field := difference(self._reference.info.fingerprint, worker.info.fingerprint):
            cost = "they cannot hand off" if self.serves(worker.info) else "it gets no work"
            self._emit(
                Warn(f"{worker.link} differs from the first decode worker in {field}: {cost}.")
            )

    def _ping(self, worker: Worker) -> None:
        # Count pings, not seconds: a stall in the router must not mark workers dead.
        if worker.unanswered_pings >= PINGS_PER_TIMEOUT:
            self._emit(Hangup(worker.link))
            self.remove(worker)
            return
        worker.unanswered_pings += 1
        self.send(worker, Ping())
        self._timers.set(worker, self._ping_seconds, partial(self._ping, worker))
