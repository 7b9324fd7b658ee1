"""Find the top-p set of a vocabulary's weights, sorting only those near its edge."""

import math
from dataclasses import dataclass

import numpy as np

from ekiden.backends.cpu.constants import LANES
from ekiden.backends.cpu.sampler_kernels import run_kernel
from ekiden.backends.cpu.scratch import scratch
from ekiden.backends.interface import Array

# A bin holds the floats that have the same top 16 bits. The last begins at 1, the greatest weight.
_BINS = 0x3F81
_EDGES = (np.arange(_BINS + 1, dtype=np.uint32) << 16).view(np.float32)
_ULPS = np.ldexp(1.0, (np.arange(_BINS, dtype=np.int32) >> 7) - 150)
_QUICK_TO_SORT = 256


@dataclass(frozen=True)
class Nucleus:
    weights: Array  # of its tokens, in their order
    _ends: Array
    _masks: Array

    def token(self, index: int) -> int:
        """The token whose weight is `weights[index]`."""
        vector = int(self._ends.searchsorted(index, side="right"))
        mask = int(self._masks[vector])
        lanes = [lane for lane in range(LANES) if mask >> lane & 1]
        return vector * LANES + lanes[index - int(self._ends[vector])]


def nucleus(weights: Array, top_p: float) -> Nucleus | None:
    """The fewest weights that reach `top_p` of the total, ties by index.

    `weights` are float32, and the greatest is 1. They are overwritten. None if they are NaN.
    The result is valid until the next call.
    """
    total, count = float(weights.sum()), len(weights)
    if not total > 0:
        return None
    # Weights up to this cannot together fill the part that is cut.
    least = np.nextafter(np.float32(0.5 * (1 - top_p) * total / count), np.float32(np.inf))
    target, beyond, above = top_p * total, math.inf, 0.0
    # Within these limits, float64 holds any sum of the others exactly, so order does not matter.
    exact = top_p <= 0.999 and count <= 2.5e8 * (1 - top_p)
    if exact and count > _QUICK_TO_SORT:
        least, beyond, above = _find_bin(weights, least, target)
    found = scratch("found", 1 + count, np.int64)
    run_kernel("top_p.find_between", (found,), weights, least, beyond)
    edge = found[1 : 1 + found[0]]
    weights[edge[_unneeded(weights[edge], above, target)]] = 0
    ends, masks = (scratch(name, count // LANES + 1, np.int64) for name in ("ends", "masks"))
    run_kernel("top_p.compact", (ends, masks), weights, least)
    return Nucleus(weights[: ends[-1]], ends, masks)


def _find_bin(weights: Array, least: np.float32, target: float) -> tuple[np.float32, float, float]:
    """The bounds of the bin in which a descending sum reaches `target`, and the sum above it."""
    sums, first = scratch("sums", _BINS, np.int64), int(least.view(np.uint32)) >> 16
    sums[first:] = 0
    run_kernel("top_p.histogram", (sums,), weights, least)
    totals = (sums[first:] * _ULPS[first:])[::-1].cumsum()
    passed = int(totals.searchsorted(target))
    found = _BINS - 1 - passed
    return _EDGES[found], _EDGES[found + 1], float(totals[passed - 1]) if passed else 0.0


def _unneeded(weights: Array, above: float, target: float) -> Array:
    """Which weights are left once the greatest, added to `above`, have reached `target`."""
    ranked = np.sort(weights)[::-1]
    last = min(int((above + ranked.cumsum(dtype=np.float64)).searchsorted(target)), len(ranked) - 1)
    outside = weights <= ranked[last]
    ties_needed = last + 1 - (len(weights) - np.count_nonzero(outside))
    outside[np.flatnonzero(weights == ranked[last])[:ties_needed]] = False
    return np.asarray(outside)
