"""Check a live deployment against the three promises."""

import argparse
import os
import sys
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from ekiden.config.flags import flag
from ekiden.errors import EkidenError
from ekiden.http_client import Endpoint, printable

if TYPE_CHECKING:
    from ekiden.verify.findings import Finding

BROKEN_EXIT_CODE = 3

_RANGES = {
    "prompt_tokens": (8, 2**20),
    "tolerance": (0, 10),
    "wait_seconds": (1, 86400),
    "timeout_seconds": (1, 86400),
}
_LABELS = {"ok": "ok", "broken": "BROKEN", "unchecked": "not checked"}

EXAMPLES = """examples:
  ekiden verify --url http://127.0.0.1:8000
  ekiden verify --url http://127.0.0.1:8000 --tolerance 0.05     for workers on a GPU

It sends about 25 short requests, at most 3 at a time, and is safe beside other traffic.
The exit code is 3 if a promise is broken, 1 if one could not be checked at all, and otherwise 0.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", required=True, help="a router, a worker or a lone engine")
    add("--api-key", metavar="KEY", help="(default: $EKIDEN_API_KEY)")
    add(
        "--prompt-tokens",
        type=int,
        default=100,
        metavar="N",
        help="the length of the prompts (default: 100)",
    )
    add(
        "--tolerance",
        type=float,
        default=0.0,
        metavar="X",
        help="how far log probabilities may differ (default: 0, as the CPU back end promises)",
    )
    add(
        "--wait-seconds",
        type=float,
        default=15.0,
        metavar="S",
        help="how long to wait for each worker to be idle for a moment (default: 15)",
    )
    add(
        "--timeout-seconds",
        type=float,
        default=120.0,
        metavar="S",
        help="a request that is unanswered for this long has failed (default: 120)",
    )


def run(arguments: argparse.Namespace) -> int:
    from ekiden.verify.answers import check_answers
    from ekiden.verify.holds import check_holds
    from ekiden.verify.probe import Probe
    from ekiden.verify.tickets import check_tickets

    for name, (least, most) in _RANGES.items():
        if not least <= (value := getattr(arguments, name)) <= most:
            raise EkidenError(f"{flag(name)} is {value}, but must be {least} to {most:,}.")
    key = arguments.api_key or os.environ.get("EKIDEN_API_KEY")
    endpoint = Endpoint(arguments.url, key, arguments.timeout_seconds)
    probe = Probe(endpoint, arguments.prompt_tokens, arguments.tolerance, _say)
    workers = ", ".join(worker.id for worker in probe.workers_before)
    _say(f"Verifying {probe.model.id} at {arguments.url}, on {workers}.")
    expected = probe.reference(probe.prompt)
    tallies = [
        _report("1. The route never changes the answer", check_answers(probe, expected)),
        _report("2. A hand-off is only ever an optimisation", check_tickets(probe, expected)),
        _report("3. Nothing is stranded", check_holds(probe, arguments.wait_seconds)),
    ]
    total = sum(tallies, Counter[str]())
    _say(f"\n{total['ok']} ok, {total['broken']} broken, {total['unchecked']} not checked.")
    if broken := [str(number) for number, tally in enumerate(tallies, 1) if tally["broken"]]:
        print(f"Broken: promise {' and '.join(broken)}.", file=sys.stderr)
        return BROKEN_EXIT_CODE
    if not all(tally["ok"] for tally in tallies):
        raise EkidenError("A promise could not be checked at all. The reasons are above.")
    return 0


def _report(promise: str, findings: "Iterable[Finding]") -> Counter[str]:
    _say(f"\n{promise}")
    tally = Counter[str]()
    for finding in findings:
        tally[finding.verdict] += 1
        detail = f". {finding.detail}" if finding.detail else ""
        _say(f"   {_LABELS[finding.verdict]:<11}  {finding.subject}{detail}")
    return tally


def _say(line: str) -> None:
    print(printable(line), flush=True)
