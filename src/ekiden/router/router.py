"""Sends each request to a worker, arranges its hand-off, and moves it when a worker is lost.

Failover needs no state from the lost worker: the prompt, the tokens delivered so far and the
seed determine the rest of the answer. A slow reader is parked and resumed in the same way.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from ekiden.protocol.events import Disconnected, Received
from ekiden.protocol.messages import Abort, Draining, Message, Offer, Progress, Reserved, Submit
from ekiden.protocol.requests import Exported, Failed, Output
from ekiden.protocol.status import EngineInfo
from ekiden.protocol.tickets import Ticket
from ekiden.router.events import (
    Connected,
    Deliver,
    Discard,
    Pause,
    ReceivedBatch,
    RouterCommand,
    RouterEvent,
    Start,
    Stop,
)
from ekiden.router.policy import Worker, choose_worker
from ekiden.router.registry import WorkerRegistry
from ekiden.router.request_state import (
    Attempt,
    RequestState,
    export_request,
    forced_route,
    is_prefill_only,
)
from ekiden.timers import Timers

STREAM_WEIGHT = 128  # what a running choice adds to a worker's load, in tokens of prefill
FAIL_AFTER_CRASHES = 4
RETRY_SECONDS = 0.25


@dataclass(frozen=True, kw_only=True)
class RouterConfig:
    min_remote_prefill_tokens: int
    worker_timeout_seconds: float
    outage_seconds: float = 60.0  # how long a request waits when no worker can serve it
    pause_seconds: float = 300.0  # how long a client may leave its stream unread


class Router:
    """A state machine with no IO: give it events with `handle`, then take commands with `plan`."""

    def __init__(self, config: RouterConfig) -> None:
        self.requests: dict[str, RequestState] = {}
        self.failovers = 0
        self._config = config
        self._timers = Timers()
        self._commands: list[RouterCommand] = []
        self._registry = WorkerRegistry(
            config.worker_timeout_seconds, self._timers, self._commands.append, self._fail_over
        )
        self.workers = self._registry.workers
        self._attempts: dict[str, Attempt] = {}
        self._parked: dict[RequestState, None] = {}  # waiting for a worker, or to run in isolation
        self._isolated: RequestState | None = None
        self._retry_parked = False
        self._serial = 0

    def handle(self, event: RouterEvent, now: float) -> None:
        self._timers.advance(now)
        match event:
            case ReceivedBatch(link, messages) if link in self.workers:
                self._receive(self.workers[link], messages)
            case Received(link, message) if link in self.workers:
                self._receive(self.workers[link], [message])
            case Start(request):
                self._registry.pin_model()
                self.requests[request.id] = state = RequestState(request, now)
                self._dispatch(state)
            case Stop(name, choice) if name in self.requests:
                self._stop(self.requests[name], choice)
            case Pause(name, paused) if name in self.requests:
                self._pause(self.requests[name], paused)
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
            for state in list(self._parked):
                self._dispatch(state)
        # With no request left, no attempt may be left either: nothing would ever end it.
        assert self.requests or not (self._attempts or self._parked or self._isolated)
        commands = self._commands.copy()
        self._commands.clear()  # in place, since the registry appends to it too
        return commands

    def next_deadline(self) -> float | None:
        return self._timers.next_deadline()

    def serves(self, info: EngineInfo) -> bool:
        return self._registry.serves(info)

    # Workers

    def _fail_over(self, worker: Worker) -> None:
        lost = [attempt for attempt in self._attempts.values() if attempt.worker is worker]
        for attempt in lost:
            self._end_attempt(attempt)
        lost = [attempt for attempt in lost if not attempt.done]
        for state in dict.fromkeys(attempt.state for attempt in lost):
            self.failovers += 1
            state.trace.record_failover(worker.link)
            state.crash_count += 1
            if state.crash_count >= FAIL_AFTER_CRASHES:
                text = f"{state.crash_count} workers in a row were lost while serving this request."
                self._finish(state, Failed(state.request.id, "unavailable", text))
        for attempt in lost:
            if attempt.decode is None:
                self._dispatch(attempt.state)
            elif attempt.decode.request.id in self._attempts:
                self._start_export(attempt.decode)

    def _receive(self, worker: Worker, messages: Iterable[Message]) -> None:
        worker.unanswered_pings = 0
        for message in messages:
            if isinstance(message, Output):
                self._on_output(message)
            elif isinstance(message, Reserved | Exported | Failed | Progress):
                self._on_update(message)
            elif isinstance(message, Draining):
                worker.draining = True

    def _on_update(self, message: Reserved | Exported | Failed | Progress) -> None:
        attempt = self._attempts.get(message.id)
        if attempt is None or attempt.done:
            return
        match message:
            case Reserved() if attempt.export is None:
                self._start_export(attempt)
            case Exported():
                self._on_exported(attempt, message)
            case Failed():
                self._on_failed(attempt, message)
            case Progress():
                state, threshold = attempt.state, self._config.min_remote_prefill_tokens
                state.trace.record_progress(attempt.span, message, threshold, self._timers.now)

    # Requests

    def _dispatch(self, state: RequestState) -> None:
        """Give every open choice a worker, or park the request."""
        if state.paused or not (groups := state.unassigned()):
            return
        fit = self._registry.workers_for(state.max_length)
        fit = [worker for worker in fit if worker.link != state.refused_by] or fit
        if not fit:
            self._parked[state] = None
            if state not in self._timers:
                self._fail_after(state, self._config.outage_seconds, "No worker is available.")
            return
        self._timers.cancel(state)
        if state.needs_isolation:
            if self._isolated not in (None, state):
                self._parked[state] = None
                return
            self._isolated = state
        self._parked.pop(state, None)
        for choices in groups:
            self._start_attempt(state, choices, fit)

    def _start_attempt(
        self, state: RequestState, choices: list[int], workers: list[Worker]
    ) -> None:
        request = state.remainder(self._new_attempt_id(), choices)
        prefill = is_prefill_only(request)
        worker = choose_worker(workers, state.prefix_hashes, prefill)
        assert worker is not None
        weight = len(request.prompt) if prefill else STREAM_WEIGHT * len(choices)
        span = state.trace.start_span(worker.link, self._timers.now)
        attempt = Attempt(state, request, worker, weight, span, choices)
        state.attempts.append(attempt)
        state.ticket_sent = True
        hand_off = not prefill and self._prefill_workers(attempt)
        span.route = forced_route(attempt, may_hand_off=bool(hand_off))
        self._submit(attempt, self._config.min_remote_prefill_tokens if hand_off else None)

    def _prefill_workers(self, decode: Attempt) -> list[Worker]:
        # A prefill worker never hands off, so two workers cannot deadlock.
        if decode.worker.role == "prefill" or decode.state.needs_isolation:
            return []
        return self._registry.prefill_workers(decode.worker, len(decode.request.prompt))

    def _start_export(self, decode: Attempt) -> None:
        state, request = decode.state, export_request(self._new_attempt_id(), decode.request)
        worker = choose_worker(self._prefill_workers(decode), state.prefix_hashes, prefill=True)
        if worker is None or request is None:
            self._registry.send(decode.worker, Offer(decode.request.id, None))
            return
        weight = len(request.prompt) - worker.cached_tokens(state.prefix_hashes)
        span = state.trace.start_span(worker.link, self._timers.now, is_export=True)
        decode.export = Attempt(state, request, worker, weight, span, decode=decode)
        self._submit(decode.export, None)

    def _on_output(self, output: Output) -> None:
        """This runs for every token, so in steady state it calls no other method."""
        attempt = self._attempts.get(output.id)
        if attempt is None or output.choice not in attempt.choices:
            return
        state = attempt.state
        delivered = state.delivered[output.choice]
        if output.position != len(delivered):
            return
        if attempt.export is not None:
            self._end_attempt(attempt.export)
        if attempt.span.stage != "decode":
            attempt.span.enter("decode", self._timers.now)
        state.crash_count, state.refused_since = 0, None
        if self._isolated is state:
            self._end_isolation(state)
        if state.cached_tokens is None:
            state.cached_tokens = output.cached_tokens
        delivered += output.tokens
        result = replace(output, id=state.request.id, cached_tokens=state.cached_tokens)
        self._commands.append(Deliver(result))
        if output.finish:
            self._end_choice(state, output.choice)

    def _on_exported(self, attempt: Attempt, exported: Exported) -> None:
        state, decode = attempt.state, attempt.decode
        if decode is None:
            self._end_attempt(attempt, abort=False)  # its lease is now the client's
            self._finish(state, replace(exported, id=state.request.id))
            return
        if exported.final:
            attempt.done = True
            attempt.span.end(self._timers.now)
            attempt.worker.remove_attempt(attempt.weight)
        self._registry.send(decode.worker, Offer(decode.request.id, exported.ticket))

    def _on_failed(self, attempt: Attempt, failed: Failed) -> None:
        state, now = attempt.state, self._timers.now
        if state.refused_since is None:
            state.refused_since = now
        self._end_attempt(attempt)
        if attempt.decode is not None:
            self._registry.send(attempt.decode.worker, Offer(attempt.decode.request.id, None))
        elif failed.cause == "invalid" or now - state.refused_since > self._config.outage_seconds:
            self._finish(state, replace(failed, id=state.request.id))
        else:
            state.refused_by = attempt.worker.link
            self._timers.set(("retry", state), RETRY_SECONDS, partial(self._dispatch, state))

    def _stop(self, state: RequestState, choice: int | None) -> None:
        if choice is None:
            self._finish(state)
        elif choice in state.delivered:
            for attempt in state.attempts:
                if choice in attempt.choices:
                    self._registry.send(attempt.worker, Abort(attempt.request.id, choice))
            self._end_choice(state, choice)

    def _pause(self, state: RequestState, paused: bool) -> None:
        if paused == state.paused:
            return
        state.paused = paused
        self._timers.cancel(state)
        if paused:
            self._abort_attempts(state)
            self._fail_after(state, self._config.pause_seconds, "The client stopped reading.")
        else:
            self._dispatch(state)

    def _end_choice(self, state: RequestState, choice: int) -> None:
        del state.delivered[choice]
        for attempt in [attempt for attempt in state.attempts if choice in attempt.choices]:
            attempt.choices.remove(choice)
            if not attempt.choices:
                self._end_attempt(attempt, abort=False)
        if not state.delivered:
            self._finish(state)

    def _fail_after(self, state: RequestState, seconds: float, text: str) -> None:
        failed = Failed(state.request.id, "unavailable", text)
        self._timers.set(state, seconds, partial(self._finish, state, failed))

    def _finish(self, state: RequestState, last: Exported | Failed | None = None) -> None:
        del self.requests[state.request.id]
        state.delivered.clear()
        self._abort_attempts(state)
        self._timers.cancel(state)
        if state.request.ticket and not state.ticket_sent:
            self._discard(state.request.ticket)
        if last is not None:
            self._commands.append(Deliver(last))

    def _abort_attempts(self, state: RequestState) -> None:
        for attempt in list(state.attempts):
            self._end_attempt(attempt)
        self._parked.pop(state, None)
        self._end_isolation(state)

    def _end_isolation(self, state: RequestState) -> None:
        if self._isolated is state:
            self._isolated, self._retry_parked = None, True

    # Attempts

    def _new_attempt_id(self) -> str:
        self._serial += 1
        return str(self._serial)

    def _submit(self, attempt: Attempt, remote_from: int | None) -> None:
        worker = attempt.worker
        self._attempts[attempt.request.id] = attempt
        worker.add_attempt(attempt.weight)
        worker.chosen_at = self._serial
        worker.remember(attempt.state.prefix_hashes)
        self._registry.send(worker, Submit(attempt.request, remote_from))

    def _end_attempt(self, attempt: Attempt, abort: bool = True) -> None:
        """Forget an attempt. The abort also ends any lease whose release did not get through."""
        if self._attempts.pop(attempt.request.id, None) is None:
            return
        if not attempt.done:
            attempt.worker.remove_attempt(attempt.weight)
        attempt.span.end(self._timers.now)
        if abort:
            self._registry.send(attempt.worker, Abort(attempt.request.id))
        if attempt.decode is not None:
            attempt.decode.export = None
        else:
            attempt.state.attempts.remove(attempt)
        if attempt.export is not None:
            self._end_attempt(attempt.export)

    def _discard(self, ticket: Ticket) -> None:
        # Any engine releases a ticket that is offered for a request it does not have.
        if worker := choose_worker(self.workers.values(), (), prefill=False):
            self._registry.send(worker, Offer("", ticket))
