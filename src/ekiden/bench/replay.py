"""A workload that replays a trace, and says why requests missed their targets."""

import math
import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from ekiden.bench.arrivals import LATENCIES, OpenLoop, Outcome, latency_figures, latency_values
from ekiden.bench.client import BenchClient, Timing
from ekiden.bench.traces import TraceRequest, make_prompts, mean_rate
from ekiden.bench.workloads import Figure, Workload
from ekiden.http_client import StatusError

# A request that misses several targets is counted once, under the first of these.
_MISSES = {
    "ttft": "late first token",
    "gap": "long gap",
    "tpot": "slow tokens",
    "e2el": "late last token",
}
_REPORTED = {"ttft": "first token", "tpot": "per token", "gap": "worst gap"}
_PERCENTILES = (50, 90, 99)
_REFUSED, _FAILED = "refused with 429", "failed"


def cause_of_miss(outcome: Outcome, targets: Mapping[str, float]) -> str | None:
    if isinstance(outcome, Timing):
        for name, cause in _MISSES.items():
            if name in targets and (LATENCIES[name](outcome) or 0) > targets[name]:
                return cause
        return None
    return _REFUSED if isinstance(outcome, StatusError) and outcome.status == 429 else _FAILED


def trace_calls(
    requests: Sequence[TraceRequest], client: BenchClient
) -> Iterator[tuple[float, Callable[[Timing], Timing]]]:
    """Each request's time, and the call that sends it. No run gains from an earlier one's cache."""
    prompts = make_prompts(requests, client.vocab_size, secrets.randbits(64))
    for request, prompt in zip(requests, prompts, strict=True):
        yield request.at, partial(client.complete_prompt, prompt, request.output_tokens)


@dataclass(frozen=True, slots=True)
class Replay:
    requests: Sequence[TraceRequest]
    targets: Mapping[str, float]  # seconds, by a name in LATENCIES
    say: Callable[[str], None]

    def workload(self) -> Workload:
        figures = [Figure("goodput", "requests/s"), Figure("within targets", "%")]
        figures += [Figure(cause, "requests") for cause in self._causes()]
        figures += [Figure("served", "requests/s"), Figure("output", "tokens/s")]
        figures += latency_figures(_REPORTED, _PERCENTILES)
        return Workload("a trace", figures, self._run, mean_rate(self.requests))

    def figures(self, outcomes: Sequence[Outcome], seconds: float) -> list[float | None]:
        causes = Counter(cause_of_miss(outcome, self.targets) for outcome in outcomes)
        timings = [outcome for outcome in outcomes if isinstance(outcome, Timing)]
        return [
            causes[None] / seconds,
            100 * causes[None] / len(outcomes),
            *(causes[cause] for cause in self._causes()),
            len(timings) / seconds,
            sum(timing.completion_tokens for timing in timings) / seconds,
            *latency_values(timings, _REPORTED, _PERCENTILES),
        ]

    def _causes(self) -> list[str]:
        misses = [cause for name, cause in _MISSES.items() if name in self.targets]
        return [*misses, _REFUSED, _FAILED]

    def _run(self, client: BenchClient) -> list[float | None]:
        self._warn_of_long_requests(client)
        loop = OpenLoop()
        for number, (offset, call) in enumerate(trace_calls(self.requests, client), start=1):
            loop.send(offset, f"Request {number}", call)
        outcomes = loop.finish(self.say)
        return self.figures(outcomes, loop.seconds)

    def _warn_of_long_requests(self, client: BenchClient) -> None:
        """They are sent all the same: to drop or shorten them would flatter the server."""
        context = client.context_tokens()
        lengths = [request.prompt_tokens + request.output_tokens for request in self.requests]
        if context and (count := sum(length > context for length in lengths)):
            self.say(
                f"{count:,} of {len(lengths):,} requests are too long for the context of "
                f"{context:,} tokens, and will count as failed. To fit them all, divide "
                f"--length-scale by {math.ceil(10 * (max(lengths) + 2) / context) / 10:g}."
            )
