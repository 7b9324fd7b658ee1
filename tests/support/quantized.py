"""Quantized weights of any scheme, with random codes and no file."""

from dataclasses import dataclass, replace

import numpy as np

from ekiden.backends import quantized
from ekiden.backends.quantized import QuantizedWeight, Scheme

# Between them, they have every width of code, type of scale and kind of offset.
SCHEMES = {
    "Q4_K": quantized.Q4_K,
    "Q6_K": quantized.Q6_K,
    "Q5_1": quantized.Q5_1,
    "Q8_0": quantized.Q8_0,
    "MXFP4": quantized.MXFP4,
    "AWQ": Scheme(4, 128, "bfloat16", offset="zero_point"),
    "W8": Scheme(8, 128, "float32", zero=128, offset="zero_point"),
}


@dataclass(frozen=True)
class RandomWeight(QuantizedWeight):
    scheme: Scheme
    shape: tuple
    seed: int = 0
    order_seed: int | None = None
    first_row: int = 0
    extreme: bool = False  # every code is the least or the greatest, by row

    @property
    def dtype(self):
        return self.scheme.name

    def rows(self, start, stop):
        shape = (min(stop, self.shape[0]) - start, self.shape[1])
        return replace(self, shape=shape, first_row=self.first_row + start)

    def bits(self):
        return self.blocks().view(np.uint8)

    def input_order(self):
        if self.order_seed is None:
            return None
        return np.random.default_rng(self.order_seed).permutation(self.shape[1])

    def blocks(self):
        scheme = self.scheme
        blocks = scheme.new_blocks(self.first_row + self.shape[0], self.shape[1])
        count = {"fp4": 16, "fp8": 256}.get(scheme.codes) or 2**scheme.codes
        for index, name in enumerate(blocks.dtype.names):
            rng, shape = np.random.default_rng([self.seed, index]), blocks[name].shape
            if name == "codes":
                blocks[name] = (rng.random(shape) * count).astype(np.uint8)
            elif name in ("scale", "min"):
                mantissas = (
                    1 if scheme.scale_type == "e8m0" else np.rint(rng.normal(size=shape) * 8)
                )
                exponents = np.random.default_rng(index).random(shape) * 3 // 1
                blocks[name] = mantissas * 2.0 ** (exponents - 11)
            else:
                blocks[name] = (rng.random(shape) * 256 - 128) // 1
        if self.extreme:
            blocks["codes"][0::2], blocks["codes"][1::2] = 0, count - 1
        return blocks[self.first_row :]
