"""Sends each request to a worker, arranges its hand-off, and moves it when a worker is lost.

Failover needs no state from the lost worker: the prompt, the tokens delivered so far and the
seed determine the rest of the answer. A slow reader is parked and resumed in the same way.
"""

from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from ekiden.protocol.events import Disconnected, Received
from ekiden.protocol.messages import Abort, Message, Offer, Progress, Reserved, Submit
from ekiden.protocol.requests import Export, Exported, Failed, Generate, Output, Request
from ekiden.protocol.status import EngineInfo
from ekiden.protocol.tickets import Ticket
from ekiden.router.events import (
    Connected,
    Deliver,
    Discard,
    Pause,
    RouterCommand,
    RouterEvent,
    Start,
    Stop,
)
from ekiden.router.policy import Worker, choose
from ekiden.router.registry import WorkerRegistry
from ekiden.router.request_state import Attempt, RequestState
from ekiden.router.trace import Route
from ekiden.timers import Timers

STREAM_WEIGHT = 128  # what a running choice adds to a worker's load, in tokens of prefill
ISOLATE_AFTER_CRASHES = (
    2  # suspects run one at a time, so that the guilty take no bystander with them
)
FAIL_AFTER_CRASHES = 4
RETRY_SECONDS = 0.25


@dataclass(frozen=True, kw_only=True)
class RouterConfig:
    min_remote_prefill_tokens: int
    worker_timeout_seconds: float
    outage_seconds: float = 60.0  # how long a request waits when no worker can serve it
    pause_seconds: float = 300.0  # how long a client may leave its stream unread


class Router:
    """Tell it what happened with `handle`, then ask what to do with `plan`."""

    def __init__(self, config: RouterConfig) -> None:
        self.jobs: dict[str, RequestState] = {}
        self.failovers = 0
        self._config = config
        self._timers = Timers()
        self._commands: list[RouterCommand] = []
        self._registry = WorkerRegistry(
            config.worker_timeout_seconds, self._timers, self._commands.append, self._lose
        )
        self.workers = self._registry.workers
        self._attempts: dict[str, Attempt] = {}
        self._parked: dict[RequestState, None] = {}  # waiting for a worker, or for a suspect's turn
        self._isolated: RequestState | None = None
        self._retry_parked = False
        self._serial = 0

    def handle(self, event: RouterEvent, now: float) -> None:
        self._timers.advance(now)
        match event:
            case Received(link, message) if link in self.workers:
                self._receive(self.workers[link], message)
            case Start(request):
                self._registry.settle_model()
                self.jobs[request.id] = job = RequestState(request, now)
                self._dispatch(job)
            case Stop(name, choice) if name in self.jobs:
                self._stop(self.jobs[name], choice)
            case Pause(name, paused) if name in self.jobs:
                self._pause(self.jobs[name], paused)
            case Discard(ticket):
                self._discard(ticket)
            case Connected(link, role, info):
                self._registry.add(Worker(link, role, info))
                self._retry_parked = True
            case Disconnected(link) if link in self.workers:
                self._registry.remove(self.workers[link])

    def plan(self, now: float) -> list[RouterCommand]:
        self._timers.advance(now)
        if self._retry_parked:
            self._retry_parked = False
            for job in list(self._parked):
                self._dispatch(job)
        commands = self._commands.copy()
        self._commands.clear()  # in place, since the roster appends to it too
        return commands

    def next_deadline(self) -> float | None:
        return self._timers.next_deadline()

    def serves(self, info: EngineInfo) -> bool:
        return self._registry.serves(info)

    # Workers

    def _lose(self, worker: Worker) -> None:
        lost = [attempt for attempt in self._attempts.values() if attempt.worker is worker]
        for attempt in lost:
            self._retire(attempt)
        lost = [attempt for attempt in lost if not attempt.done]
        for job in dict.fromkeys(attempt.job for attempt in lost):
            self.failovers += 1
            job.trace.lose(worker.link)
            job.strikes += 1
            if job.strikes >= FAIL_AFTER_CRASHES:
                text = f"{job.strikes} workers in a row were lost while serving this request."
                self._finish(job, Failed(job.request.id, "unavailable", text))
        for attempt in lost:
            if attempt.decode is None:
                self._dispatch(attempt.job)
            elif attempt.decode.request.id in self._attempts:
                self._start_export(attempt.decode)

    def _receive(self, worker: Worker, message: Message) -> None:
        self._registry.hear(worker, message)
        if not isinstance(message, Output | Reserved | Exported | Failed | Progress):
            return
        attempt = self._attempts.get(message.id)
        if attempt is None or attempt.done:
            return
        match message:
            case Output():
                self._output(attempt, message)
            case Reserved() if attempt.export is None:
                self._start_export(attempt)
            case Exported():
                self._exported(attempt, message)
            case Failed():
                self._refused(attempt, message)
            case Progress():
                job, threshold = attempt.job, self._config.min_remote_prefill_tokens
                job.trace.progress(attempt.visit, message, threshold, self._timers.now)

    # Jobs

    def _dispatch(self, job: RequestState) -> None:
        """Give every open choice a worker, or park the job."""
        if job.paused or not (groups := job.unassigned()):
            return
        fit = [worker for worker in self.workers.values() if self._fits(job, worker)]
        fit = [worker for worker in fit if worker.link != job.refused_by] or fit
        if not fit:
            self._parked[job] = None
            if job not in self._timers:
                self._fail_after(job, self._config.outage_seconds, "No worker is available.")
            return
        self._timers.cancel(job)
        if job.strikes >= ISOLATE_AFTER_CRASHES:
            if self._isolated not in (None, job):
                self._parked[job] = None
                return
            self._isolated = job
        self._parked.pop(job, None)
        for choices in groups:
            self._start_attempt(job, choices, fit)

    def _fits(self, job: RequestState, worker: Worker) -> bool:
        return job.length <= worker.info.cache_tokens and self.serves(worker.info)

    def _start_attempt(self, job: RequestState, choices: list[int], workers: list[Worker]) -> None:
        request = job.remainder(self._mint(), choices)
        goal = request.goal
        # Scoring a prompt is all prefill, and its scores exist only where it runs.
        prefill = isinstance(goal, Export) or (goal.prompt_logprobs and goal.max_tokens == 1)
        worker = choose(workers, job.marks, prefill)
        assert worker is not None
        weight = len(request.prompt) if prefill else STREAM_WEIGHT * len(choices)
        visit = job.trace.visit(worker.link, self._timers.now)
        attempt = Attempt(job, request, worker, weight, visit, choices)
        job.attempts.append(attempt)
        job.ticket_sent = True
        hand_off = not prefill and self._prefillers(attempt)
        visit.route = _route(attempt, may_hand_off=bool(hand_off))
        self._submit(attempt, self._config.min_remote_prefill_tokens if hand_off else None)

    def _prefillers(self, decode: Attempt) -> list[Worker]:
        # A prefiller never waits for another, so no two workers can wait for each other.
        if decode.worker.role == "prefill" or decode.job.strikes >= ISOLATE_AFTER_CRASHES:
            return []
        return [
            worker
            for worker in self.workers.values()
            if worker.role == "prefill"
            and not worker.draining
            and len(decode.request.prompt) <= worker.info.cache_tokens
            and worker.info.fingerprint == decode.worker.info.fingerprint
        ]

    def _start_export(self, decode: Attempt) -> None:
        job, goal = decode.job, decode.request.goal
        worker = choose(self._prefillers(decode), job.marks, prefill=True)
        if worker is None or not isinstance(goal, Generate):
            self._registry.send(decode.worker, Offer(decode.request.id, None))
            return
        tokens = job.request.prompt + goal.output
        request = Request(self._mint(), tokens, Export(in_parts=True), job.request.cache_salt)
        weight = len(tokens) - worker.cached_tokens(job.marks)
        visit = job.trace.visit(worker.link, self._timers.now, assists=True)
        decode.export = Attempt(job, request, worker, weight, visit, decode=decode)
        self._submit(decode.export, None)

    def _output(self, attempt: Attempt, output: Output) -> None:
        job = attempt.job
        if output.choice not in attempt.choices or output.position != len(
            job.written[output.choice]
        ):
            return
        if attempt.export:
            self._retire(attempt.export)
        attempt.visit.enter("decode", self._timers.now)
        job.strikes, job.refused_since = 0, None
        self._end_isolation(job)
        if job.cached_tokens is None:
            job.cached_tokens = output.cached_tokens
        job.written[output.choice] += output.tokens
        delivered = replace(output, id=job.request.id, cached_tokens=job.cached_tokens)
        self._commands.append(Deliver(delivered))
        if output.finish:
            self._end_choice(job, output.choice)

    def _exported(self, attempt: Attempt, exported: Exported) -> None:
        job, decode = attempt.job, attempt.decode
        if decode is None:
            self._retire(attempt, abort=False)  # its lease is now the client's
            self._finish(job, replace(exported, id=job.request.id))
            return
        if exported.final:
            attempt.done = True
            attempt.visit.leave(self._timers.now)
            attempt.worker.load -= attempt.weight
            attempt.weight = 0
        self._registry.send(decode.worker, Offer(decode.request.id, exported.ticket))

    def _refused(self, attempt: Attempt, failed: Failed) -> None:
        job, now = attempt.job, self._timers.now
        if job.refused_since is None:
            job.refused_since = now
        self._retire(attempt)
        if attempt.decode is not None:
            self._registry.send(attempt.decode.worker, Offer(attempt.decode.request.id, None))
        elif failed.cause == "invalid" or now - job.refused_since > self._config.outage_seconds:
            self._finish(job, replace(failed, id=job.request.id))
        else:
            job.refused_by = attempt.worker.link
            self._timers.set(("retry", job), RETRY_SECONDS, partial(self._dispatch, job))

    def _stop(self, job: RequestState, choice: int | None) -> None:
        if choice is None:
            self._finish(job)
        elif choice in job.written:
            for attempt in job.attempts:
                if choice in attempt.choices:
                    self._registry.send(attempt.worker, Abort(attempt.request.id, choice))
            self._end_choice(job, choice)

    def _pause(self, job: RequestState, paused: bool) -> None:
        if paused == job.paused:
            return
        job.paused = paused
        self._timers.cancel(job)
        if paused:
            self._withdraw(job)
            self._fail_after(job, self._config.pause_seconds, "The client stopped reading.")
        else:
            self._dispatch(job)

    def _end_choice(self, job: RequestState, choice: int) -> None:
        del job.written[choice]
        for attempt in [attempt for attempt in job.attempts if choice in attempt.choices]:
            attempt.choices.remove(choice)
            if not attempt.choices:
                self._retire(attempt, abort=False)
        if not job.written:
            self._finish(job)

    def _fail_after(self, job: RequestState, seconds: float, text: str) -> None:
        failed = Failed(job.request.id, "unavailable", text)
        self._timers.set(job, seconds, partial(self._finish, job, failed))

    def _finish(self, job: RequestState, last: Exported | Failed | None = None) -> None:
        del self.jobs[job.request.id]
        job.written.clear()
        self._withdraw(job)
        self._timers.cancel(job)
        if job.request.ticket and not job.ticket_sent:
            self._discard(job.request.ticket)
        if last is not None:
            self._commands.append(Deliver(last))

    def _withdraw(self, job: RequestState) -> None:
        for attempt in list(job.attempts):
            self._retire(attempt)
        self._parked.pop(job, None)
        self._end_isolation(job)

    def _end_isolation(self, job: RequestState) -> None:
        if self._isolated is job:
            self._isolated, self._retry_parked = None, True

    # Attempts

    def _mint(self) -> str:
        self._serial += 1
        return str(self._serial)

    def _submit(self, attempt: Attempt, remote_from: int | None) -> None:
        worker = attempt.worker
        self._attempts[attempt.request.id] = attempt
        worker.load += attempt.weight
        worker.chosen_at = self._serial
        worker.remember(attempt.job.marks)
        self._registry.send(worker, Submit(attempt.request, remote_from))

    def _retire(self, attempt: Attempt, abort: bool = True) -> None:
        """Forget an attempt. The abort also ends any lease whose release did not get through."""
        if self._attempts.pop(attempt.request.id, None) is None:
            return
        attempt.worker.load -= attempt.weight
        attempt.visit.leave(self._timers.now)
        if abort:
            self._registry.send(attempt.worker, Abort(attempt.request.id))
        if attempt.decode is not None:
            attempt.decode.export = None
        else:
            attempt.job.attempts.remove(attempt)
        if attempt.export is not None:
            self._retire(attempt.export)

    def _discard(self, ticket: Ticket) -> None:
        # Any engine releases a ticket that is offered for a request it does not have.
        if worker := choose(self.workers.values(), (), prefill=False):
            self._registry.send(worker, Offer("", ticket))


def _route(attempt: Attempt, may_hand_off: bool) -> Route | None:
    """Why an attempt is not handed off, or None if that is for its worker to decide."""
    goal = attempt.request.goal
    if isinstance(goal, Export):
        return "exported"
    if goal.prompt_logprobs:
        return "scored"
    if may_hand_off:
        return None
    if attempt.job.strikes >= ISOLATE_AFTER_CRASHES:
        return "isolated"
    return "no_decoder" if attempt.worker.role == "prefill" else "no_prefiller"
