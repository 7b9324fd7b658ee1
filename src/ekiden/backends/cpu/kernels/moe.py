"""Mixtures of experts: rows are sorted by expert, go through `matmul`, and are summed back."""

import math

from ekiden.backends.cpu.constants import BAND_ROWS, LANES
from ekiden.backends.cpu.kernels.rowwise import task_rows
from ekiden.backends.cpu.kernels.simd import (
    Count,
    Floats,
    Ints,
    address,
    as_ints,
    fma,
    load,
    splat,
    store,
)


def topk_softmax(
    task: int,
    scratch: Floats,
    rows: Count,
    weights: Floats,
    weights_stride: int,
    router_logits: Floats,
    logits_stride: int,
    chosen: Ints,
    experts: int,
    top_k: int,
    renormalize: int,
) -> None:
    """Pick each row's best experts, ties by index, and their softmax weights."""
    for row in task_rows(task, rows):
        own = router_logits + row * logits_stride
        for expert in range(experts):
            scratch[expert] = 0.0  # 1 once taken
        for rank in range(top_k):
            best = -1
            for expert in range(experts):
                if scratch[expert] == 0.0 and (best < 0 or own[expert] > own[best]):
                    best = expert
            chosen[row * top_k + rank], scratch[best] = best, 1.0
        peak, mass = float(own[chosen[row * top_k]]), 0.0
        for expert in range(experts):
            if scratch[expert] == 1.0 or not renormalize:
                mass += math.exp(own[expert] - peak)
        for rank in range(top_k):
            logit = own[chosen[row * top_k + rank]]
            weights[row * weights_stride + rank] = math.exp(logit - peak) / mass


def sort(
    task: int,
    scratch: Floats,
    rows: Count,
    chosen: Ints,
    counts: Ints,
    bands: Ints,
    sources: Ints,
    places: Ints,
    experts: int,
    top_k: int,
) -> None:
    """A counting sort. Choice c goes to row places[c], and row r is a copy of row sources[r]."""
    cursors = as_ints(address(scratch))
    for expert in range(experts):
        cursors[expert] = 0
    for choice in range(rows * top_k):
        cursors[chosen[choice]] += 1
    start = band = 0
    for expert in range(experts):
        stop = start + cursors[expert]
        for first in range(start, stop, BAND_ROWS):
            entry = bands + 3 * band
            entry[0], entry[1], entry[2] = first, min(BAND_ROWS, stop - first), expert
            band += 1
        cursors[expert], start = start, stop
    for choice in range(rows * top_k):
        place = cursors[chosen[choice]]
        cursors[chosen[choice]] += 1
        places[choice], sources[place] = place, choice // top_k
    counts[0], counts[1] = rows * top_k, band


def combine(
    task: int,
    scratch: Floats,
    rows: Count,
    out: Floats,
    out_stride: int,
    y: Floats,
    y_stride: int,
    weights: Floats,
    weights_stride: int,
    places: Ints,
    width: int,
    top_k: int,
) -> None:
    for row in task_rows(task, rows):
        for i in range(0, width, LANES):
            mixed = splat(0.0)
            for rank in range(top_k):
                value = load(y + (places[row * top_k + rank] * y_stride + i))
                mixed = fma(value, weights[row * weights_stride + rank], mixed)
            store(out + (row * out_stride + i), mixed)
