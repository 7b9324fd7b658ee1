"""The five workloads. Each is streamed and greedy, and gives a value for each of its figures."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from ekiden.bench.client import BenchClient, Timing
from ekiden.errors import EkidenError

_LONG_PROMPT_INTERVAL_SECONDS = 6.0
_CHUNKS_BEFORE_LONG_PROMPT = 8


@dataclass(frozen=True, slots=True)
class Figure:
    name: str
    unit: str

    @property
    def higher_is_better(self) -> bool:
        return self.unit in ("tokens/s", "requests/s", "%")

    def format(self, value: float) -> str:
        decimals = {"requests/s": 2, "requests": 0}.get(self.unit, 1)
        return f"{value:,.{decimals}f}"


@dataclass(frozen=True, slots=True)
class Workload:
    summary: str
    figures: Sequence[Figure]
    run: Callable[[BenchClient], Sequence[float | None]]  # None where there was nothing to measure
    rate: float | None = None  # of arrivals, in requests a second
    warm_up: Callable[[BenchClient], object] = lambda client: client.complete(32, 8)


def _decode(client: BenchClient) -> list[float]:
    return [client.complete(32, 128).tokens_per_second]


def _prefill(client: BenchClient) -> list[float]:
    seconds = client.complete(512, 1).first_token_seconds
    return [512 / seconds, 1000 * seconds]


def _batch(client: BenchClient) -> list[float]:
    timings = _results([_start(client, 32, 64) for _ in range(16)])
    seconds = max(t.arrivals[-1] for t in timings) - min(t.sent for t in timings)
    return [sum(t.completion_tokens for t in timings) / seconds]


def _long(client: BenchClient) -> list[float]:
    timing = client.complete(4096, 32)
    return [1000 * timing.first_token_seconds, timing.tokens_per_second]


def _interference(client: BenchClient) -> list[float]:
    timings = [Timing() for _ in range(4)]
    streams = [_start(client, 32, 256, timing) for timing in timings]
    # The first long prompt comes once all are decoding, so that even a fast server meets one.
    while any(
        len(timing.arrivals) < _CHUNKS_BEFORE_LONG_PROMPT and not stream.done()
        for timing, stream in zip(timings, streams, strict=True)
    ):
        time.sleep(0.01)
    long_prompts = []
    while not all(stream.done() for stream in streams):
        long_prompts.append(_start(client, 1024, 1))
        wait(streams, _LONG_PROMPT_INTERVAL_SECONDS)
    waits = [
        timing.first_token_seconds for timing in _results(streams + long_prompts)[len(streams) :]
    ]
    gaps = sorted(b - a for timing in timings for a, b in pairwise(timing.arrivals))
    if not waits or not gaps:
        raise EkidenError("The streams ended before a long prompt could be sent among them.")
    return [1000 * gaps[-1], 1000 * percentile(gaps, 99), 1000 * sum(waits) / len(waits)]


def percentile(values: Sequence[float], rank: int) -> float:
    """By nearest rank, so it is always one of the values."""
    return sorted(values)[math.ceil(rank * len(values) / 100) - 1]


def _start(
    client: BenchClient, tokens_in: int, tokens_out: int, timing: Timing | None = None
) -> Future[Timing]:
    return in_background(partial(client.complete, tokens_in, tokens_out, timing))


def in_background(request: Callable[[], Timing]) -> Future[Timing]:
    """On a daemon thread and not in a pool, which would make Ctrl-C wait for the answer."""
    future: Future[Timing] = Future()

    def run() -> None:
        try:
            future.set_result(request())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _results(futures: Sequence[Future[Timing]]) -> list[Timing]:
    wait(futures)  # even after a failure, or the rest would run into the next measurement
    return [future.result() for future in futures]


_OUTPUT = Figure("output", "tokens/s")
_FIRST_TOKEN = Figure("first token", "ms")

WORKLOADS = {
    "decode": Workload("1 request, 32 tokens in, 128 out", [_OUTPUT], _decode),
    "prefill": Workload(
        "1 request, 512 in, 1 out", [Figure("input", "tokens/s"), _FIRST_TOKEN], _prefill
    ),
    "batch": Workload("16 at once, 32 in, 64 out", [_OUTPUT], _batch),
    "long": Workload("1 request, 4,096 in, 32 out", [_FIRST_TOKEN, _OUTPUT], _long),
    "interference": Workload(
        "4 streams of 32 in, 256 out, and a 1,024-token prompt every 6 s",
        [Figure("worst gap", "ms"), Figure("p99 gap", "ms"), Figure("long prompts' wait", "ms")],
        _interference,
    ),
}
