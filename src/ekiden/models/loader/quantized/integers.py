"""What the integer formats share: their settings, and the scheme that those lead to."""

from dataclasses import dataclass
from typing import Literal, cast

from ekiden.backends.quantized import ScaleType, Scheme
from ekiden.backends.weights import FileWeight
from ekiden.models.loader.config import HFConfig


@dataclass(frozen=True)
class IntegerSettings:
    bits: Literal[4, 8]
    group_size: int | None  # None is a whole row
    symmetric: bool

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def midpoint(self) -> int:
        """The unsigned code of a signed 0."""
        return 1 << (self.bits - 1)

    def groups(self, inputs: int) -> int:
        return -(-inputs // (self.group_size or inputs))

    def scheme(self, scales: FileWeight) -> Scheme:
        return Scheme(
            self.bits,
            32 if (self.group_size or 0) % 128 else 128,
            cast(ScaleType, scales.dtype),
            zero=self.midpoint,
            offset=None if self.symmetric else "zero_point",
        )


def read_bits(config: HFConfig, name: str) -> Literal[4, 8]:
    bits = config.values.get(name)
    if bits not in (4, 8):
        config.reject(name, "4 or 8: Ekiden implements no other quantized integers")
    return 4 if bits == 4 else 8


def read_group_size(config: HFConfig, default: int | None = None) -> int | None:
    size = config.size("group_size", default, least=-1)
    if size == -1:
        return None
    if size == 0 or size % 32:
        config.reject("group_size", "a multiple of 32, or -1 for whole rows")
    return size
