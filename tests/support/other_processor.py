"""As a program, runs the kernels on 128-bit vectors, in the tiles that this host does not use."""

import hashlib
from unittest import mock

from llvmlite import binding

from ekiden.backends.cpu import jit
from tests.support import tiny_models
from tests.support.runner_harness import RunnerHarness, random_tokens


def digests():
    """Of the scores of one sequence, in chunks that fill every tile and cross a span."""
    found = []
    for quantization in (None, "int8"):
        harness = RunnerHarness(tiny_models.cached("llama"), quantization=quantization)
        sequence = harness.sequence(random_tokens(300))
        for count in (1, 2, 3, 4, 5, 6, 260, 1, 18):
            harness.run((sequence, count))
        found.append(hashlib.sha256(repr(sequence.logprobs).encode()).hexdigest())
    return found


if __name__ == "__main__":
    from ekiden.backends.cpu.kernels import simd  # noqa: F401  (Numba must see the real host)

    opposite = {"avx512f": not binding.get_host_cpu_features().get("avx512f")}
    with mock.patch.object(binding, "get_host_cpu_features", return_value=opposite):
        from ekiden.backends.cpu.kernels import tiles  # noqa: F401

    # The host is part of a compiled kernel's name in the cache, so no engine will find these.
    host = (binding.get_process_triple(), "nehalem", "")
    with mock.patch.object(jit, "_host", return_value=host):
        print(*digests())
