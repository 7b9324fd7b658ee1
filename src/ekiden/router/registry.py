"""The workers that a router can reach: which have its model, and which are slow or silent."""

from collections.abc import Callable
from functools import partial

from ekiden.protocol.events import Send, Warn
from ekiden.protocol.messages import Message, Ping, Pong
from ekiden.protocol.status import EngineInfo
from ekiden.protocol.tickets import difference
from ekiden.router.events import Hangup, RouterCommand
from ekiden.router.worker import Worker
from ekiden.timers import Timers

PINGS_PER_TIMEOUT = 5
# A worker is slow if its steps or its pings take this many times as long as the best worker's.
SLOW_FACTOR = 10
MIN_SLOW_PING_SECONDS = 0.04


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
        self._slow: set[Worker] = set()  # that we have warned of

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
        self._slow.discard(worker)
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

    def prefill_workers(self, num_tokens: int) -> list[Worker]:
        """Those that can hand off a prompt of this length."""
        return [
            worker
            for worker in self.workers.values()
            if worker.role == "prefill"
            and not worker.draining
            and num_tokens <= worker.info.cache_tokens
        ]

    def send(self, worker: Worker, message: Message) -> None:
        if self.workers.get(worker.link) is worker:
            self._emit(Send(worker.link, message))

    def on_pong(self, worker: Worker, pong: Pong) -> None:
        if pong.costs is not None:
            worker.set_costs(pong.costs)
        if pong.serial == 0 and worker.pings:  # the others answer requests for its status
            worker.round_trips.append(self._timers.now - worker.pings.popleft())
            worker.round_trip = sorted(worker.round_trips)[1]
            self._judge_speed(worker)

    def _judge_speed(self, worker: Worker) -> None:
        """Against the other workers, since a stall in the router delays all pings alike."""
        workers = self.workers.values()
        usual = SLOW_FACTOR * min(other.round_trip for other in workers)
        worker.lag = (
            worker.round_trip if worker.round_trip > max(usual, MIN_SLOW_PING_SECONDS) else 0
        )
        step, best = worker.costs.decode(1, 0), min(other.costs.decode(1, 0) for other in workers)
        if not worker.lag and step <= SLOW_FACTOR * best:
            self._slow.discard(worker)
        elif worker not in self._slow:
            self._slow.add(worker)
            text = (
                f"{worker.link} is much slower than the other workers, so it gets less work. "
                f"A step takes {1000 * step:,.1f} ms, and a ping {1000 * worker.round_trip:.1f} ms."
            )
            self._emit(Warn(text))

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
        worker.pings.append(self._timers.now)
        self.send(worker, Ping())
        self._timers.set(worker, self._ping_seconds, partial(self._ping, worker))
