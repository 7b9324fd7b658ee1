"""The passes over a vocabulary's weights that are slow in NumPy."""

from typing import Any

from llvmlite import ir
from numba import float32, types

from ekiden.backends.cpu.constants import LANES
from ekiden.backends.cpu.kernels.simd import (
    I32,
    I64,
    VECTOR,
    Floats,
    Ints,
    inline,
    load,
    primitive,
)


@primitive(types.int64, None)
def _load_bits(builder: Any, pointer: Any) -> Any:
    return builder.zext(builder.load(builder.bitcast(pointer, I32.as_pointer())), I64)


@primitive(types.int64, VECTOR, VECTOR)
def _at_least(builder: Any, values: Any, least: Any) -> Any:
    """A bit for each lane."""
    mask = builder.bitcast(builder.fcmp_ordered(">=", values, least), ir.IntType(LANES))
    return builder.zext(mask, I64)


@inline
def _add(sums: Ints, weight: Floats) -> None:
    bits = _load_bits(weight)
    sums[bits >> 16] += bits & 0x7FFFFF | 0x800000


def histogram(
    task: int, scratch: Floats, sums: Ints, weights: Floats, count: int, least: float
) -> None:
    """Sum the significands of the weights that have the same top 16 bits.

    Some of the weights below `least` are left out.
    """
    whole = count - count % LANES
    for start in range(0, whole, LANES):
        if _at_least(load(weights + start), least):
            for i in range(LANES):
                _add(sums, weights + (start + i))
    for i in range(whole, count):
        _add(sums, weights + i)


def find_between(
    task: int,
    scratch: Floats,
    found: Ints,
    weights: Floats,
    count: int,
    least: float,
    beyond: float,
) -> None:
    """Write the number of weights in [least, beyond), and then their indices."""
    size, low, high = 0, float32(least), float32(beyond)
    for start in range(0, count, LANES):
        if start + LANES <= count:
            values = load(weights + start)
            if _at_least(values, low) == _at_least(values, high):
                continue
        for i in range(start, min(start + LANES, count)):
            found[1 + size] = i
            size += (weights[i] >= low) & (weights[i] < high)
    found[0] = size


def compact(
    task: int, scratch: Floats, ends: Ints, masks: Ints, weights: Floats, count: int, least: float
) -> None:
    """Move the weights of at least `least` to the front.

    For each vector, `masks` says which those were, and `ends` counts them up to its end.
    """
    size, vectors, low = 0, count // LANES, float32(least)
    for index in range(vectors):
        source = weights + index * LANES
        mask = _at_least(load(source), low)
        if mask:
            for i in range(LANES):
                weights[size] = source[i]
                size += mask >> i & 1
        ends[index], masks[index] = size, mask
    masks[vectors] = 0
    for i in range(count % LANES):
        weight = weights[vectors * LANES + i]
        if weight >= low:
            weights[size] = weight
            masks[vectors] |= 1 << i
            size += 1
    ends[vectors] = size
