"""Quantized weights, in the one form onto which every file format is mapped.

A row of weights is cut into blocks, and a block into groups. A stored code stands for

    scale * group_scale * (code - zero) - min * group_min

with one scale and min for each block, and one small integer of each for each group. A `Scheme` says
which of these a format has. Back ends pack blocks as they like, and change no value.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ekiden.backends.weights import Weight

ScaleType = Literal["float16", "bfloat16", "float32", "e8m0"]

# MXFP4's values, doubled so that they are integers. Its scales are halved to match.
FP4_VALUES = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
FP4_ZERO = 12  # added to them where codes must not be negative


@dataclass(frozen=True)
class Scheme:
    # An int is the bits in an unsigned code. An "fp4" code indexes FP4_VALUES. "fp8" is E4M3.
    codes: Literal[4, 5, 6, 8, "fp4", "fp8"]
    block: Literal[32, 128, 256]
    scale_type: ScaleType  # holds each scale and min exactly. "e8m0" is 2 ** (byte - 128)
    zero: int = 0  # 128 for 8 bits
    group: Literal[16, 32] | None = None  # with None, there are no group scales or group mins
    # With a "zero_point", a block's min is its scale times that integer.
    offset: Literal["min", "zero_point"] | None = None

    @property
    def name(self) -> str:
        fields = (self.codes, self.block, self.scale_type, self.zero, self.group, self.offset)
        return "q" + "-".join(str(field or 0) for field in fields)

    @classmethod
    def named(cls, name: str) -> "Scheme":
        fields: list[Any] = [int(word) if word.isdigit() else word for word in name[1:].split("-")]
        codes, block, scale_type, zero, group, offset = fields
        return cls(codes, block, scale_type, zero, group or None, offset or None)

    @property
    def block_dtype(self) -> np.dtype[Any]:
        """One block, unpacked. All zeros stand for weights of zero."""
        fields: list[Any] = [("codes", "u1", (self.block,)), ("scale", "f4")]
        if self.offset:
            fields.append((self.offset, "f4" if self.offset == "min" else "i1"))
        if self.group:
            names = ["group_scales", "group_mins"] if self.offset else ["group_scales"]
            fields += [(name, "i1", (self.block // self.group,)) for name in names]
        return np.dtype(fields)

    def new_blocks(self, rows: int, in_features: int) -> NDArray[Any]:
        return np.zeros((rows, -(-in_features // self.block)), self.block_dtype)

    def dequantize(self, blocks: NDArray[Any]) -> NDArray[Any]:
        """[rows, blocks] to [rows, inputs], with any padding."""
        values = self._code_values()[blocks["codes"]]
        values = values.reshape(*blocks.shape, -1, self.group or self.block)
        scales = blocks["scale"][..., None]
        values *= (scales * blocks["group_scales"] if self.group else scales)[..., None]
        if self.offset == "zero_point":
            values -= (scales * blocks["zero_point"][..., None])[..., None]
        elif self.offset:
            mins = blocks["min"][..., None]
            values -= (mins * blocks["group_mins"] if self.group else mins)[..., None]
        return np.asarray(values.reshape(len(blocks), -1))

    def _code_values(self) -> NDArray[Any]:
        if self.codes == "fp4":
            return np.array(FP4_VALUES, np.float32)
        codes = np.arange(256, dtype=np.uint16)
        if self.codes == "fp8":  # as a float16, whose exponent's bias is greater by 8
            halves = ((codes & 0x80) << 8 | (codes & 0x7F) << 7).view(np.float16)
            return halves.astype(np.float32) * np.float32(256)
        return codes.astype(np.float32) - np.float32(self.zero)


Q4_0 = Scheme(4, 32, "float16", zero=8)
Q4_1 = Scheme(4, 32, "float16", offset="min")
Q5_0 = Scheme(5, 32, "float16", zero=16)
Q5_1 = Scheme(5, 32, "float16", offset="min")
Q8_0 = Scheme(8, 32, "float16", zero=128)
Q4_K = Scheme(4, 256, "float16", group=32, offset="min")
Q5_K = Scheme(5, 256, "float16", group=32, offset="min")
Q6_K = Scheme(6, 256, "float16", zero=32, group=16)
MXFP4 = Scheme("fp4", 32, "e8m0")
FP8 = Scheme("fp8", 128, "float32")


class QuantizedWeight(Weight):
    """An [outputs, inputs] matrix. Its `dtype` is its scheme's name."""

    scheme: Scheme

    @abstractmethod
    def bits(self) -> NDArray[Any]:
        """Bytes that determine the values, for digests and comparisons. Any layout will do."""

    @abstractmethod
    def blocks(self) -> NDArray[Any]:
        """[rows, blocks] of `scheme.block_dtype`. Codes beyond the last input are ignored."""

    def input_order(self) -> NDArray[Any] | None:
        """Column i of the blocks multiplies input order[i], as with GPTQ's act-order."""
        return None

    def floats(self) -> NDArray[Any]:
        values = self.scheme.dequantize(self.blocks())[:, : self.shape[1]]
        order = self.input_order()
        return values if order is None else values[:, np.argsort(order)]
