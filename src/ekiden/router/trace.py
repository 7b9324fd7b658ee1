"""Where a request has been, for how long and why. It holds no token, and decides nothing."""

from dataclasses import dataclass, field
from typing import Literal

from ekiden.protocol.messages import Origin, Progress, RequestStage

MAX_SPANS = 12
MAX_EVENTS = 48  # of one visit

Route = Literal[
    "handed_off",
    "short_prompt",
    "cached",
    "from_store",
    "recomputed",
    "no_prefiller",
    "no_decoder",
    "quarantine",
    "isolated",
    "scored",
    "exported",
]

_BY_ORIGIN: dict[Origin, Route] = {
    "peer": "handed_off",
    "store": "from_store",
    "fallback": "recomputed",
}


@dataclass(eq=False, slots=True)
class TraceSpan:
    """One stay on one worker. Each stage lasts until the next mark, and the last until `left`."""

    worker: str
    assists: bool  # it is the prefill of a hand-off
    marks: list[tuple[RequestStage | Literal["several"], float]]
    left: float | None = None
    route: Route | None = None  # if the router left the worker no choice
    received: float | None = None  # when the worker got the request, on our clock

    def enter(self, stage: RequestStage, now: float) -> None:
        last, since = self.marks[-1]
        if stage == last:
            return
        if len(self.marks) == MAX_EVENTS:
            self.marks[-2:] = [("several", self.marks[-2][1])]
        self.marks.append((stage, max(now, since)))

    def leave(self, now: float) -> None:
        if self.left is None:
            self.left = now


@dataclass(eq=False, slots=True)
class RequestTrace:
    """The router fills in the route and the visits, and its driver what the client saw."""

    id: str
    prompt_tokens: int
    started: float
    visits: list[TraceSpan] = field(default_factory=list)
    route: Route | None = None  # of the first visit that came to compute
    lost: list[str] = field(default_factory=list)  # workers that it was failed over from
    preempted: bool = False
    cached_tokens: int = 0
    output_tokens: int = 0
    first_token: float | None = None
    ended: float | None = None
    outcome: str | None = None

    def visit(self, worker: str, now: float, assists: bool = False) -> TraceSpan:
        visit = TraceSpan(worker, assists, [("queue", now)])
        if len(self.visits) == MAX_SPANS:
            self.visits.pop()  # the first ones explain the route, and the latest is where it is
        self.visits.append(visit)
        return visit

    def lose(self, worker: str) -> None:
        if worker not in self.lost:
            self.lost.append(worker)

    def progress(self, visit: TraceSpan, report: Progress, remote_from: int, now: float) -> None:
        # Durations are the worker's own, so that a busy front end does not stretch a stage.
        if visit.received is None:
            visit.received = now - report.age_seconds
        if report.stage == "queue" and visit.marks[-1][0] in ("prefill", "decode"):
            self.preempted = True
        visit.enter(report.stage, min(visit.received + report.age_seconds, now))
        if self.route is None and not visit.assists and report.stage in ("prefill", "decode"):
            self.route = (
                _BY_ORIGIN.get(report.origin) or visit.route or self._why_local(report, remote_from)
            )

    def _why_local(self, report: Progress, remote_from: int) -> Route:
        """The worker might have asked for a hand-off, and did not."""
        least = max(remote_from, 2)  # the last token is always the decoder's
        if self.prompt_tokens < least:
            return "short_prompt"
        return "cached" if self.prompt_tokens - report.computed < least else "quarantine"
