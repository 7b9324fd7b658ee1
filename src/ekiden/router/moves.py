"""Live migration: a running stream moves to another worker, with its KV cache.

1. Pre-copy. The target pulls the stream's finished blocks, while the stream goes on.
2. Handover. The source stops the stream after the step in flight, and leases all of its cache.
3. The target resumes it with that ticket, pulling only what it lacks.

Any step may fail. The stream then stays where it is, or resumes by recomputing, as in a failover.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from ekiden.protocol.messages import Handover
from ekiden.protocol.requests import Export, Exported
from ekiden.router.attempts import Attempt, Attempts
from ekiden.router.handoffs import cached_prefix
from ekiden.router.registry import WorkerRegistry
from ekiden.router.request_state import RequestState
from ekiden.router.worker import Worker

PRECOPY_TIMEOUT_SECONDS = 5.0


@dataclass(eq=False, slots=True)
class _Move:
    source: Attempt
    choice: int
    target: Worker
    helpers: list[Attempt] = field(default_factory=list)  # the first holds a place on the target


class Moves:
    def __init__(
        self,
        attempts: Attempts,
        registry: WorkerRegistry,
        dispatch: Callable[[RequestState], None],
    ) -> None:
        self.count = 0
        self._attempts = attempts
        self._registry = registry
        self._dispatch = dispatch

    def start(self, source: Attempt, choice: int, target: Worker) -> None:
        state, move = source.state, _Move(source, choice, target)
        request, load = state.remainder([choice]), state.load([choice])
        source.moving.add(choice)
        place = self._attempts.open_helper(source, request, target)
        self._attempts.set_load(place, load)
        move.helpers.append(place)
        if not target.needs_precopy(load):
            self._hand_over(move)
            return
        then = partial(self._precopy, move)
        lease = self._attempts.open_helper(
            source, cached_prefix(request), source.worker, then, PRECOPY_TIMEOUT_SECONDS
        )
        move.helpers.append(lease)
        self._attempts.submit(lease, traced=False)

    def _precopy(self, move: _Move, lease: Attempt, exported: Exported) -> None:
        if exported.ticket is None or not self._is_wanted(move):
            self._hand_over(move)
            return
        # An export that has nothing left to compute. Its own lease keeps the blocks on the target.
        prompt = lease.request.prompt[: exported.ticket.tokens + 1]
        request = replace(lease.request, prompt=prompt, goal=Export(), ticket=exported.ticket)
        pull = self._attempts.open_helper(
            move.source, request, move.target, partial(self._copied, move), PRECOPY_TIMEOUT_SECONDS
        )
        move.helpers.append(pull)
        self._attempts.submit(pull, traced=False)

    def _copied(self, move: _Move, pull: Attempt, _: Exported) -> None:
        if pull.is_done:
            self._hand_over(move)
        else:  # the target has no room
            self._cancel(move)

    def _hand_over(self, move: _Move) -> None:
        if not self._is_wanted(move):
            self._cancel(move)
            return
        source = move.source
        lease = self._attempts.open_helper(
            source, source.request, source.worker, partial(self._resume, move)
        )
        lease.is_submitted = True
        move.helpers.append(lease)
        message = Handover(source.request.id, move.choice, lease.request.id)
        self._registry.send(source.worker, message)

    def _resume(self, move: _Move, _: Attempt, exported: Exported) -> None:
        """The link is in order, so every token that the source sampled has been delivered."""
        source, choice, state = move.source, move.choice, move.source.state
        is_wanted, is_open = self._is_wanted(move), choice in source.choices
        if is_wanted:
            request = replace(state.remainder([choice]), ticket=exported.ticket)
            attempt = self._attempts.open(state, request, move.target, [choice])
            attempt.hashes = state.hashes(choice)
            self._attempts.end(move.helpers[0])
            self._attempts.set_load(attempt, state.load([choice]))
            for helper in filter(self._attempts.__contains__, move.helpers):
                self._attempts.adopt(attempt, helper)
            move.helpers.clear()
            self._attempts.submit(attempt)
            state.trace.moves += 1
            self.count += 1
        self._cancel(move)
        if is_open:
            source.choices.remove(choice)
            self._attempts.set_load(source, state.load(source.choices))
            if not source.choices:
                self._attempts.end(source, abort=False)
            self._dispatch(state)  # if the target was lost meanwhile

    def _is_wanted(self, move: _Move) -> bool:
        return move.choice in move.source.choices and move.helpers[0] in self._attempts

    def _cancel(self, move: _Move) -> None:
        move.source.moving.discard(move.choice)
        for helper in move.helpers:
            self._attempts.end(helper)
