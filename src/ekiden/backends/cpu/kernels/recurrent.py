"""The convolution and the scans, strictly token by token, so that chunking changes nothing.

`chunks` holds (first row, rows, start position) for each sequence. A scan's state is laid out
[head][16 channels][state size][16]: one task's state stays in the first-level cache throughout.
"""

from ekiden.backends.cpu.constants import LANES
from ekiden.backends.cpu.kernels.activations import exp, sigmoid
from ekiden.backends.cpu.kernels.simd import (
    Floats,
    Ints,
    as_ints,
    fma,
    inline,
    keep,
    load,
    splat,
    store,
    store_some,
)
from ekiden.backends.kv_layout import CONV_CHANNELS


@inline
def _task_state(
    task: int,
    chunks: Ints,
    tables: Ints,
    cache_data: Floats,
    block_values: int,
    tasks: int,
    size: int,
) -> tuple[range, Floats]:
    """Return a task's rows and its `size` floats of state, cleared if the sequence is new."""
    chunk = chunks + task // tasks * 3
    state = cache_data + (as_ints(tables[task // tasks])[0] * block_values + task % tasks * size)
    if chunk[2] == 0:
        for i in range(0, size, LANES):
            store(state + i, 0.0)
    return range(chunk[0], chunk[0] + chunk[1]), state


def causal_conv1d(
    task: int,
    scratch: Floats,
    out: Floats,
    out_stride: int,
    x: Floats,
    x_stride: int,
    weights: Floats,
    bias: Floats,
    chunks: Ints,
    tables: Ints,
    cache_data: Floats,
    block_values: int,
    width: int,
    kernel_size: int,
) -> None:
    """The state is the last kernel_size - 1 inputs, oldest first."""
    tasks = (width + CONV_CHANNELS - 1) // CONV_CHANNELS
    size = (kernel_size - 1) * CONV_CHANNELS
    rows, state = _task_state(task, chunks, tables, cache_data, block_values, tasks, size)
    first = task % tasks * CONV_CHANNELS
    for row in rows:
        for i in range(first, min(first + CONV_CHANNELS, width), LANES):
            value = keep(load(x + (row * x_stride + i)), 0, width - i, 0.0)
            y = fma(value, load(weights + ((kernel_size - 1) * width + i)), load(bias + i))
            for tap in range(kernel_size - 2, -1, -1):
                slot = state + (tap * CONV_CHANNELS + i - first)
                older = load(slot)
                store(slot, value)
                value = older
                y = fma(value, load(weights + (tap * width + i)), y)
            store(out + (row * out_stride + i), y * sigmoid(y))


def selective_scan(
    task: int,
    scratch: Floats,
    out: Floats,
    out_stride: int,
    x: Floats,
    x_stride: int,
    dt: Floats,
    dt_stride: int,
    b: Floats,
    b_stride: int,
    c: Floats,
    c_stride: int,
    a: Floats,
    d: Floats,
    chunks: Ints,
    tables: Ints,
    cache_data: Floats,
    block_values: int,
    width: int,
    size: int,
) -> None:
    tasks = (width + LANES - 1) // LANES
    rows, state = _task_state(task, chunks, tables, cache_data, block_values, tasks, size * LANES)
    i = task % tasks * LANES
    for row in rows:
        value = keep(load(x + (row * x_stride + i)), 0, width - i, 0.0)
        step = keep(load(dt + (row * dt_stride + i)), 0, width - i, 0.0)
        push, y = value * step, value * load(d + i)
        for n in range(size):
            decay = exp(step * load(a + (n * width + i)))
            s = fma(load(state + n * LANES), decay, push * b[row * b_stride + n])
            store(state + n * LANES, s)
            y = fma(s, c[row * c_stride + n], y)
        store(out + (row * out_stride + i), y)


@inline
def _advance(state: Floats, decay: Floats, push: Floats, b: Floats, c: Floats, size: int) -> Floats:
    """S = decay S + b push, and return c S. Two running sums hide the adder's latency."""
    y, other = splat(0.0), splat(0.0)
    for n in range(size):
        s = fma(load(state + n * LANES), decay, push * b[n])
        store(state + n * LANES, s)
        y, other = other, fma(s, c[n], y)
    return y + other


def mamba2_scan(
    task: int,
    scratch: Floats,
    out: Floats,
    out_stride: int,
    x: Floats,
    x_stride: int,
    dt: Floats,
    dt_stride: int,
    b: Floats,
    b_stride: int,
    c: Floats,
    c_stride: int,
    a: Floats,
    d: Floats,
    chunks: Ints,
    tables: Ints,
    cache_data: Floats,
    block_values: int,
    heads: int,
    dim: int,
    size: int,
    groups: int,
) -> None:
    parts = (dim + LANES - 1) // LANES
    rows, state = _task_state(
        task, chunks, tables, cache_data, block_values, heads * parts, size * LANES
    )
    head, i = task // parts % heads, task % parts * LANES
    column, shared = head * dim + i, head // (heads // groups) * size
    for row in rows:
        value = keep(load(x + (row * x_stride + column)), 0, dim - i, 0.0)
        step = splat(dt[row * dt_stride + head])
        into, back = b + (row * b_stride + shared), c + (row * c_stride + shared)
        y = _advance(state, exp(step * a[head]), value * step, into, back, size)
        store_some(out + (row * out_stride + column), fma(value, d[head], y), dim - i)


def gated_delta_rule(
    task: int,
    scratch: Floats,
    out: Floats,
    out_stride: int,
    q: Floats,
    q_stride: int,
    k: Floats,
    k_stride: int,
    v: Floats,
    v_stride: int,
    dt: Floats,
    dt_stride: int,
    beta: Floats,
    beta_stride: int,
    a: Floats,
    chunks: Ints,
    tables: Ints,
    cache_data: Floats,
    block_values: int,
    heads: int,
    dim: int,
    size: int,
    groups: int,
) -> None:
    parts = (dim + LANES - 1) // LANES
    rows, state = _task_state(
        task, chunks, tables, cache_data, block_values, heads * parts, size * LANES
    )
    head, i = task // parts % heads, task % parts * LANES
    column, shared = head * dim + i, head // (heads // groups) * size
    for row in rows:
        key, query = k + (row * k_stride + shared), q + (row * q_stride + shared)
        recalled, other = splat(0.0), splat(0.0)
        for n in range(size):
            recalled, other = other, fma(load(state + n * LANES), key[n], recalled)
        decay = exp(splat(dt[row * dt_stride + head]) * a[head])
        value = keep(load(v + (row * v_stride + column)), 0, dim - i, 0.0)
        rate = sigmoid(splat(beta[row * beta_stride + head]))
        y = _advance(state, decay, (value - (recalled + other) * decay) * rate, key, query, size)
        store_some(out + (row * out_stride + column), y, dim - i)
