"""Simulate fleets on a trace, and say which of them meets the latency targets."""

import argparse
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

from ekiden.cli.trace_flags import DEFAULT_TARGETS, add_trace_flags, given_targets, load_trace
from ekiden.config.options import MAX_WORKERS
from ekiden.errors import EkidenError

if TYPE_CHECKING:
    from ekiden.planner.layouts import FleetLayout

EXAMPLES = """examples:
  ekiden plan --trace conv.csv --url http://127.0.0.1:8000 --workers 4 --request-rate 1 2 4
  ekiden plan --trace conv.csv --profile h100.json --fleet 2P6D 8D 8W --plot fleets.svg
"""
MAX_JOBS = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trace_flags(parser.add_argument_group("traffic"))
    group = parser.add_argument_group("workers")
    source = group.add_mutually_exclusive_group(required=True).add_argument
    source("--url", help="a running Ekiden, whose first worker's measured profile is used")
    source("--profile", type=Path, metavar="FILE", help="a worker's profile, as JSON")
    add = group.add_argument
    add("--api-key", metavar="KEY", help="for --url (default: $EKIDEN_API_KEY)")
    add(
        "--workers",
        action="extend",
        nargs="+",
        type=int,
        metavar="N",
        help="compare the layouts of this many workers (default: 1 and 2)",
    )
    add(
        "--fleet",
        action="extend",
        nargs="+",
        metavar="LAYOUT",
        help="2P6D is a split, 8D has no prefill worker, and in 8W roles follow the load",
    )
    add(
        "--shared-cores",
        action="store_true",
        help="each fleet divides the profiled worker's cores (default: each worker has its own)",
    )
    add = parser.add_argument
    add("--json", action="store_true", help="print JSON, not a table")
    add("--plot", type=Path, metavar="FILE.svg", help="also draw the results")
    add("--jobs", type=int, default=1, metavar="N", help="processes (default: 1)")


def run(arguments: argparse.Namespace) -> int:
    from ekiden.bench import plot
    from ekiden.bench.traces import with_rate
    from ekiden.cli.parallel import in_parallel
    from ekiden.planner import report
    from ekiden.planner.profiles import fetch_profile, read_profile
    from ekiden.planner.replay import Run, predict

    if not 1 <= arguments.jobs <= MAX_JOBS:
        raise EkidenError(f"--jobs is {arguments.jobs}, but must be 1 to {MAX_JOBS}.")
    if arguments.plot:
        plot.check_path(arguments.plot)
    layouts, targets = _layouts(arguments), DEFAULT_TARGETS | given_targets(arguments)
    requests, rates = load_trace(arguments), sorted(set(arguments.request_rate or ()))
    key = arguments.api_key or os.environ.get("EKIDEN_API_KEY")
    profile = (
        read_profile(arguments.profile) if arguments.profile else fetch_profile(arguments.url, key)
    )
    runs = [
        Run(trace, layout, profile, targets["ttft"], targets["gap"], arguments.shared_cores)
        for trace in [with_rate(requests, rate) for rate in rates] or [requests]
        for layout in layouts
    ]
    with in_parallel(predict, runs, arguments.jobs, "run") as predictions:
        results = list(map(report.Result, runs, predictions))
    print(
        json.dumps(report.as_json(results), indent=2)
        if arguments.json
        else report.as_table(results)
    )
    if arguments.plot:
        plot.save(arguments.plot, report.as_svg(results))
    return 0


def _layouts(arguments: argparse.Namespace) -> list["FleetLayout"]:
    from ekiden.planner.layouts import layouts_of, parse_layout

    layouts = list(map(parse_layout, arguments.fleet or ()))
    for count in arguments.workers or (() if layouts else (1, 2)):
        if not 1 <= count <= MAX_WORKERS:
            raise EkidenError(f"--workers is {count}, but must be 1 to {MAX_WORKERS}.")
        layouts += layouts_of(count)
    return list(dict.fromkeys(layouts))
