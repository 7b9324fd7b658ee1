"""The pause of a stream that moves off a draining worker: python -m benchmarks.move

Two workers with one thread each, behind `ekiden route`. The stream's worker gets SIGTERM.
"""

import argparse
import signal
import statistics
from itertools import pairwise

from ekiden.bench.client import BenchClient, Timing
from ekiden.bench.workloads import in_background
from tests.support.servers import Server, wait_for

TOKENS_BEFORE, TOKENS_OUT = 20, 100


def start_worker() -> Server:
    return Server("--role", "decode", "--threads", 1, "--no-enable-speculation")


def measure(tokens_in: int) -> str:
    with (
        start_worker() as one,
        start_worker() as two,
        Server("--decode", one.url, "--decode", two.url, command="route") as router,
    ):
        wait_for(lambda: all(w["healthy"] for w in router.status()["workers"]), router.status)
        client, timing = BenchClient(router.url, None, None, 30000), Timing()
        reply = in_background(lambda: client.complete(tokens_in, TOKENS_OUT, timing))
        wait_for(lambda: timing.arrivals, "a first token", 120)
        source, target = (one, two) if one.worker()["generated_tokens"] else (two, one)
        wait_for(lambda: len(timing.arrivals) >= TOKENS_BEFORE, "more tokens")
        source.process.send_signal(signal.SIGTERM)
        reply.result()
        status = target.worker()
    gaps = [b - a for a, b in pairwise(timing.arrivals)]
    step, pause = statistics.median(gaps), gaps[TOKENS_OUT - status["generated_tokens"] - 1]
    cells = [
        f"{1000 * step:.1f}",
        f"{1000 * pause:.1f}",
        f"{pause / step:.1f}",
        f"{max(gaps) / step:.1f}",
    ]
    return f"| {tokens_in:,} | {' | '.join(cells)} | {status['prompt_tokens']['computed']} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", nargs="*", type=int, default=[128, 1024, 2048])
    print(
        "| Prompt | Step, ms | Gap at the move, ms | In steps | Worst gap, in steps | Recomputed |"
    )
    for length in parser.parse_args().lengths:
        print(measure(length), flush=True)


if __name__ == "__main__":
    main()
