"""Simulated goodput of `--workers` against fixed layouts, with a stated GPU-like profile.

python -m benchmarks.fleets CONV.csv CODE.csv MOONCAKE.jsonl --workers 8 64 --jobs 2

The shifting load is requests of the code trace (long prompts, short answers), followed by requests
of the conversation trace with each one's prompt and answer lengths swapped. A load of 1 is the rate
at which the requests' own compute would fill every worker, with streams batched up to the ITL
target. Each half of the shifting load has that rate of its own.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ekiden.bench.traces import TraceRequest, mean_rate, read_trace, slice_trace, with_rate
from ekiden.cli.parallel import in_parallel
from ekiden.planner.layouts import layouts_of, parse_layout
from ekiden.planner.profiles import read_profile
from ekiden.planner.replay import Run, predict
from ekiden.protocol.costs import Costs, Targets

ITL_SECONDS = 0.04
TTFT_SECONDS = {"conv": 2.0, "code": 2.0, "mooncake": 10.0, "shifting": 2.0}


def worker_seconds(request: TraceRequest, cached: int, costs: Costs) -> float:
    context = request.prompt_tokens + request.output_tokens // 2
    decode = request.output_tokens * (costs.decode(1, context) - costs.step)
    useful = 1 - costs.step / Targets(None, ITL_SECONDS).step_seconds(costs)
    return (
        costs.prefill(min(cached, request.prompt_tokens), request.prompt_tokens) + decode / useful
    )


def paced(
    trace: Sequence[TraceRequest], costs: Costs, busy_workers: float, seconds: float
) -> list[TraceRequest]:
    """The start of a trace, at the rate that keeps this many workers busy for this long."""
    seen: set[int] = set()
    work, count = 0.0, 0
    while count < len(trace) and work < busy_workers * seconds:
        request, count = trace[count], count + 1
        shared = sum(block in seen for block in request.hash_ids)
        work += worker_seconds(request, int(shared * request.block_tokens), costs)
        seen.update(request.hash_ids)
    return with_rate(slice_trace(trace, 0, count), count * busy_workers / work)


def make_load(
    name: str, arguments: argparse.Namespace, costs: Costs, busy_workers: float
) -> list[TraceRequest]:
    seconds = arguments.ttfts * TTFT_SECONDS[name]
    if name != "shifting":
        return paced(read_trace(getattr(arguments, name)), costs, busy_workers, seconds)
    prompts = paced(read_trace(arguments.code), costs, busy_workers, seconds)
    swapped = [
        replace(request, prompt_tokens=request.output_tokens, output_tokens=request.prompt_tokens)
        for request in read_trace(arguments.conv)
    ]
    answers = paced(swapped, costs, busy_workers, seconds)
    return prompts + [replace(request, at=request.at + prompts[-1].at) for request in answers]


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
    add("--fleet", nargs="+", type=parse_layout, help="only these, of the size of --workers")
    add("--load", nargs="+", type=float, default=[0.8])
    add("--ttfts", type=float, default=20, help="how long arrivals last, in TTFT targets")
    add("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    profile = read_profile(arguments.profile)
    for workers in arguments.workers:
        for name in arguments.trace:
            for load in arguments.load:
                requests = make_load(name, arguments, profile.costs, load * workers)
                rate, layouts = mean_rate(requests), arguments.fleet or layouts_of(workers)
                print(f"{name}, load {load}: {len(requests):,} requests, {rate:.1f} a second")
                runs = [
                    Run(requests, each, profile, TTFT_SECONDS[name], ITL_SECONDS)
                    for each in layouts
                ]
                with in_parallel(predict, runs, arguments.jobs, "run") as predictions:
                    for layout, got in zip(layouts, predictions, strict=True):
                        print(
                            f"  {layout.flags:<26}{got.within_targets:7.1%}"
                            f"{rate * got.within_targets:8.1f} a second",
                            *got.misses.values(),
                            "|",
                            *got.decisions.values(),
                            flush=True,
                        )


if __name__ == "__main__":
    main()
