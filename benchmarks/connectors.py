"""Each connector's bandwidth and idle cost, and the first token after a restart from disk.

python -m benchmarks.connectors [bandwidth] [idle] [restart]

Mooncake listens on every interface, so the first two run in a private network, which needs root.
"""

import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import psutil

from ekiden.plugins import Span, _harness
from tests.support import tiny_models
from tests.support.servers import Server
from tests.support.services import private_network

CONNECTORS = {  # label: name, environment
    "tcp": ("tcp", {}),
    "nixl, shared memory": ("nixl", {"UCX_TLS": "sm,tcp"}),
    "nixl, tcp": ("nixl", {"UCX_TLS": "tcp"}),
    "mooncake, tcp": ("mooncake", {}),
}
BLOCKS = 48  # of the 64 in the contract's pool of 360 KiB blocks, the default model's size
BYTES = BLOCKS * _harness.SHAPES[1][1]
TURNS = 41
IDLE_SECONDS = 10
PROMPT_TOKENS = 2048

BARE_SENDER = f"""
import os, socket, sys
data = os.urandom({BYTES})
with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as sock:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while sock.recv(1):
        sock.sendall(data)
"""


def bare_socket(stack: ExitStack) -> Callable[[], float]:
    """One run of bytes from another process, over a connection that is already open."""
    listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
    port = listener.getsockname()[1]
    stack.enter_context(subprocess.Popen([sys.executable, "-c", BARE_SENDER, str(port)]))
    sock, target = stack.enter_context(listener.accept()[0]), np.ones(BYTES, np.uint8)

    def copy() -> float:
        start = time.perf_counter()
        sock.sendall(b"!")
        assert sock.recv_into(target, BYTES, socket.MSG_WAITALL) == BYTES
        return time.perf_counter() - start

    return copy


def scattered(harness: _harness.Harness, peer: _harness.Peer, theirs: np.ndarray) -> float:
    remote, local = (random.sample(range(len(theirs)), BLOCKS) for _ in range(2))
    start = time.perf_counter()
    ok = harness.succeeds(harness.start(peer.endpoint, [Span(1, tuple(remote), tuple(local))]))
    seconds = time.perf_counter() - start
    assert ok
    assert all(
        np.array_equal(harness.pools[1][a], theirs[b]) for a, b in zip(local, remote, strict=True)
    )
    return seconds


def bandwidth() -> None:
    with private_network(), ExitStack() as stack:
        ways = {"bare socket": bare_socket(stack)}
        for label, (name, env) in CONNECTORS.items():
            os.environ |= env
            harness = stack.enter_context(_harness.Harness(name))
            peer = harness.new_peer()
            ways[label] = partial(scattered, harness, peer, _harness.contents(peer.seed)[1])
        turns = [[copy() for copy in ways.values()] for _ in range(TURNS + 1)][1:]
    medians = [statistics.median(column) for column in zip(*turns, strict=True)]
    print("| Path | GB/s | Of a bare socket |\n|---|---|---|")
    for label, seconds in zip(ways, medians, strict=True):
        print(f"| {label} | {BYTES / seconds / 1e9:.2f} | {medians[0] / seconds:.0%} |")


def idle() -> None:
    model = tiny_models.cached("llama")
    split = ("--prefill", 1, "--decode", 1, "--kv-cache-memory-bytes", "64M")
    with private_network(), ExitStack() as stack:
        engines = {}
        for label, (name, env) in CONNECTORS.items():
            server = stack.enter_context(Server(*split, "--connector", name, model=model, env=env))
            server.complete(list(range(100, 600)))
            assert server.worker("decode")["prompt_tokens"]["loaded"] == {name: 499}
            engines[label] = [psutil.Process(w["pid"]) for w in server.status()["workers"]]
        before = {p: sum(p.cpu_times()[:2]) for pair in engines.values() for p in pair}
        time.sleep(IDLE_SECONDS)
        for label, pair in engines.items():
            used = max(sum(process.cpu_times()[:2]) - before[process] for process in pair)
            print(f"{label}: the busier worker idles at {used / IDLE_SECONDS:.1%} of a core")


def restart() -> None:
    prompts = [random.choices(range(100, 49000), k=PROMPT_TOKENS) for _ in range(3)]

    def first_tokens(folder: str) -> tuple[float, list[object]]:
        with Server("--kv-store", Path(folder).as_uri()) as server:
            server.complete("Warm up the connection.", max_tokens=1)
            times, answers = [], []
            for prompt in prompts:
                start = time.perf_counter()
                answers.append(server.complete(prompt, max_tokens=1, logprobs=1)["choices"])
                times.append(time.perf_counter() - start)
        return statistics.median(times), answers

    with tempfile.TemporaryDirectory() as folder:
        cold, expected = first_tokens(folder)
        print(f"Computed: {cold * 1000:.0f} ms")
        for label in ("in the page cache", "dropped from the page cache"):
            seconds, answers = first_tokens(folder)
            assert answers == expected
            print(f"From files {label}: {seconds * 1000:.0f} ms, {cold / seconds:.1f} times sooner")
            for path in Path(folder).glob("*/*.kv"):
                with path.open("rb") as file:
                    os.fsync(file)
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


if __name__ == "__main__":
    parts = {"bandwidth": bandwidth, "idle": idle, "restart": restart}
    for part in sys.argv[1:] or parts:
        parts[part]()
