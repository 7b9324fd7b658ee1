"""What a split deployment costs: start-up, idle CPU, memory, and time to first token.

python -m benchmarks.handoff
"""

import os
import random
import statistics
import tempfile
import time

import psutil

from tests.support.servers import Server

SPLIT = ("--prefill", 1, "--decode", 1, "--threads", 1)
IDLE_SECONDS = 10
TURNS = {4: 15, 8: 15, 16: 15, 32: 15, 64: 9, 512: 15}  # by prompt length


def timed_start(label: str, env: dict[str, str]) -> Server:
    start = time.monotonic()
    server = Server(*SPLIT, "--min-remote-prefill-tokens", 0, env=env).wait_ready()
    server.http.get("/health").raise_for_status()
    print(f"{label} start: healthy after {time.monotonic() - start:.1f} s")
    return server


def footprint(server: Server) -> None:
    server.complete(list(range(512)), max_tokens=64)
    processes = [psutil.Process(server.process.pid), *server.descendants()]
    before = sum(sum(process.cpu_times()[:2]) for process in processes)
    time.sleep(IDLE_SECONDS)
    used = sum(sum(process.cpu_times()[:2]) for process in processes) - before
    pss = sum(process.memory_full_info().pss for process in processes)
    pools = [pool for worker in server.status()["workers"] for pool in worker["pools"]]
    cache = sum((p["blocks"]["total"] - p["blocks"]["free"]) * p["block_bytes"] for p in pools)
    print(f"Idle: {used / IDLE_SECONDS:.1%} of a core, for {len(processes)} processes")
    print(f"PSS: {pss / 2**20:.0f} MiB, of which {cache / 2**20:.0f} MiB are cache blocks in use")


def first_token(server: Server, length: int) -> float:
    prompt = random.choices(range(100, 49000), k=length)
    start = time.perf_counter()
    server.complete(prompt, max_tokens=1)
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as empty:
        # Neither compiled kernels nor packed weights exist yet.
        env = {"EKIDEN_CACHE_DIR": empty, "NUMBA_CACHE_DIR": os.path.join(empty, "numba")}
        timed_start("First", env).stop()
        with timed_start("Warm", env) as split:
            footprint(split)
            with Server("--threads", 1, env=env) as lone:
                print("| Prompt | Lone, ms | Handed off, ms | Ratio |\n|---|---|---|---|")
                for length, turns in TURNS.items():
                    pairs = [[first_token(s, length) for s in (lone, split)] for _ in range(turns)]
                    alone, handed = (statistics.median(t) * 1000 for t in zip(*pairs, strict=True))
                    ratio = statistics.median(b / a for a, b in pairs)
                    print(f"| {length} | {alone:.0f} | {handed:.0f} | {ratio:.3f} |")


if __name__ == "__main__":
    main()
