"""Seeded requests against a real fleet whose workers are killed and frozen meanwhile.

python -m tests.support.chaos --requests 2000
"""

import argparse
import json
import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

from tests.support import tiny_models
from tests.support.servers import Server, wait_for

CLIENTS = 8
CACHE = ("--kv-cache-memory-bytes", "4M", "--max-model-len", 512)
FLEET = ("--prefill", 2, "--decode", 2, "--min-remote-prefill-tokens", 0)
IMPATIENCE = ("--max-num-batched-tokens", 48, "--worker-timeout-seconds", 1)


def draw_requests(count, seed):
    rng = random.Random(seed)
    systems = [[rng.randrange(49152) for _ in range(rng.randrange(80))] for _ in range(5)]
    return [
        {
            "prompt": rng.choice(systems)
            + [rng.randrange(49152) for _ in range(rng.randint(1, 99))],
            "max_tokens": rng.randint(1, 48),
            "n": rng.choice((1, 1, 1, 2)),
            "temperature": rng.choice((0, 1)),
            "seed": rng.getrandbits(32),
            "logprobs": 0,
        }
        for _ in range(count)
    ]


def stream(server, body, chunks=None):
    """Each choice's (token, log probability) pairs. With `chunks`, hang up after that many."""
    answers = {}
    extra = {"stream": True, "return_token_ids": True, "ignore_eos": True}
    with server.http.stream("POST", "/v1/completions", json=body | extra) as response:
        assert response.status_code == 200, response.read()
        for number, line in enumerate(filter(None, response.iter_lines())):
            if number == chunks or line == "data: [DONE]":
                return answers
            event = json.loads(line.removeprefix("data: "))
            assert "error" not in event, event
            for choice in event["choices"]:
                scores = (choice["logprobs"] or {}).get("token_logprobs", [])
                answers.setdefault(choice["index"], []).extend(
                    zip(choice["token_ids"], scores, strict=True)
                )
    raise AssertionError("The stream was cut off.")


def mebibytes(pid):
    with suppress(psutil.NoSuchProcess):
        return round(psutil.Process(pid).memory_info().rss / 2**20)
    return 0


def wreck(server, rng, interval, done, faults, memory):
    while not done.wait(interval):
        ours = {process.pid for process in server.descendants()}
        victims = [w["pid"] for w in server.status()["workers"] if w["pid"] in ours]
        if len(victims) < 2:
            continue
        memory.append((mebibytes(server.process.pid), max(map(mebibytes, victims))))
        pid, fault = rng.choice(victims), ("killed", "frozen")[faults.total() % 2]
        faults[fault] += 1
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
            if fault == "frozen":
                done.wait(rng.uniform(0.5, 2.5))  # shorter or longer than the worker timeout
                os.kill(pid, signal.SIGCONT)


def run(count, seed=0, interval=3.0):
    """Assert the three promises, and return what happened."""
    folder, rng = tiny_models.cached("granitemoehybrid"), random.Random(seed)
    requests = draw_requests(count, seed)
    patience = [rng.randrange(3) if rng.random() < 0.1 else None for _ in requests]
    with Server("--threads", 1, *CACHE, model=folder) as lone, ThreadPoolExecutor(CLIENTS) as pool:
        expected = list(pool.map(lambda body: stream(lone, body), requests))
    done, faults, memory = threading.Event(), Counter(), []
    with Server(*FLEET, *IMPATIENCE, *CACHE, model=folder) as server:
        started = time.monotonic()
        with ThreadPoolExecutor(CLIENTS + 1) as pool:
            wrecker = pool.submit(wreck, server, rng, interval, done, faults, memory)
            try:
                answers = list(pool.map(lambda *a: stream(server, *a), requests, patience))
            finally:
                done.set()
            wrecker.result()
        seconds = time.monotonic() - started
        awaited = [i for i, chunks in enumerate(patience) if chunks is None]
        assert [i for i in awaited if answers[i] != expected[i]] == []
        wait_for(
            lambda: all(w["healthy"] for w in server.status()["workers"]),
            server.status,
            90,
        )
        server.wait_idle()
        assert "Traceback" not in server.output, server.output
        return {
            "seconds": round(seconds),
            "exact answers": len(awaited),
            "abandoned": count - len(awaited),
            **faults,
            "failovers": server.metric("ekiden_failovers_total"),
            "front end MiB, over time": [front for front, _ in memory],
            "largest engine MiB, over time": [engine for _, engine in memory],
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print(json.dumps(run(arguments.requests, arguments.seed)))
