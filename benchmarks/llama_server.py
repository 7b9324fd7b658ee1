"""One engine against llama-server, over HTTP and in turns.

python -m benchmarks.llama_server path/to/llama-server model-f16.gguf
python -m benchmarks.llama_server path/to/llama-server model-q8_0.gguf --quantization int8
python -m benchmarks.llama_server path/to/llama-server q4_k_m.gguf --model q4_k_m.gguf

Flags that are not listed here go to `ekiden serve`.
"""

import argparse
import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import httpx
import psutil

from ekiden.bench.client import BenchClient
from ekiden.bench.report import as_table, measure
from ekiden.bench.workloads import WORKLOADS
from ekiden.cluster.resources import usable_cores
from ekiden.config.options import DEFAULT_MODEL
from tests.support.servers import Server, free_port, wait_for

# The (slots, context) that suit each workload: llama-server divides its context among its slots.
SIZES = {
    "decode": (16, 16384),
    "prefill": (16, 16384),
    "batch": (16, 16384),
    "long": (1, 8192),
    "interference": (5, 24576),
}
VOCAB_SIZE = 30000


@contextmanager
def llama_server(program: str, gguf: str, threads: int, slots: int, context: int) -> Iterator[str]:
    port = free_port()
    url = f"http://127.0.0.1:{port}"

    def healthy() -> bool:
        assert process.poll() is None, f"{program} exited"
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/health", trust_env=False).is_success
        return False

    flags = {"-m": gguf, "--port": port, "-t": threads, "-np": slots, "-c": context}
    words = [str(word) for pair in flags.items() for word in pair]
    command = [program, "--host", "127.0.0.1", "--offline", *words]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(healthy, "llama-server's start", seconds=120)
            yield url
        finally:
            process.kill()


def memory_mib(pid: int) -> float:
    """The proportional set size of a process and its descendants."""
    root = psutil.Process(pid)
    return sum(p.memory_full_info().pss for p in (root, *root.children(recursive=True))) / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("program")
    parser.add_argument("gguf")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--workload", action="append", choices=SIZES)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--threads", type=int, default=usable_cores(), help="for each server")
    arguments, flags = parser.parse_known_args()
    # Greedy answers to random prompts repeat themselves, so speculation would flatter the kernels.
    flags = ["--no-enable-speculation", "--device", "cpu", "--threads", arguments.threads, *flags]
    program = os.path.realpath(arguments.program)
    with Server(*flags, model=arguments.model) as ours:
        print(f"A is Ekiden, B is llama-server. Medians of {arguments.turns} turns.")
        with llama_server(program, arguments.gguf, arguments.threads, 1, 256) as theirs:
            for url in (ours.url, theirs):
                BenchClient(url, None, None, VOCAB_SIZE).complete(32, 8)
            (peer,) = (p for p in psutil.Process().children() if p.exe() == program)
            sizes = (f"{memory_mib(pid):,.0f}" for pid in (ours.process.pid, peer.pid))
            print("Memory after one short request, with the least KV cache, MiB:", *sizes)
        for name in arguments.workload or ["decode", "prefill", "batch", "long"]:
            with llama_server(program, arguments.gguf, arguments.threads, *SIZES[name]) as theirs:
                clients = [BenchClient(url, None, None, VOCAB_SIZE) for url in (ours.url, theirs)]
                report = measure(clients, {name: WORKLOADS[name]}, arguments.turns, lambda _: None)
            print(*as_table(report).splitlines()[4:], sep="\n", flush=True)


if __name__ == "__main__":
    main()
