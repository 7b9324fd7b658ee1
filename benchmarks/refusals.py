"""How quickly input past a limit is refused, and what hard schemas cost a running stream.

    python benchmarks/refusals.py

It starts a server with the default model. On Linux, the front end's data is capped at 256 MiB
above what it has when idle.
"""

import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import httpx
import psutil

HEADROOM_BYTES = 256 * 2**20
ROUTE = "/v1/completions"


def body(**fields: object) -> bytes:
    return json.dumps({"prompt": "Hi", "max_tokens": 1} | fields, separators=",:").encode()


def with_schema(text: bytes) -> bytes:
    return body(structured_outputs={"json": "SCHEMA"}).replace(b'"SCHEMA"', text)


def nested(levels: int) -> bytes:
    return with_schema(b'{"items":' * levels + b"{}" + b"}" * levels)


def hard_schema(number: int) -> bytes:
    """Each level doubles the alternatives, so the compiler runs into its limits."""
    parts = [{"anyOf": [{"required": [f"{k}{number}-{i}"]} for k in "ab"]} for i in range(40)]
    return with_schema(json.dumps({"allOf": parts}).encode())


CASES = {
    "a body of 64 MiB, in chunks": lambda: (b" " * 2**20 for _ in range(64)),
    "a body nested a million deep": lambda: b"[" * 10**6,
    "4 MiB of empty lists as the prompt": lambda: body(prompt=[[]] * 1_390_000),
    "130,000 empty lists as the prompt": lambda: body(prompt=[[]] * 130_000),
    "4 MiB of strings and brackets": lambda: b'""[' * 1_390_000,
    "a prompt of 4 MiB": lambda: body(prompt="word " * 830_000),
    "n = 10^9": lambda: body(n=10**9),
    "a million stop strings": lambda: body(stop=["a"] * 10**6),
    "a stop string of 4 MB": lambda: body(stop="a" * 4 * 10**6),
    "a schema 49 deep": lambda: nested(48),
    "a schema 100,000 deep": lambda: nested(100_000),
    "a schema of 4 MB": lambda: body(structured_outputs={"json": {"enum": ["a"] * 10**6}}),
}


def time_refusals(http: httpx.Client) -> None:
    for name, make in CASES.items():
        content, start = make(), time.perf_counter()
        response = http.post(ROUTE, content=content)
        message = response.json()["error"]["message"]
        print(
            f"{time.perf_counter() - start:6.3f} s  {response.status_code}  {name}: {message:.60}"
        )


def worst_gap(http: httpx.Client) -> float:
    content = body(max_tokens=200, ignore_eos=True, stream=True, seed=0)
    with http.stream("POST", ROUTE, content=content) as response:
        arrivals = [time.perf_counter() for line in response.iter_lines() if line]
    return max(later - earlier for earlier, later in pairwise(arrivals))


def time_other_stream(http: httpx.Client) -> None:
    print(f"A stream's worst gap, alone: {1000 * worst_gap(http):.0f} ms")
    with ThreadPoolExecutor() as pool:
        stream = pool.submit(worst_gap, http)
        start, number = time.perf_counter(), 0
        while not stream.done():
            message = http.post(ROUTE, content=hard_schema(number := number + 1)).text
        seconds = (time.perf_counter() - start) / number
    print(f"Beside {number} hard schemas of {seconds:.1f} s each: {1000 * stream.result():.0f} ms")
    print(f"The last one got: {message:.200}")


def main() -> None:
    command = [sys.executable, "-m", "ekiden", "serve", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(m[1] for line in server.stdout if (m := re.match(r"Ready at (\S+)", line)))
            if sys.platform == "linux":
                process = psutil.Process(server.pid)
                cap = process.memory_info().data + HEADROOM_BYTES
                process.rlimit(psutil.RLIMIT_DATA, (cap, cap))
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
                time_refusals(http)
                time_other_stream(http)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
