"""The convolution and the scans, with state laid out as `backends.kv_layout` describes."""

from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from ekiden.backends.cuda.batch import CudaInputBatch
from ekiden.backends.cuda.pools import CudaCacheView, locate
from ekiden.backends.kv_layout import CONV_CHANNELS, PANEL

_CONV_ROWS = 8
_STATE_VALUES = 2048  # that one program of a scan keeps in registers


def causal_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor, batch: CudaInputBatch, cache: CudaCacheView
) -> Tensor:
    out, width = x.new_empty(x.shape, dtype=torch.float32), x.shape[1]
    _causal_conv1d[len(batch.chunks), triton.cdiv(width, CONV_CHANNELS)](
        *(out, x, x.stride(0), weight, bias, batch.chunks, *locate(cache, batch)),
        *(width, len(weight), triton.next_power_of_2(len(weight))),
        *(CONV_CHANNELS, _CONV_ROWS),
    )
    return out


@triton.jit
def _causal_conv1d(
    out: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    chunks: tl.tensor,
    cache_data: tl.tensor,
    block_values: tl.tensor,
    table_offsets: tl.tensor,
    entries: tl.tensor,
    WIDTH: tl.constexpr,
    KERNEL_SIZE: tl.constexpr,
    HISTORY: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    chunk, panel = tl.program_id(0), tl.program_id(1)
    first, count = tl.load(chunks + chunk * 3).to(tl.int64), tl.load(chunks + chunk * 3 + 1)
    if count == 0:
        return
    earliest = -tl.load(chunks + chunk * 3 + 2)
    i = tl.arange(0, CHANNELS)[None, :]
    channel = panel * CHANNELS + i
    real = channel < WIDTH
    state = (
        cache_data + tl.load(entries + tl.load(table_offsets + chunk)).to(tl.int64) * block_values
    )
    state += panel * (KERNEL_SIZE - 1) * CHANNELS
    # Input t of the chunk, where a negative t reaches back into the state.
    new, old = x + first * x_stride + channel, state + (KERNEL_SIZE - 1) * CHANNELS + i
    for start in range(0, count, ROWS):
        row = (start + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        inside = (row < count) & real
        y = tl.full((ROWS, CHANNELS), 0.0, tl.float32) + tl.load(bias + channel, real, 0.0)
        for tap in tl.static_range(KERNEL_SIZE):
            t = row + (tap - KERNEL_SIZE + 1)
            value = tl.load(new + t * x_stride, inside & (t >= 0), 0.0).to(tl.float32)
            value += tl.load(old + t * CHANNELS, inside & (t < 0) & (t >= earliest), 0.0)
            y += value * tl.load(weight + tap * WIDTH + channel, real, 0.0)
        tl.store(out + (first + row) * WIDTH + channel, y / (1.0 + tl.exp(-y)), inside)

    age = tl.arange(0, HISTORY)[:, None]
    at, kept = (count + age - (KERNEL_SIZE - 1)).to(tl.int64), age < KERNEL_SIZE - 1
    last = tl.load(new + at * x_stride, kept & real & (at >= 0), 0.0).to(tl.float32)
    last += tl.load(old + at * CHANNELS, kept & real & (at < 0) & (at >= earliest), 0.0)
    tl.debug_barrier()  # every thread has read the old state before any overwrites it
    tl.store(state + age * CHANNELS + i, last, kept)


def scan(
    rule: Literal["selective", "mamba2", "delta"],
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor,
    batch: CudaInputBatch,
    cache: CudaCacheView,
) -> Tensor:
    """For the delta rule, (x, b, c, d) are (v, k, q, beta)."""
    out = x.new_empty(x.shape, dtype=torch.float32)
    states = triton.next_power_of_2(cache.size)
    channels = max(min(_STATE_VALUES // states, triton.next_power_of_2(cache.dim), 64), PANEL)
    _scan[len(batch.chunks), cache.heads, triton.cdiv(cache.dim, channels)](
        *(out, x, x.stride(0), dt, dt.stride(0), a, b, b.stride(0), c, c.stride(0), d, d.stride(0)),
        *(batch.chunks, *locate(cache, batch), rule, cache.heads, b.shape[1] // cache.size),
        *(cache.dim, cache.size, PANEL, channels, states),
        num_warps=2,
    )
    return out


@triton.jit
def _scan(
    out: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    dt: tl.tensor,
    dt_stride: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    b_stride: tl.tensor,
    c: tl.tensor,
    c_stride: tl.tensor,
    d: tl.tensor,
    d_stride: tl.tensor,
    chunks: tl.tensor,
    cache_data: tl.tensor,
    block_values: tl.tensor,
    table_offsets: tl.tensor,
    entries: tl.tensor,
    RULE: tl.constexpr,
    HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    DIM: tl.constexpr,
    SIZE: tl.constexpr,
    PANEL: tl.constexpr,
    CHANNELS: tl.constexpr,
    STATES: tl.constexpr,
) -> None:
    """Some channels of one head, token by token, with their state in registers throughout."""
    chunk, head = tl.program_id(0), tl.program_id(1)
    first, count = tl.load(chunks + chunk * 3).to(tl.int64), tl.load(chunks + chunk * 3 + 1)
    if count == 0:
        return
    i, n = tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS), tl.arange(0, STATES)
    real, held = i < DIM, n < SIZE
    inside = held[:, None] & real[None, :]
    PANELS: tl.constexpr = (DIM + PANEL - 1) // PANEL
    origin = (
        cache_data + tl.load(entries + tl.load(table_offsets + chunk)).to(tl.int64) * block_values
    )
    at = origin + ((head * PANELS + i // PANEL) * (SIZE * PANEL) + i % PANEL)[None, :]
    at += (n * PANEL)[:, None]
    state = tl.where(tl.load(chunks + chunk * 3 + 2) > 0, tl.load(at, inside, 0.0), 0.0)

    column, shared = head * DIM + i, head // (HEADS // GROUPS) * SIZE + n
    if RULE == "selective":
        rate = tl.load(a + n[:, None] * DIM + i[None, :], inside, 0.0)
        skip = tl.load(d + i, real, 0.0)
    else:
        rate = tl.load(a + head)
    if RULE == "mamba2":
        skip = tl.load(d + head)
    for t in range(0, count):
        row = first + t
        value = tl.load(x + row * x_stride + column, real, 0.0).to(tl.float32)
        into = tl.load(b + row * b_stride + shared, held, 0.0).to(tl.float32)[:, None]
        back = tl.load(c + row * c_stride + shared, held, 0.0).to(tl.float32)[:, None]
        if RULE == "selective":
            step = tl.load(dt + row * dt_stride + i, real, 0.0).to(tl.float32)
            state *= tl.exp(step[None, :] * rate)
        else:
            step = tl.load(dt + row * dt_stride + head).to(tl.float32)
            state *= tl.exp(step * rate)
        if RULE == "delta":
            beta = tl.load(d + row * d_stride + head).to(tl.float32)
            state += into * ((value - tl.sum(state * into, 0)) / (1.0 + tl.exp(-beta)))[None, :]
            y = tl.sum(state * back, 0)
        else:
            state += into * (value * step)[None, :]
            y = tl.sum(state * back, 0) + value * skip
        tl.store(out + row * (HEADS * DIM) + column, y, real)
    tl.debug_barrier()  # several threads may hold one value, and all must have read the old one
    # A panel's padding is written too, so that a block holds no stale values.
    tl.store(at, state, held[:, None] & (i < PANELS * PANEL)[None, :])
