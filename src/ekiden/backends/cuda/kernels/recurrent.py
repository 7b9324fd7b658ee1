"""The convolution and the scans, with state laid out as `backends.blocks` describes."""

from typing import Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

from ekiden.backends.cuda.batch import Batch
from ekiden.backends.cuda.pools import Share, locate
from ekiden.backends.kv_layout import CONVOLUTION_CHANNELS, PANEL

_CONVOLUTION_ROWS = 8
_STATE_VALUES = 2048  # that one program of a scan keeps in registers


def convolve(x: Tensor, taps: Tensor, bias: Tensor, batch: Batch, share: Share) -> Tensor:
    out, width = x.new_empty(x.shape, dtype=torch.float32), x.shape[1]
    _convolve[len(batch.slices), triton.cdiv(width, CONVOLUTION_CHANNELS)](
        *(out, x, x.stride(0), taps, bias, batch.slices, *locate(share, batch)),
        *(width, len(taps), triton.next_power_of_2(len(taps))),
        *(CONVOLUTION_CHANNELS, _CONVOLUTION_ROWS),
    )
    return out


@triton.jit
def _convolve(
    out: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    slices: tl.tensor,
    cells: tl.tensor,
    block_values: tl.tensor,
    origins: tl.tensor,
    entries: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    HISTORY: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    piece, panel = tl.program_id(0), tl.program_id(1)
    first, count = tl.load(slices + piece * 3).to(tl.int64), tl.load(slices + piece * 3 + 1)
    if count == 0:
        return
    earliest = -tl.load(slices + piece * 3 + 2)
    i = tl.arange(0, CHANNELS)[None, :]
    channel = panel * CHANNELS + i
    real = channel < WIDTH
    state = cells + tl.load(entries + tl.load(origins + piece)).to(tl.int64) * block_values
    state += panel * (TAPS - 1) * CHANNELS
    # Input t of the slice, where a negative t reaches back into the state.
    new, old = x + first * x_stride + channel, state + (TAPS - 1) * CHANNELS + i
    for start in range(0, count, ROWS):
        row = (start + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        inside = (row < count) & real
        y = tl.full((ROWS, CHANNELS), 0.0, tl.float32) + tl.load(bias + channel, real, 0.0)
        for tap in tl.static_range(TAPS):
            t = row + (tap - TAPS + 1)
            value = tl.load(new + t * x_stride, inside & (t >= 0), 0.0).to(tl.float32)
            value += tl.load(old + t * CHANNELS, inside & (t < 0) & (t >= earliest), 0.0)
            y += value * tl.load(taps + tap * WIDTH + channel, real, 0.0)
        tl.store(out + (first + row) * WIDTH + channel, y / (1.0 + tl.exp(-y)), inside)

    age = tl.arange(0, HISTORY)[:, None]
    at, kept = (count + age - (TAPS - 1)).to(tl.int64), age < TAPS - 1
    last = tl.load(new + at * x_stride, kept & real & (at >= 0), 0.0).to(tl.float32)
    last += tl.load(old + at * CHANNELS, kept & real & (at < 0) & (at >= earliest), 0.0)
    tl.debug_barrier()  # every thread has read the old state before any overwrites it
    tl.store(state + age * CHANNELS + i, last, kept)


def scan(
    rule: Literal["selective", "head", "delta"],
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor,
    batch: Batch,
    share: Share,
) -> Tensor:
    """For the delta rule, (x, b, c, d) are (v, k, q, beta)."""
    out = x.new_empty(x.shape, dtype=torch.float32)
    states = triton.next_power_of_2(share.size)
    channels = max(min(_STATE_VALUES // states, triton.next_power_of_2(share.dim), 64), PANEL)
    _scan[len(batch.slices), share.heads, triton.cdiv(share.dim, channels)](
        *(out, x, x.stride(0), dt, dt.stride(0), a, b, b.stride(0), c, c.stride(0), d, d.stride(0)),
        *(batch.slices, *locate(share, batch), rule, share.heads, b.shape[1] // share.size),
        *(share.dim, share.size, PANEL, channels, states),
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
    slices: tl.tensor,
    cells: tl.tensor,
    block_values: tl.tensor,
    origins: tl.tensor,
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
    piece, head = tl.program_id(0), tl.program_id(1)
    first, count = tl.load(slices + piece * 3).to(tl.int64), tl.load(slices + piece * 3 + 1)
    if count == 0:
        return
    i, n = tl.program_id(2) * CHANNELS + tl.arange(0, CHANNELS), tl.arange(0, STATES)
    real, held = i < DIM, n < SIZE
    inside = held[:, None] & real[None, :]
    PANELS: tl.constexpr = (DIM + PANEL - 1) // PANEL
    origin = cells + tl.load(entries + tl.load(origins + piece)).to(tl.int64) * block_values
    at = origin + ((head * PANELS + i // PANEL) * (SIZE * PANEL) + i % PANEL)[None, :]
    at += (n * PANEL)[:, None]
    state = tl.where(tl.load(slices + piece * 3 + 2) > 0, tl.load(at, inside, 0.0), 0.0)

    column, shared = head * DIM + i, head // (HEADS // GROUPS) * SIZE + n
    if RULE == "selective":
        rate = tl.load(a + n[:, None] * DIM + i[None, :], inside, 0.0)
        skip = tl.load(d + i, real, 0.0)
    else:
        rate = tl.load(a + head)
    if RULE == "head":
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
    # A panel's padding is written too, so that a block holds nothing of its last user's.
    tl.store(at, state, held[:, None] & (i < PANELS * PANEL)[None, :])
