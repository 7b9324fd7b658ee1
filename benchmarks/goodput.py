"""The share of requests within latency targets, on slices of Azure's traces.

python -m benchmarks.goodput CONV.csv CODE.csv --server one= --server 'split=--prefill 1 --decode 1'
python -m benchmarks.goodput CONV.csv CODE.csv --server old= --src old=../old/src --highest-rate

Each trace is cut into consecutive windows of 80 requests. `conv-a` and `conv-b` are the windows a
third and two thirds of the way through the first trace, `conv-long` is its window at the 90th
percentile of prompt tokens, and `code` is the middle window of the second. Lengths are quartered.
At a load of 0.5, prefill alone would take half of the time of one default engine on 2 cores.

While no request is open, the clock jumps to the next arrival, unless --real-time is given.
"""

import argparse
import json
import math
import shlex
import statistics
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import wait
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil

from benchmarks.llama_server import llama_server
from ekiden.bench.arrivals import OpenLoop, Sent
from ekiden.bench.client import BenchClient
from ekiden.bench.replay import cause_of_miss, trace_calls
from ekiden.bench.traces import TraceRequest, read_trace, scale_lengths, slice_trace, with_rate
from ekiden.config.options import DEFAULT_MODEL
from tests.support.servers import Server

SLICES = ("conv-a", "conv-b", "conv-long", "code")
WINDOW = 80
LENGTH_SCALE = 0.25
THREADS = 2
TARGETS = {"ttft": 3.0, "gap": 0.15}
PASS_PERCENT = 90
POLL_SECONDS = 0.25
LLAMA_SLOTS = 16


@dataclass(frozen=True)
class Slice:
    name: str
    offset: int
    requests: list[TraceRequest]


def choose_slices(conversation: Path, code: Path, count: int) -> list[Slice]:
    chats, programs = read_trace(conversation), read_trace(code)
    starts = range(0, len(chats) - WINDOW + 1, WINDOW)
    by_tokens = sorted(starts, key=lambda at: sum(r.prompt_tokens for r in chats[at : at + WINDOW]))
    places = [
        (chats, starts[len(starts) // 3]),
        (chats, starts[2 * len(starts) // 3]),
        (chats, by_tokens[9 * len(starts) // 10]),
        (programs, len(programs) // WINDOW // 2 * WINDOW),
    ]
    return [
        Slice(name, offset, scale_lengths(slice_trace(trace, offset, count), LENGTH_SCALE))
        for name, (trace, offset) in zip(SLICES, places, strict=True)
    ]


def start_ekiden(flags: Sequence[str], model: str, src: str | None = None) -> Server:
    # Greedy answers to random prompts repeat themselves, so speculation would flatter Ekiden.
    env = {"PYTHONPATH": str(Path(src).resolve())} if src else None
    return Server("--no-enable-speculation", "--device", "cpu", *flags, model=model, env=env)


def prefill_fit(arguments: argparse.Namespace, longest: int) -> list[float]:
    """A prompt's prefill seconds as a quadratic in its length, highest power first."""
    path, model = arguments.prefill_cache, arguments.model
    fits = json.loads(path.read_text()) if path.exists() else {}
    if model not in fits:
        lengths = [max(1, longest // part) for part in (32, 8, 4, 2, 1)]
        with start_ekiden(["--threads", str(THREADS)], model) as server:
            client = BenchClient(server.url, None, None, arguments.vocab_size)
            client.complete(lengths[2], 2)
            turns = [[client.complete(n, 1).first_token_seconds for n in lengths] for _ in range(2)]
        seconds = np.min(turns, axis=0)  # noise only ever adds time
        fit = np.polyfit(lengths, seconds, 2, w=1 / seconds)  # least relative error
        fits[model] = {"fit": fit.tolist(), "lengths": lengths, "seconds": seconds.tolist()}
        path.write_text(json.dumps(fits, indent=2))
    return list(fits[model]["fit"])


def start_servers(
    stack: ExitStack, arguments: argparse.Namespace, longest: int
) -> dict[str, BenchClient]:
    urls, sources = {}, dict(arguments.src)
    for name, flags in arguments.server:
        server = start_ekiden(shlex.split(flags), arguments.model, sources.get(name))
        urls[name] = stack.enter_context(server).url
    if arguments.llama_server:
        program, gguf = arguments.llama_server
        context = LLAMA_SLOTS * 256 * math.ceil((longest + 8) / 256)
        urls["llama-server"] = stack.enter_context(
            llama_server(program, gguf, THREADS, LLAMA_SLOTS, context)
        )
    clients = {name: BenchClient(u, None, None, arguments.vocab_size) for name, u in urls.items()}
    for client in clients.values():
        for share in (32, 4):
            client.complete(max(1, longest // share), 8)
    return clients


def miss_so_far(sent: Sent) -> str | None:
    """An open request may have missed already."""
    if sent.future.done():
        return cause_of_miss(sent.outcome(), TARGETS)
    now, arrivals = time.perf_counter(), list(sent.timing.arrivals)
    if (arrivals[0] if arrivals else now) - sent.due > TARGETS["ttft"]:
        return "late first token"
    return "long gap" if any(b - a > TARGETS["gap"] for a, b in pairwise(arrivals)) else None


def replay(
    client: BenchClient, requests: Sequence[TraceRequest], most_misses: int, real_time: bool
) -> tuple[Counter[str], bool]:
    """Return the causes of misses, and whether there were so many that the run was stopped."""
    loop = OpenLoop()

    def misses() -> Counter[str]:
        return Counter(filter(None, map(miss_so_far, loop.sent)))

    def idle() -> bool:
        return all(sent.future.done() for sent in loop.sent)

    def wait_until(offset: float) -> bool:
        while misses().total() <= most_misses:
            if offset - loop.seconds <= POLL_SECONDS:
                return True
            was_idle = idle()
            time.sleep(POLL_SECONDS)  # which also lets a server that has just gone idle settle
            if was_idle and math.isinf(offset):
                return True
            if was_idle and not real_time:
                loop.start -= max(offset - loop.seconds, 0)
        return False

    for number, (offset, call) in enumerate(trace_calls(requests, client), start=1):
        if not wait_until(offset):
            break
        loop.send(offset, f"Request {number}", call)
    else:
        if wait_until(math.inf):
            loop.finish(print)
            return misses(), False
    causes = misses()
    while not idle():
        client.hang_up()
        wait([sent.future for sent in loop.sent], POLL_SECONDS)
    client.complete(8, 2)  # waits out the step that was running
    return causes, True


def next_load(passed: Mapping[float, bool], first: float) -> float:
    """Double or halve until a pass and a failure bracket the answer, then bisect."""
    low = max((load for load, ok in passed.items() if ok), default=None)
    high = min((load for load, ok in passed.items() if not ok), default=None)
    if low is None:
        return first if high is None else high / 2
    return 2 * low if high is None else math.sqrt(low * high)


def record(path: Path, result: Mapping[str, object]) -> None:
    print(", ".join(f"{key} {value}" for key, value in result.items()), flush=True)
    with path.open("a") as file:
        print(json.dumps(result), file=file)


def measure_slice(
    piece: Slice, clients: Mapping[str, BenchClient], prefill: float, arguments: argparse.Namespace
) -> None:
    """`prefill` is the mean seconds of a prompt."""
    count, searching = len(piece.requests), arguments.highest_rate
    most_misses = count * (100 - PASS_PERCENT) // 100 if searching else count
    passed: dict[str, dict[float, bool]] = {name: {} for name in clients}
    where = {"slice": piece.name, "offset": piece.offset, "requests": count}
    for turn in range(arguments.steps if searching else len(arguments.load)):
        # Taking turns to go first cancels a steady drift in the machine's speed.
        for name in list(clients)[:: -1 if (turn + SLICES.index(piece.name)) % 2 else 1]:
            load = next_load(passed[name], arguments.load[0]) if searching else arguments.load[turn]
            requests, start = with_rate(piece.requests, load / prefill), time.perf_counter()
            stolen = psutil.cpu_times().steal  # by the hypervisor, which spoils a run
            causes, stopped = replay(clients[name], requests, most_misses, arguments.real_time)
            passed[name][load] = causes.total() <= most_misses
            result = {
                "server": name,
                **where,
                "load": round(load, 4),
                "rate": round(load / prefill, 4),
                "percent": None if stopped else round(100 - 100 * causes.total() / count, 2),
                "misses": dict(causes),
                "stopped_early": stopped,
                "wall_seconds": round(time.perf_counter() - start, 1),
                "stolen_seconds": round(psutil.cpu_times().steal - stolen, 1),
                "flags": dict(arguments.server).get(name),
                "src": dict(arguments.src).get(name),
            }
            record(arguments.results, result)
    for name in clients if searching else ():
        rates = {round(load / prefill, 4): ok for load, ok in passed[name].items()}
        bracket = {
            "highest_rate": max((rate for rate, ok in rates.items() if ok), default=None),
            "lowest_failed_rate": min((rate for rate, ok in rates.items() if not ok), default=None),
        }
        record(arguments.results, {"server": name, **where, **bracket})


def named(text: str) -> tuple[str, str]:
    name, _, value = text.partition("=")
    return name, value


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("conversation", type=Path)
    add("code", type=Path)
    add("--server", action="append", default=[], type=named, metavar="NAME=FLAGS")
    add("--src", action="append", default=[], type=named, metavar="NAME=SRC", help="its checkout")
    add("--llama-server", nargs=2, metavar=("PROGRAM", "GGUF"))
    add("--slice", nargs="+", choices=SLICES, default=SLICES)
    add("--load", nargs="+", type=float, default=[0.5], help="a search starts from the first")
    add("--highest-rate", action="store_true", help=f"search for {PASS_PERCENT}%% within targets")
    add("--steps", type=int, default=4, help="probes in a search")
    add("--real-time", action="store_true", help="wait out idle time too")
    add("--requests", type=int, default=WINDOW, help="from the start of each slice")
    add("--model", default=DEFAULT_MODEL)
    add("--vocab-size", type=int, default=30000)
    add("--prefill-cache", type=Path, default=Path("goodput-prefill.json"), help="made if missing")
    add("--results", type=Path, default=Path("goodput.jsonl"), help="appended to")
    arguments = parser.parse_args()
    if len(dict(arguments.server)) < len(arguments.server):
        parser.error("two servers have the same name")
    for name, src in arguments.src:
        if name not in dict(arguments.server) or not Path(src, "ekiden").is_dir():
            parser.error(f"--src {name}={src} needs a --server of that name, and a src folder")
    if not min(arguments.load) > 0 or arguments.requests < 2:
        parser.error("--load must be over 0, and --requests at least 2")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    slices = choose_slices(arguments.conversation, arguments.code, arguments.requests)
    longest = max(r.prompt_tokens + r.output_tokens for piece in slices for r in piece.requests)
    slices = [piece for piece in slices if piece.name in arguments.slice]
    for piece in slices:
        tokens_in = statistics.mean(request.prompt_tokens for request in piece.requests)
        tokens_out = statistics.mean(request.output_tokens for request in piece.requests)
        print(f"{piece.name}: offset {piece.offset}, mean {tokens_in:.0f} in, {tokens_out:.0f} out")
    if not arguments.server and not arguments.llama_server:
        return
    fit = prefill_fit(arguments, longest)
    with ExitStack() as stack:
        clients = start_servers(stack, arguments, longest)
        for piece in slices:
            prefill = float(np.polyval(fit, [r.prompt_tokens for r in piece.requests]).mean())
            print(f"{piece.name}: a prompt takes {prefill:.3f} s on average", flush=True)
            measure_slice(piece, clients, prefill, arguments)


if __name__ == "__main__":
    main()
