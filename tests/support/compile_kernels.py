"""Compile the CUDA kernels for GPUs such as `80,90`, and list the results.

It runs the real operations at real models' sizes, or else the models that further arguments name as
`dtype:folder`, with a driver that compiles each launch and stops there. The tensors have no data,
so an operation that would wait for a value fails, and so does one that mixes in a host tensor:
neither could be part of a graph.

Triton settles on its interpreter when it is imported, so this needs a process of its own.
"""

import json
import sys
from functools import partial
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from ekiden.backends.cuda.batch import BatchShape, CudaInputBatch
from ekiden.backends.cuda.operations import CudaOperations, Matrix
from ekiden.models.loader.checkpoint import Checkpoint
from ekiden.models.registry import build_model

META = torch.device("meta")
# Each pass is (rows, whether it is decoding).
AT_START = [(2048, False), (1, True), (2, True)]
LATER = [(1, False), (37, False), (128, True)]


class Driver:
    def __init__(self, capability):
        self.get_current_device = lambda: capability
        self.get_current_stream = lambda device: 0
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)


def tensor(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device=META)


def begin(ops, rows, decoding):
    for index, pool in enumerate(ops._ordered_pools()):
        pool.allocate(index, 2**16, META)
    shape = BatchShape(rows, rows, rows, rows, len(ops._pools), decoding)
    ops._begin(CudaInputBatch(shape, tensor(2**20, dtype=torch.int32)))


def attention(dtype, heads, group, dim, phases):
    ops = CudaOperations(16, dtype, META, programs=512)
    cache = ops.attention_cache(heads, dim, None)
    for rows, decoding in phases:
        begin(ops, rows, decoding)
        q, k = tensor(rows, heads * group * dim), tensor(rows, heads * dim)
        ops.paged_attention(q, k, tensor(*k.shape, dtype=getattr(torch, dtype)), cache, 0.1)


def the_rest(rows, decoding):
    ops = CudaOperations(16, "bfloat16", META, programs=512)
    narrow = partial(tensor, dtype=torch.bfloat16)
    convolution, mamba = ops.conv_cache(8192, 4), ops.ssm_cache(1, 4096, 16)
    mamba2, delta = ops.ssm_cache(64, 64, 128), ops.ssm_cache(32, 128, 128)
    begin(ops, rows, decoding)
    x = ops.select_logit_rows(ops.embed(Matrix([], values=narrow(1000, 4096)), 2.0))
    y = ops.rms_norm(ops.add(x, x), tensor(4096), 1e-6, 4096)
    ops.rope(y, tensor(64), 128)
    ops.causal_conv1d(narrow(rows, 8192), tensor(4, 8192), tensor(8192), convolution)
    small, wide, steps = narrow(rows, 16), tensor(rows, 1024), tensor(rows, 64)
    dt = ops.softplus(y, tensor(4096), 0.0, 9.0)
    ops.selective_scan(x, dt, tensor(16, 4096), small, small, tensor(4096), mamba)
    ops.mamba2_scan(x, steps, tensor(64), wide, wide, tensor(64), mamba2)
    ops.gated_delta_rule(y, y, x, steps, tensor(32), narrow(rows, 32), delta)
    experts = [Matrix([], values=narrow(128 * n, k)) for n, k in ((8192, 4096), (4096, 4096))]
    ops.soft_cap(ops.fused_moe(y, narrow(rows, 128), experts, 8, renormalize=True), 30.0)


def real_sizes(phases):
    attention("bfloat16", 8, 4, 128, phases)
    attention("bfloat16", 4, 2, 256, [phase for phase in phases if not phase[1]])
    attention("float32", 1, 4, 64, [phase for phase in phases if not phase[1]])
    for phase in phases:
        the_rest(*phase)


def whole_model(argument, phases):
    dtype, folder = argument.split(":", 1)
    ops = CudaOperations(16, dtype, META, programs=512)
    model = build_model(Checkpoint(Path(folder)), ops)
    for matrix in ops._matrices:
        matrix.load(getattr(torch, dtype), META)
    for phase in phases:
        begin(ops, *phase)
        model()


def main():
    run, compiled = triton.JITFunction.run, {}

    def compile_only(kernel, *arguments, warmup, **keywords):
        result = run(kernel, *arguments, warmup=True, **keywords)
        compiled[result.hash] = {
            "kernel": kernel.__name__,
            "capability": result.metadata.target.arch,
            "cubin_bytes": len(result.asm["cubin"]),
            "shared_bytes": result.metadata.shared,
            "tf32": "tf32" in result.asm["ptx"],
        }

    triton.JITFunction.run = compile_only
    capabilities, *models = sys.argv[1:]
    for capability in capabilities.split(","):
        triton.runtime.driver.set_active(Driver(int(capability)))
        for work in [partial(whole_model, model) for model in models] or [real_sizes]:
            work(AT_START)
            before = len(compiled)
            work(LATER)
            assert len(compiled) == before, f"a request would wait for the compiler: {work}"
    json.dump(list(compiled.values()), sys.stdout)


if __name__ == "__main__":
    main()
