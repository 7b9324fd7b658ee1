"""A client's request as the router sees it, and the attempts to serve it."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from ekiden.protocol.requests import Generate, Request
from ekiden.router.policy import Worker, prefix_hashes
from ekiden.router.trace import RequestTrace, TraceSpan


@dataclass(eq=False)
class Attempt:
    """One request to one worker. Each has a fresh id, so that late messages are ignored."""

    state: "RequestState"
    request: Request
    worker: Worker
    weight: int  # its share of the worker's load
    span: TraceSpan
    choices: list[int] = field(default_factory=list)  # those still open
    decode: "Attempt | None" = None  # for the export of a hand-off: the decode that waits for it
    export: "Attempt | None" = None  # for a decode: the export that serves it
    done: bool = False  # a finished export, kept until its leases end


class RequestState:
    def __init__(self, request: Request, now: float) -> None:
        self.request = request
        self.trace = RequestTrace(request.id, len(request.prompt), now)
        self.prefix_hashes = prefix_hashes(request.prompt, request.cache_salt)
        goal = request.goal
        self.max_length = len(request.prompt) + (
            goal.max_tokens if isinstance(goal, Generate) else 0
        )
        # Delivered tokens of each open choice: with the seed, all that a failover needs.
        self.delivered: dict[int, list[int]] = (
            {choice: list(goal.output) for choice in goal.choices}
            if isinstance(goal, Generate)
            else {0: []}
        )
        self.attempts: list[Attempt] = []
        self.ticket_sent = False
        self.cached_tokens: int | None = None
        self.crash_count = 0  # workers lost while serving it, since its last token
        self.paused = False
        self.refused_by: str | None = None
        self.refused_since: float | None = None

    def unassigned(self) -> list[list[int]]:
        """Open choices that no worker has, in groups that can share a prefill."""
        taken = {choice for attempt in self.attempts for choice in attempt.choices}
        choices = [choice for choice in self.delivered if choice not in taken]
        fresh = [choice for choice in choices if not self.delivered[choice]]
        return [[choice] for choice in choices if self.delivered[choice]] + (
            [fresh] if fresh else []
        )

    def remainder(self, name: str, choices: list[int]) -> Request:
        """The request that continues these choices from their last delivered token."""
        goal, output = self.request.goal, tuple(self.delivered[choices[0]])
        if isinstance(goal, Generate):
            score = goal.prompt_logprobs and not output and choices[0] == goal.choices[0]
            goal = replace(goal, choices=tuple(choices), output=output, prompt_logprobs=score)
        return replace(
            self.request, id=name, goal=goal, ticket=None if output else self.request.ticket
        )
