"""Measure any OpenAI-compatible server, or compare two in turns."""

import argparse
import json
import math
import os
import sys
from pathlib import Path
from typing import Annotated

from msgspec import Struct

from ekiden.bench.workloads import WORKLOADS, Workload
from ekiden.cli.trace_flags import (
    DEFAULT_TARGETS,
    MAX_PROMPTS,
    add_trace_flags,
    check_trace_flags,
    given_targets,
    load_trace,
)
from ekiden.config.flags import flag, flags_of, meta, read_flags
from ekiden.errors import EkidenError

DEFAULT_PROMPTS = 50

_TRAFFIC_FLAGS = (
    "request_rate",
    "prompts",
    "goodput",
    "num_prompts",
    "input_len",
    "output_len",
    "target_ttft_ms",
    "target_itl_ms",
)

EXAMPLES = (
    "workloads:\n"
    + "".join(f"  {name:<14}{workload.summary}\n" for name, workload in WORKLOADS.items())
    + """
examples:
  ekiden bench --url http://127.0.0.1:8000
  ekiden bench --url http://127.0.0.1:8000 --url http://127.0.0.1:8100 --workload decode --json
  ekiden bench --url http://127.0.0.1:8000 --request-rate 0.5 1 2 \\
      --goodput ttft:1000 tpot:50 --plot rates.svg
  ekiden bench --url http://127.0.0.1:8000 --prompts mine.jsonl --request-rate 1
  ekiden bench --url http://127.0.0.1:8000 --trace conv.csv --num-prompts 80 \\
      --length-scale 0.25 --request-rate 0.5 --target-ttft-ms 3000 --target-itl-ms 150
"""
)


class _Counts(Struct, frozen=True):
    turns: Annotated[
        int | None, meta("N", "runs of each (default: 3; with arrivals, 1)", 1, 1000)
    ] = None
    vocab_size: Annotated[int, meta("N", "prompts are random token ids below this", 16, 2**24)] = (
        30000
    )
    input_len: Annotated[int, meta("N", "tokens in a random prompt", 1, 2**20)] = 256
    output_len: Annotated[int, meta("N", "most tokens in an answer", 1, 2**20)] = 64


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", action="append", required=True, help="a server; give it twice to compare two")
    add(
        "--workload",
        action="append",
        choices=list(WORKLOADS),
        metavar="NAME",
        help="run only this one; may be repeated (default: all)",
    )
    counts = flags_of(_Counts)
    counts["turns"].add_to(parser)
    add("--json", action="store_true", help="print JSON with every sample, not a table")
    add("--plot", type=Path, metavar="FILE.svg", help="also draw the results")
    add("--api-key", metavar="KEY", help="sent to every server (default: $EKIDEN_API_KEY)")
    add("--model", metavar="NAME", help="the model to ask for (default: the first one listed)")
    counts["vocab_size"].add_to(parser)
    arrivals = parser.add_argument_group("arrivals", "These run in place of the workloads.")
    add = arrivals.add_argument
    add_trace_flags(arrivals)
    add(
        "--goodput",
        action="extend",
        nargs="+",
        metavar="NAME:MS",
        help="latency targets: ttft (first token), tpot (per token), e2el (whole), gap (worst)",
    )
    add(
        "--prompts",
        "--dataset-path",
        metavar="FILE",
        help='JSON Lines, each with "prompt" or "messages" (default: random token ids)',
    )
    for name in ("input_len", "output_len"):
        counts[name].add_to(arrivals)
    add("--seed", type=int, default=0, metavar="S", help="of the arrival times (default: 0)")


def run(arguments: argparse.Namespace) -> int:
    from ekiden.bench import plot
    from ekiden.bench.client import BenchClient
    from ekiden.bench.report import as_json, as_table, measure

    counts = read_flags(_Counts, vars(arguments))
    _check(arguments)
    if arguments.plot:
        plot.check_path(arguments.plot)
    arrivals = _arrivals(arguments, counts) if arguments.trace is None else _replays(arguments)
    names = arguments.workload or ([] if arrivals else WORKLOADS)
    workloads = {name: WORKLOADS[name] for name in names} | arrivals
    key = arguments.api_key or os.environ.get("EKIDEN_API_KEY")
    clients = [BenchClient(url, key, arguments.model, counts.vocab_size) for url in arguments.url]
    report = measure(clients, workloads, counts.turns or (1 if arrivals else 3), _say)
    print(json.dumps(as_json(report), indent=2) if arguments.json else as_table(report))
    if arguments.plot:
        plot.save(arguments.plot, plot.as_svg(report))
    return 1 if report.failures else 0


def _check(arguments: argparse.Namespace) -> None:
    if len(arguments.url) > 2:
        raise EkidenError("--url was given more than twice. Compare two servers at a time.")
    check_trace_flags(arguments)
    for name in ("prompts", "input_len", "output_len"):
        if arguments.trace is not None and getattr(arguments, name) is not None:
            raise EkidenError(f"A trace has its own lengths: drop {flag(name)}, or --trace.")
    if arguments.prompts is not None and arguments.input_len:
        raise EkidenError("--input-len is for random prompts: drop it, or --prompts.")


def _arrivals(arguments: argparse.Namespace, counts: _Counts) -> dict[str, Workload]:
    from ekiden.bench.arrivals import Traffic
    from ekiden.bench.prompts import read_prompts

    if all(getattr(arguments, name) is None for name in _TRAFFIC_FLAGS):
        return {}
    prompts = [] if arguments.prompts is None else read_prompts(arguments.prompts)
    traffic = Traffic(
        count=arguments.num_prompts or min(len(prompts), MAX_PROMPTS) or DEFAULT_PROMPTS,
        prompts=prompts,
        tokens_in=counts.input_len,
        tokens_out=counts.output_len,
        targets=_targets(arguments),
        seed=arguments.seed,
        say=_say,
    )
    return {_rate_name(rate): traffic.at(rate) for rate in arguments.request_rate or [math.inf]}


def _replays(arguments: argparse.Namespace) -> dict[str, Workload]:
    from ekiden.bench.replay import Replay
    from ekiden.bench.traces import with_rate

    targets = ({} if arguments.goodput else DEFAULT_TARGETS) | _targets(arguments)
    requests = load_trace(arguments)
    runs = {"trace": requests}
    if rates := arguments.request_rate:
        runs = {f"trace, {_rate_name(rate)}": with_rate(requests, rate) for rate in rates}
    _say(
        f"{len(requests):,} requests arrive over {requests[-1].at:,.0f} s. Targets: "
        + ", ".join(f"{name} {1000 * seconds:g} ms" for name, seconds in targets.items())
    )
    return {name: Replay(run, targets, _say).workload() for name, run in runs.items()}


def _targets(arguments: argparse.Namespace) -> dict[str, float]:
    from ekiden.bench.arrivals import read_targets

    listed, flagged = read_targets(arguments.goodput or ()), given_targets(arguments)
    for name, seconds in flagged.items():
        if listed.get(name, seconds) != seconds:
            raise EkidenError(f"--goodput and a --target flag give two targets for {name}.")
    return listed | flagged


def _rate_name(rate: float) -> str:
    return "all at once" if math.isinf(rate) else f"{rate:g} a second"


def _say(line: str) -> None:
    print(line, file=sys.stderr)
