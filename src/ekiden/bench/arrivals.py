"""Open-loop load: requests arrive on time, whether or not the server keeps up."""

import random
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from ekiden.bench.client import BenchClient, Timing
from ekiden.bench.prompts import Prompt
from ekiden.bench.workloads import Figure, Workload, in_background, percentile
from ekiden.errors import EkidenError

MAX_IN_FLIGHT = 1000  # each has a thread and a socket, and 1,024 files is a common limit


def _per_token_seconds(timing: Timing) -> float | None:
    later_tokens = timing.completion_tokens - timing.first_chunk_tokens
    if later_tokens < 1 or len(timing.arrivals) < 2:
        return None
    return (timing.arrivals[-1] - timing.arrivals[0]) / later_tokens


# What a target can bound. The first three are vLLM's names.
LATENCIES: dict[str, Callable[[Timing], float | None]] = {
    "ttft": lambda timing: timing.first_token_seconds,
    "tpot": _per_token_seconds,
    "e2el": lambda timing: timing.arrivals[-1] - timing.sent,
    "gap": lambda timing: max((b - a for a, b in pairwise(timing.arrivals)), default=None),
}
_REPORTED = {"ttft": "first token", "tpot": "per token"}
_PERCENTILES = (50, 99)


Outcome = Timing | EkidenError


@dataclass(frozen=True, slots=True)
class Sent:
    label: str
    due: float
    timing: Timing  # filled in as the answer streams
    future: Future[Timing]

    def outcome(self) -> Outcome:
        """Waits for the answer."""
        try:
            self.future.result()
        except EkidenError as error:
            return error
        self.timing.sent = self.due  # or a client that falls behind would flatter the server
        return self.timing


class OpenLoop:
    """Sends each request on a thread of its own, at its offset from `start`."""

    def __init__(self) -> None:
        self.start = time.perf_counter()
        self.sent: list[Sent] = []
        self._slots = threading.Semaphore(MAX_IN_FLIGHT)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.start

    def send(self, offset: float, label: str, call: Callable[[Timing], Timing]) -> None:
        if not self.sent:  # the time taken to prepare the first request is not the server's
            self.start = time.perf_counter()
        time.sleep(max(offset - self.seconds, 0))
        self._slots.acquire()
        timing = Timing()
        future = in_background(partial(call, timing))
        future.add_done_callback(lambda _: self._slots.release())
        self.sent.append(Sent(label, self.start + offset, timing, future))

    def finish(self, say: Callable[[str], None]) -> list[Outcome]:
        outcomes = [sent.outcome() for sent in self.sent]
        errors = [
            f"{sent.label}: {outcome}"
            for sent, outcome in zip(self.sent, outcomes, strict=True)
            if isinstance(outcome, EkidenError)
        ]
        if len(errors) == len(outcomes):
            raise EkidenError(f"Every request failed. {errors[0]}")
        if errors:
            say(f"{len(errors):,} of {len(outcomes):,} requests failed. {errors[0]}")
        return outcomes


def latency_figures(names: Mapping[str, str], ranks: Sequence[int]) -> list[Figure]:
    return [Figure(f"p{rank} {name}", "ms") for name in names.values() for rank in ranks]


def latency_values(
    timings: Sequence[Timing], names: Mapping[str, str], ranks: Sequence[int]
) -> list[float | None]:
    values: list[float | None] = []
    for name in names:
        waits = [wait for wait in map(LATENCIES[name], timings) if wait is not None]
        values += [1000 * percentile(waits, rank) if waits else None for rank in ranks]
    return values


@dataclass(frozen=True, kw_only=True)
class Traffic:
    """Poisson arrivals."""

    count: int
    prompts: Sequence[Prompt]  # if empty, prompts are `tokens_in` random token ids
    tokens_in: int
    tokens_out: int
    targets: Mapping[str, float]  # seconds, by a name in LATENCIES
    seed: int
    say: Callable[[str], None]

    def at(self, rate: float) -> Workload:
        figures = [Figure("goodput", "requests/s"), Figure("within targets", "%")]
        figures *= bool(self.targets)
        figures += [Figure("served", "requests/s"), Figure("output", "tokens/s")]
        figures += latency_figures(_REPORTED, _PERCENTILES)
        figures += [Figure("failed", "requests")]
        return Workload("Poisson arrivals", figures, partial(self._run, rate), rate, self._warm_up)

    def _warm_up(self, client: BenchClient) -> Timing:
        """With a file's prompts, a server need not take token ids or `ignore_eos`."""
        if not self.prompts:
            return client.complete(32, 8)
        if "messages" in self.prompts[0].fields:
            return client.send({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8})
        return client.send({"prompt": "Hi", "max_tokens": 8})

    def _run(self, rate: float, client: BenchClient) -> list[float | None]:
        loop = OpenLoop()
        offsets = poisson_offsets(rate, self.count, self.seed)
        for offset, (label, call) in zip(offsets, self._requests(client), strict=True):
            loop.send(offset, label, call)
        timings = [outcome for outcome in loop.finish(self.say) if isinstance(outcome, Timing)]
        return self.figures(timings, loop.seconds)

    def figures(self, timings: Sequence[Timing], seconds: float) -> list[float | None]:
        """`timings` has the requests that were served. The others miss every target."""
        good = sum(map(self._meets_targets, timings))
        values: list[float | None] = [good / seconds, 100 * good / self.count]
        values *= bool(self.targets)
        values += [len(timings) / seconds, sum(t.completion_tokens for t in timings) / seconds]
        values += latency_values(timings, _REPORTED, _PERCENTILES)
        return [*values, self.count - len(timings)]

    def _meets_targets(self, timing: Timing) -> bool:
        return all((LATENCIES[name](timing) or 0) <= most for name, most in self.targets.items())

    def _requests(self, client: BenchClient) -> Iterator[tuple[str, Callable[[Timing], Timing]]]:
        run = secrets.token_hex(8)
        for number in range(self.count):
            if not self.prompts:
                yield (
                    f"Request {number + 1}",
                    partial(client.complete, self.tokens_in, self.tokens_out),
                )
                continue
            # Prompts share prefixes as they do in the file, but no pass gains from an earlier one.
            lap, index = divmod(number, len(self.prompts))
            prompt = self.prompts[index]
            fields = {"max_tokens": self.tokens_out, **prompt.fields, "cache_salt": f"{run}-{lap}"}
            yield f"Line {prompt.line}", partial(client.send, fields)


def poisson_offsets(rate: float, count: int, seed: int) -> Iterator[float]:
    """Seconds from the first arrival. An infinite rate sends everything at once."""
    generator, offset = random.Random(seed), 0.0
    for _ in range(count):
        yield offset
        offset += generator.expovariate(rate)


def read_targets(texts: Sequence[str]) -> dict[str, float]:
    targets = {}
    for text in texts:
        name, _, number = text.partition(":")
        try:
            seconds = float(number) / 1000
        except ValueError:
            seconds = 0
        if name not in LATENCIES or not seconds > 0:
            raise EkidenError(
                f"--goodput {text!r} is not a target. Write it like ttft:500, in milliseconds, "
                f"with one of {', '.join(LATENCIES)}."
            )
        targets[name] = seconds
    return targets
