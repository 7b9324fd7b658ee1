"""Run the real core and router through seeded storms of faults, and check the three promises."""

import argparse
import sys
import time
from collections import Counter

from ekiden.errors import EkidenError

EXAMPLES = """examples:
  ekiden simulate --seeds 1000               seeds 0 to 999
  ekiden simulate --seeds 100000 --jobs 8    on eight cores
  ekiden simulate --seed 417                 replay one run, and print its trace
"""

_SEEDS_PER_TASK = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group()
    what.add_argument(
        "--seeds", type=int, default=1000, metavar="N", help="how many (default: 1000)"
    )
    what.add_argument("--seed", type=int, metavar="S", help="replay this one, with its trace")
    parser.add_argument("--first-seed", type=int, default=0, metavar="S", help="(default: 0)")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="processes (default: 1)")


def run(arguments: argparse.Namespace) -> int:
    if arguments.seed is not None:
        return _replay(arguments.seed)
    if not (1 <= arguments.seeds <= 10**9 and 1 <= arguments.jobs <= 1024):
        raise EkidenError("--seeds must be 1 to 1,000,000,000, and --jobs 1 to 1024.")
    return _sweep(
        range(arguments.first_seed, arguments.first_seed + arguments.seeds), arguments.jobs
    )


def _replay(seed: int) -> int:
    from ekiden.cli.startup import say
    from ekiden.sim.run import simulate

    trace: list[str] = []
    failure = simulate(seed, trace).failure
    say(
        "\n".join([*trace, f"Seed {seed} failed: {failure}" if failure else f"Seed {seed} passed."])
    )
    return 1 if failure else 0


def _sweep(seeds: range, jobs: int) -> int:
    from ekiden.cli.parallel import in_parallel
    from ekiden.sim.run import simulate

    counts: Counter[str] = Counter()
    started = time.monotonic()
    with in_parallel(simulate, seeds, jobs, "seed", _SEEDS_PER_TASK) as verdicts:
        for verdict in verdicts:
            if verdict.failure:
                print(f"Seed {verdict.seed} failed: {verdict.failure}", file=sys.stderr)
                print(f"Replay it with: ekiden simulate --seed {verdict.seed}", file=sys.stderr)
                return 1
            counts += verdict.counts
    for name, count in sorted(counts.items()):
        print(f"{count:>12,}  {name}")
    rate = len(seeds) / (time.monotonic() - started) * 60
    print(f"All {len(seeds):,} seeds passed, at {rate:,.0f} a minute.")
    return 0
