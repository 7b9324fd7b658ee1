"""The formats of `--quantization int4`, which round ordinary weights into blocks at load.

Stored KV cache was computed with these very codes, so any change to them is a new format.
"""

import numpy as np

from ekiden.backends.cpu.constants import CHUNK
from ekiden.backends.cpu.formats.blocks import Blocks
from ekiden.backends.interface import Array
from ekiden.backends.quantized import Scheme
from ekiden.backends.weights import Weight

_REFITS = 2


class Int4(Blocks):
    """As Q4_K, but with 8-bit group scales and mins, and block scales that cannot underflow.

    Each group's min is a zero point times its scale, rounded, so that weights near zero stay near
    it. A free min fits the weights more closely, yet changes a model's log probabilities more.
    """

    def __init__(self) -> None:
        super().__init__(Scheme(4, 256, "bfloat16", group=CHUNK, offset="min"))

    @np.errstate(all="ignore")
    def read(self, weight: Weight) -> Array:
        blocks = self.scheme.new_blocks(*weight.shape)
        values = _padded(weight, self.scheme.block).reshape(*blocks.shape, -1, CHUNK)
        low, high = values.min(axis=-1, initial=0), values.max(axis=-1, initial=0)
        scales = (high - low) / np.float32(15)
        zeros = np.rint(-low * _reciprocal(scales))
        for _ in range(_REFITS):
            steps = _nearest(values, scales, -zeros * scales) - zeros[..., None]
            scales = _least_squares(values, steps)
        blocks["scale"], blocks["group_scales"] = _as_bytes(scales)
        scales = blocks["scale"][..., None] * blocks["group_scales"]
        blocks["min"], blocks["group_mins"] = _as_bytes(zeros * scales)
        low = -blocks["min"][..., None] * blocks["group_mins"]
        blocks["codes"] = _nearest(values, scales, low).reshape(*blocks.shape, -1)
        return blocks


class Int8Blocks(Blocks):
    """As Q8_0."""

    def __init__(self) -> None:
        super().__init__(Scheme(8, CHUNK, "bfloat16", zero=128))

    @np.errstate(all="ignore")
    def read(self, weight: Weight) -> Array:
        blocks = self.scheme.new_blocks(*weight.shape)
        blocks["scale"], codes = _as_bytes(_padded(weight, CHUNK).reshape(*blocks.shape, CHUNK))
        blocks["codes"] = codes + 128
        return blocks


def _padded(weight: Weight, multiple: int) -> Array:
    return np.pad(weight.floats(), ((0, 0), (0, -weight.shape[1] % multiple)))


def _reciprocal(values: Array) -> Array:
    return np.where(values > 1e-30, 1 / values, 0)


def _nearest(values: Array, scales: Array, low: Array) -> Array:
    codes: Array = values - low[..., None]
    codes *= _reciprocal(scales)[..., None]
    return np.rint(codes, out=codes).clip(0, 15, out=codes)


def _least_squares(values: Array, steps: Array) -> Array:
    """The scale that fits each group best, given its steps from zero."""
    scales: Array = (steps * values).sum(axis=-1) * _reciprocal((steps * steps).sum(axis=-1))
    return scales


def _as_bytes(values: Array) -> tuple[Array, Array]:
    """A bfloat16 scale for the last axis, rounded up, and multiples of it within 127."""
    exact = np.abs(values).max(axis=-1) / np.float32(127)
    scale = ((exact.view(np.uint32) + 0xFFFF) & 0xFFFF0000).view(np.float32)
    return scale, np.rint(values * _reciprocal(scale)[..., None])
