"""Simulated goodput of `--workers` against fixed layouts, with a stated GPU-like profile.

python -m benchmarks.fleets CONV.csv CODE.csv MOONCAKE.jsonl --workers 8 64

Goodput is the highest rate, on a grid of 5% steps, at which 90% of requests meet both targets.
The shifting load has Poisson arrivals of 2,048 tokens in and 32 out, and then for as long of 128 in
and 512 out, at rates that ask for equal compute.
"""

import argparse
import random
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from ekiden.bench.traces import TraceRequest, mean_rate, read_trace, scale_time, with_rate
from ekiden.planner.layouts import FleetLayout, layouts_of
from ekiden.planner.profiles import read_profile
from ekiden.planner.replay import Run, predict
from ekiden.planner.report import ENOUGH
from ekiden.protocol.costs import Costs, Targets
from ekiden.protocol.status import WorkerProfile

ITL_SECONDS = 0.04
TTFT_SECONDS = {"conv": 2.0, "code": 2.0, "mooncake": 10.0, "shifting": 2.0}
PHASES = ((2048, 32), (128, 512))
# Where each search starts, which changes only how long it takes: the level of `--workers`, that of
# the best fixed layout, and its share of prefill workers.
GUESSES = {
    "conv": (3, 3, 0.4),
    "code": (-22, -21, 0.9),
    "mooncake": (-2, -2, 0.6),
    "shifting": (0, -6, 0.4),
}
GRID = 1.05  # level 0 is the rate at which the requests' own compute would fill every worker


def worker_seconds(request: TraceRequest, costs: Costs, cached: int = 0) -> float:
    """Its prefill, and its decode in batches that are as large as the ITL target allows."""
    context = request.prompt_tokens + request.output_tokens // 2
    decode = request.output_tokens * (costs.decode(1, context) - costs.step)
    useful = 1 - costs.step / Targets(None, ITL_SECONDS).step_seconds(costs)
    return (
        costs.prefill(min(cached, request.prompt_tokens), request.prompt_tokens) + decode / useful
    )


def at_full_load(
    trace: Sequence[TraceRequest], costs: Costs, workers: int, seconds: float
) -> list[TraceRequest]:
    """The start of a trace, paced to fill the workers for so long."""
    seen: set[int] = set()
    total, count = 0.0, 0
    while count < len(trace) and total < workers * seconds:
        request, count = trace[count], count + 1
        shared = sum(block in seen for block in request.hash_ids)
        total += worker_seconds(request, costs, int(shared * request.block_tokens))
        seen.update(request.hash_ids)
    return with_rate(trace[:count], count * workers / total)


def shifting(costs: Costs, workers: int, seconds: float) -> list[TraceRequest]:
    rng, now, requests = random.Random(0), 0.0, []
    for number, lengths in enumerate(PHASES, start=1):
        rate = workers / worker_seconds(TraceRequest(0, *lengths), costs)
        while (now := now + rng.expovariate(rate)) < number * seconds:
            requests.append(TraceRequest(now, *lengths))
    return requests


def passes(
    requests: list[TraceRequest],
    profile: WorkerProfile,
    ttft: float,
    layout: FleetLayout,
    level: int,
) -> bool:
    paced = scale_time(requests, GRID**-level)
    result = predict(Run(paced, layout, profile, ttft, ITL_SECONDS, give_up_below=ENOUGH))
    outcome = f"{result.within_targets:.1%}" if result.within_targets >= ENOUGH else "under 90%"
    print(f"  {layout.flags}, {mean_rate(paced):.1f} a second: {outcome}", flush=True)
    return result.within_targets >= ENOUGH


def highest_level(passes_at: Callable[[int], bool], start: int, floor: int = -100) -> int:
    """Gallop and bisect. It is `floor` if nothing above that passes."""
    low, high, stride = floor, None, 1
    level = start
    while high is None or high - low > 1:
        if passes_at(level):
            low = level
        else:
            high = level
        level = low + stride if high is None else max(high - stride, (low + high) // 2)
        stride *= 2
    return low


def compare(name: str, workers: int, arguments: argparse.Namespace) -> None:
    profile, ttft = read_profile(arguments.profile), TTFT_SECONDS[name]
    seconds = arguments.ttfts * ttft
    if name == "shifting":
        requests = shifting(profile.costs, workers, seconds)
    else:
        trace = read_trace(getattr(arguments, name))
        requests = at_full_load(trace, profile.costs, workers, seconds)
    print(f"{name} on {workers} workers: {len(requests):,} requests")
    test = partial(passes, requests, profile, ttft)
    *fixed, auto = layouts_of(workers)
    auto_guess, fixed_guess, share = GUESSES[name]
    auto_level = highest_level(partial(test, auto), auto_guess)
    # The likeliest goes first, so that one run is enough to rule out each of the others.
    best, *others = sorted(fixed, key=lambda layout: abs(layout.prefill / workers - share))
    level = highest_level(partial(test, best), fixed_guess + auto_level - auto_guess)
    for layout in others[: arguments.layouts - 1]:
        if (reached := highest_level(partial(test, layout), level + 1, level)) > level:
            best, level = layout, reached
    rates = [mean_rate(requests) * GRID**each for each in (auto_level, level)]
    print(
        f"| {name} | {workers} | {len(requests):,} | {rates[0]:.1f} | {rates[1]:.1f} "
        f"| `{best.flags}` | {rates[0] / rates[1]:.2f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name in ("conv", "code", "mooncake"):
        parser.add_argument(name, type=Path)
    add = parser.add_argument
    add("--profile", type=Path, default=Path(__file__).parent / "profiles/gpu-70b.json")
    add("--trace", nargs="+", choices=TTFT_SECONDS, default=TTFT_SECONDS)
    add("--workers", nargs="+", type=int, default=[8])
    add("--ttfts", type=float, default=15, help="how long a full load lasts, in TTFT targets")
    add("--layouts", type=int, default=8, help="how many fixed ones to try, the likeliest first")
    arguments = parser.parse_args()
    for workers in arguments.workers:
        for name in arguments.trace:
            compare(name, workers, arguments)


if __name__ == "__main__":
    main()
