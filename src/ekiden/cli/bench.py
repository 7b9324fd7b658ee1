"""Measure any OpenAI-compatible server, or compare two in turns."""

import argparse
import json
import os
import sys

from ekiden.bench.workloads import WORKLOADS
from ekiden.errors import EkidenError

MAX_TURNS = 1000

EXAMPLES = (
    "workloads:\n"
    + "".join(f"  {name:<14}{workload.summary}\n" for name, workload in WORKLOADS.items())
    + """
examples:
  ekiden bench --url http://127.0.0.1:8000
  ekiden bench --url http://127.0.0.1:8000 --url http://127.0.0.1:8100 --workload decode --json
"""
)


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
    add("--turns", type=int, default=3, metavar="N", help="runs of each workload (default: 3)")
    add("--json", action="store_true", help="print JSON with every sample, not a table")
    add("--api-key", metavar="KEY", help="sent to every server (default: $EKIDEN_API_KEY)")
    add("--model", metavar="NAME", help="the model to ask for (default: the first one listed)")
    add(
        "--vocab-size",
        type=int,
        default=30000,
        metavar="N",
        help="prompts are random token ids below this (default: 30000)",
    )


def run(arguments: argparse.Namespace) -> int:
    from ekiden.bench.client import Client
    from ekiden.bench.report import as_json, as_table, measure

    if len(arguments.url) > 2:
        raise EkidenError("--url was given more than twice. Compare two servers at a time.")
    if not 1 <= arguments.turns <= MAX_TURNS:
        raise EkidenError(f"--turns is {arguments.turns}, but must be 1 to {MAX_TURNS}.")
    if arguments.vocab_size < 16:
        raise EkidenError(f"--vocab-size is {arguments.vocab_size}, but must be at least 16.")
    key = arguments.api_key or os.environ.get("EKIDEN_API_KEY")
    clients = [Client(url, key, arguments.model, arguments.vocab_size) for url in arguments.url]
    names = list(dict.fromkeys(arguments.workload or WORKLOADS))
    report = measure(clients, names, arguments.turns, lambda line: print(line, file=sys.stderr))
    print(json.dumps(as_json(report), indent=2) if arguments.json else as_table(report))
    return 1 if report.failures else 0
