"""Check a live deployment against the three promises."""

import argparse
import os
import sys
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated

from msgspec import Struct

from ekiden.config.flags import flags_of, meta, read_flags
from ekiden.errors import EkidenError
from ekiden.terminal import printable

if TYPE_CHECKING:
    from ekiden.verify.results import CheckResult

BROKEN_EXIT_CODE = 3

_LABELS = {"ok": "ok", "broken": "BROKEN", "unchecked": "not checked"}

EXAMPLES = """examples:
  ekiden verify --url http://127.0.0.1:8000
  ekiden verify --url http://127.0.0.1:8000 --tolerance 0.05     for workers on a GPU

It sends about 25 short requests, at most 3 at a time, and is safe beside other traffic.
The exit code is 3 if a promise is broken, 1 if one could not be checked at all, and otherwise 0.
"""


class _Flags(Struct, frozen=True):
    prompt_tokens: Annotated[int, meta("N", "the length of the prompts", 8, 2**20)] = 100
    tolerance: Annotated[
        float, meta("X", "how far log probabilities may differ (default: 0, as on the CPU)", 0, 10)
    ] = 0
    wait_seconds: Annotated[
        float, meta("S", "how long to wait for each worker to be idle for a moment", 1, 86400)
    ] = 15
    timeout_seconds: Annotated[
        float, meta("S", "a request that is unanswered for this long has failed", 1, 86400)
    ] = 120


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--url", required=True, help="a router, a worker or a lone engine")
    add("--api-key", metavar="KEY", help="(default: $EKIDEN_API_KEY)")
    for flag in flags_of(_Flags).values():
        flag.add_to(parser)


def run(arguments: argparse.Namespace) -> int:
    from ekiden.http_client import ApiClient
    from ekiden.verify.answers import check_answers
    from ekiden.verify.leaks import check_leaks
    from ekiden.verify.probe import Probe
    from ekiden.verify.tickets import check_tickets

    flags = read_flags(_Flags, vars(arguments))
    key = arguments.api_key or os.environ.get("EKIDEN_API_KEY")
    api = ApiClient(arguments.url, key, flags.timeout_seconds)
    probe = Probe(api, flags.prompt_tokens, flags.tolerance, _say)
    workers = ", ".join(worker.id for worker in probe.workers_before)
    _say(f"Verifying {probe.model.id} at {arguments.url}, on {workers}.")
    expected = probe.reference(probe.prompt)
    tallies = [
        _report("1. The route never changes the answer", check_answers(probe, expected)),
        _report(
            "2. A failed hand-off costs a recompute, never the request",
            check_tickets(probe, expected),
        ),
        _report("3. Nothing is stranded", check_leaks(probe, flags.wait_seconds)),
    ]
    total = sum(tallies, Counter[str]())
    _say(f"\n{total['ok']} ok, {total['broken']} broken, {total['unchecked']} not checked.")
    if broken := [str(number) for number, tally in enumerate(tallies, 1) if tally["broken"]]:
        print(f"Broken: promise {' and '.join(broken)}.", file=sys.stderr)
        return BROKEN_EXIT_CODE
    if not all(tally["ok"] for tally in tallies):
        raise EkidenError("A promise could not be checked at all. The reasons are above.")
    return 0


def _report(promise: str, results: "Iterable[CheckResult]") -> Counter[str]:
    _say(f"\n{promise}")
    tally = Counter[str]()
    for result in results:
        tally[result.verdict] += 1
        detail = f". {result.detail}" if result.detail else ""
        _say(f"   {_LABELS[result.verdict]:<11}  {result.subject}{detail}")
    return tally


def _say(line: str) -> None:
    print(printable(line), flush=True)
