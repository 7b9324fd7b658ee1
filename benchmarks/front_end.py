"""The front end's CPU time for each streamed token: python -m benchmarks.front_end [SRC ...]

Each SRC is the `src` folder of a checkout, and they are measured in turns. The figure is the user
and system time of the `ekiden serve` process alone, with the cost of starting each request.
"""

import argparse
import asyncio
import json
import re
import statistics
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from tests.support import tiny_models
from tests.support.servers import Server

# A front end that falls behind sends several tokens in one write, and so looks cheaper than it is.
MAX_TOKENS_PER_WRITE = 1.05
END_OF_WRITE = b"\n\n\r\n"  # an event's end, and then an HTTP chunk's


async def stream_chat(url: str, seed: int, max_tokens: int) -> tuple[int, int]:
    """Return the reply's tokens and HTTP chunks. A raw socket keeps the client's own cost low."""
    body = json.dumps(
        {
            "messages": [{"role": "user", "content": f"Tell story number {seed}."}],
            "max_tokens": max_tokens,
            "ignore_eos": True,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
    ).encode()
    address = urlsplit(url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    writer.write(
        b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    )
    reply = await reader.read()
    writer.close()
    usage = re.search(rb'"completion_tokens":\s*(\d+)', reply)
    assert usage, reply[-500:]
    return int(usage[1]), reply.count(END_OF_WRITE)


async def measure(server: Server, streams: int, max_tokens: int) -> tuple[float, float]:
    """Return the microseconds of CPU time for a token, and the tokens in a write."""
    front_end = psutil.Process(server.process.pid)
    before = front_end.cpu_times()
    replies = await asyncio.gather(
        *(stream_chat(server.url, seed, max_tokens) for seed in range(streams))
    )
    after = front_end.cpu_times()
    tokens, writes = map(sum, zip(*replies, strict=True))
    seconds = after.user + after.system - before.user - before.system
    return 1e6 * seconds / tokens, tokens / writes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="*", type=Path, default=[Path("src")], metavar="SRC")
    parser.add_argument("--model", help="by default, a tiny Llama with random weights")
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=256, help="in each reply")
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    model = arguments.model or tiny_models.cached("llama")
    flags = ("--no-enable-speculation", "--threads", 1, "--max-num-seqs", arguments.streams)
    with ExitStack() as stack:
        servers = [
            stack.enter_context(Server(*flags, model=model, env={"PYTHONPATH": str(src.resolve())}))
            for src in arguments.sources
        ]
        runs: dict[Server, list[tuple[float, float]]] = {server: [] for server in servers}
        for turn in range(arguments.turns + 1):  # the first is a warm-up
            for server in servers[:: -1 if turn % 2 else 1]:
                runs[server].append(
                    asyncio.run(measure(server, arguments.streams, arguments.tokens))
                )
    print("| Source | Median, µs a token | Range | Ratio to the first | Tokens a write |")
    medians = []
    for source, (_, *turns) in zip(arguments.sources, runs.values(), strict=True):
        costs, tokens_per_write = zip(*turns, strict=True)
        medians.append(statistics.median(costs))
        print(
            f"| {source} | {medians[-1]:.0f} | {min(costs):.0f} to {max(costs):.0f} "
            f"| {medians[-1] / medians[0]:.2f} | {max(tokens_per_write):.2f} |"
        )
    if any(run[1] > MAX_TOKENS_PER_WRITE for turns in runs.values() for run in turns[1:]):
        raise SystemExit("A front end fell behind. Use a quieter machine, or a slower --model.")


if __name__ == "__main__":
    main()
