"""The sampler's unnormalized softmax, in one pass over the vocabulary."""

import math
from typing import Any

from llvmlite import ir

from ekiden.backends.cpu.constants import LANES, NEGLIGIBLE_EXPONENT
from ekiden.backends.cpu.kernels.simd import (
    FLOATS,
    VECTOR,
    Floats,
    Vector,
    fma,
    inline,
    lane,
    load,
    maximum,
    power_of_two,
    primitive,
    splat,
    store,
)

# NumPy's constants for a float32 exp on x86. Its bits decide which token a seed gives.
_LOG2_E, _LN2_HIGH, _LN2_LOW = 1 / math.log(2), 6.93145752e-1, 1.42860677e-6
_P0, _P1, _P2 = 1.0, 7.257664613233124e-1, 2.4736154348955208e-1
_P3, _P4, _P5 = 5.114512081637298e-2, 6.757896990527505e-3, 5.082762527590694e-4
_Q1, _Q2 = -2.7423353904116675e-1, 2.15950937568583e-2
_ROUNDER = 1.5 * 2**23  # adding this rounds to an integer, and leaves it in the low bits
_EXPONENT_BIAS = 127.0


@primitive(VECTOR, VECTOR, VECTOR, VECTOR)
def _zero_unless_above(builder: Any, values: Any, keys: Any, limit: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", keys, limit), values, ir.Constant(FLOATS, 0.0))


@inline
def _weight(exponents: Vector) -> Vector:
    """Cody-Waite range reduction, and then a rational approximation."""
    x = maximum(NEGLIGIBLE_EXPONENT, exponents)
    rounded = x * _LOG2_E + _ROUNDER
    twos = rounded - _ROUNDER
    r = fma(twos, -_LN2_LOW, fma(twos, -_LN2_HIGH, x))
    numerator = fma(fma(fma(fma(fma(_P5, r, _P4), r, _P3), r, _P2), r, _P1), r, _P0)
    value = numerator / fma(fma(_Q2, r, _Q1), r, 1.0) * power_of_two(rounded + _EXPONENT_BIAS)
    return _zero_unless_above(value, exponents, NEGLIGIBLE_EXPONENT)


def weights(
    task: int, scratch: Floats, out: Floats, logits: Floats, count: int, peak: float, factor: float
) -> None:
    """exp((logit - peak) * factor), or 0 where that is negligible. `out` may be `logits`."""
    whole = count - count % LANES
    for start in range(0, whole, LANES):
        store(out + start, _weight((load(logits + start) - peak) * factor))
    for i in range(whole, count):
        out[i] = lane(_weight((splat(logits[i]) - peak) * factor), 0)
