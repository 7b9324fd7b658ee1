"""Where a step's time goes, against what the machine allows: python -m benchmarks.floors [MODEL]

A floor is the longer of two times: the weights and cache read once at the measured bandwidth, and
the multiplications done at the measured peak. Each turn measures both beside the step, and every
figure is the best of its turns. The peak is that of floats. Integer products count as a half or a
quarter, since one instruction does twice or four times as many.
"""

import argparse
import copy
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numba import njit

from benchmarks.steps import SEQUENCES, Timer
from ekiden.backends.cpu import constants, memory
from ekiden.backends.cpu.formats.blocks import Blocks
from ekiden.backends.cpu.graph import GraphReplayer
from ekiden.backends.cpu.jit import _host, kernel_address
from ekiden.backends.cpu.kernels import simd as v
from ekiden.backends.cpu.kernels.dot_products import Avx2, instructions_for
from ekiden.cluster.resources import usable_cores
from ekiden.config.options import DEFAULT_MODEL
from ekiden.models.loader.hub import fetch
from ekiden.models.model import Model

# (sequences, start, tokens)
STEPS = {
    "decode": (1, 96, 1),
    "decode, 4 at once": (4, 96, 1),
    "decode, 16 at once": (16, 64, 1),
    "prefill": (1, 0, 512),
    "prefill at 2,048": (1, 1904, 288),
    "decode at 4,096": (1, 4096, 1),
}
STREAMED_BYTES = 2**30  # beyond a server's last-level cache
ROUNDS = 10**7
FEATURES = _host()[2]
CHAINS = 12 if "+avx512f" in FEATURES else 6  # as many as the registers hold


@njit(nogil=True)
def stream(words):
    start, quarter, total = np.int64(words.ctypes.data), len(words) // 4, 0
    for i in range(0, quarter, 8):  # one word of each cache line; several runs at once are faster
        for run in range(4):
            v.prefetch(start + 8 * (run * quarter + i) + 1024)
            total += words[run * quarter + i]
    return total


@njit(nogil=True)
def multiply(seed):
    a, b, c, d, e, f = (
        v.splat(seed),
        v.splat(seed + 1),
        v.splat(seed + 2),
        v.splat(seed + 3),
        v.splat(seed + 4),
        v.splat(seed + 5),
    )
    g, h, i, j, k, m = a + 6.0, b + 6.0, c + 6.0, d + 6.0, e + 6.0, f + 6.0
    for _ in range(ROUNDS):
        a, b, c = v.fma(a, 0.5, 1.0), v.fma(b, 0.5, 1.0), v.fma(c, 0.5, 1.0)
        d, e, f = v.fma(d, 0.5, 1.0), v.fma(e, 0.5, 1.0), v.fma(f, 0.5, 1.0)
        if CHAINS == 12:
            g, h, i = v.fma(g, 0.5, 1.0), v.fma(h, 0.5, 1.0), v.fma(i, 0.5, 1.0)
            j, k, m = v.fma(j, 0.5, 1.0), v.fma(k, 0.5, 1.0), v.fma(m, 0.5, 1.0)
    return v.reduce_sum(a + b + c + d + e + f + g + h + i + j + k + m)


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


class Machine:
    def __init__(self, threads: int) -> None:
        self._pool, self._threads = ThreadPoolExecutor(threads), threads
        words = memory.reserve(STREAMED_BYTES).view(np.int64)
        words.fill(1)
        self._parts = np.array_split(words, threads)
        self.bandwidth(), self.peak()

    def bandwidth(self) -> float:
        return STREAMED_BYTES / timed(lambda: list(self._pool.map(stream, self._parts)))

    def peak(self) -> float:
        seconds = timed(lambda: list(self._pool.map(multiply, [1.0] * self._threads)))
        return self._threads * ROUNDS * CHAINS * 2 * constants.LANES / seconds


def kernel_module(format) -> str:
    if isinstance(format, Blocks):
        return "quantized"
    return {"int8": "int8", "float8": "fp8"}.get(format.name, "matmul")


def products_per_lane(format) -> int:
    dot = 2 if instructions_for(FEATURES) is Avx2 else 4
    return {"int8": 2, "quantized": dot}.get(kernel_module(format), 1)


def replayers(device, threads: int) -> dict[str, GraphReplayer]:
    """The graph in three parts, each of which can be timed alone."""
    formats = {layer.format for same in device._layers.values() for layer in same}
    kernels = {
        "attention": [
            ("attention.paged_attention", device._pools[0].dtype),
            ("attention.merge_spans", "float32"),
        ],
        "products": [(f"{kernel_module(each)}.matmul", each.name) for each in formats],
    }
    kinds = {kernel_address(*kernel): kind for kind, some in kernels.items() for kernel in some}
    parts = {name: copy.copy(device._graph) for name in ("products", "attention", "small")}
    for name, graph in parts.items():
        graph.records = [
            r for r in graph.records if kinds.get(r[constants.KERNEL], "small") == name
        ]
    return {name: GraphReplayer(graph, threads) for name, graph in parts.items()}


def work(device, config: dict, sequences: int, start: int, tokens: int) -> tuple[int, int]:
    """The bytes and operations of one step of a model that has only full attention."""
    fused = [same for name, same in device._layers.items() if name != "embed_tokens"]
    layers = [layer for same in fused for layer in same]
    *weights, head = (
        each.strips * constants.STRIP * each.linear.in_features / products_per_lane(each.format)
        for each in layers
    )
    # The last MLP and the head see only the rows whose logits are wanted.
    final = sum(weights[-2:])
    products = sequences * (tokens * (sum(weights) - final) + final + head)
    pairs = sequences * tokens * (start + (tokens + 1) / 2)
    attention = 2 * pairs * config["hidden_size"] * config["num_hidden_layers"]
    cache = sequences * (start + tokens) * device._pools[0].block_bytes // 16
    return sum(layer.size_bytes for layer in layers) + cache, int(2 * (products + attention))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help="a Llama with a tied head")
    parser.add_argument("--quantization")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--short", action="store_true", help="leave out the long contexts")
    arguments = parser.parse_args()
    folder, threads = fetch(arguments.model), arguments.threads
    config = Model(folder).checkpoint.config.values
    timer = Timer(folder, threads, quantization=arguments.quantization)
    steps = {name: shape for name, shape in STEPS.items() if shape[1] < 1000 or not arguments.short}
    timer.step(SEQUENCES, 0, 96), timer.step(1, 0, 512 if arguments.short else 4096)
    device, machine = timer.runner._device, Machine(threads)
    parts = replayers(device, threads)
    print("| Step | ms | Products | Attention | Small | Floor, ms | Share | GB/s | GFLOP/s |")
    for name, shape in steps.items():
        size, operations = work(device, config, *shape)
        repeats = range(1 if shape[2] > 1 else 8)
        seen = defaultdict(list)
        for _ in range(arguments.turns):
            seen["bandwidth"].append(machine.bandwidth())
            seen["peak"].append(machine.peak())
            seen["step"] += [timer.step(*shape) for _ in repeats]
            for part, replayer in parts.items():
                seen[part] += map(timed, [replayer.replay] * len(repeats))
        # The best of each, since a neighbour on the machine can only slow either down.
        step, *split = (min(seen[key]) for key in ("step", *parts))
        bandwidth, peak = max(seen["bandwidth"]), max(seen["peak"])
        floor = max(size / bandwidth, operations / peak)
        times = " | ".join(f"{1000 * seconds:.2f}" for seconds in (step, *split, floor))
        limits = f"{bandwidth / 1e9:.0f} | {peak / 1e9:.0f}"
        print(f"| {name} | {times} | {floor / step:.0%} | {limits} |")


if __name__ == "__main__":
    main()
