"""The CPU's weight formats. A new one is a `WeightFormat`, its kernels, and an entry here."""

from ekiden.backends.cpu.formats.base import WeightFormat
from ekiden.backends.cpu.formats.blocks import Blocks
from ekiden.backends.cpu.formats.dense import Dense
from ekiden.backends.cpu.formats.fp8 import Fp8
from ekiden.backends.cpu.formats.int8 import Int8
from ekiden.backends.cpu.formats.rounded import Int4, Int8Blocks
from ekiden.backends.quantized import FP8, Scheme
from ekiden.backends.weights import Linear

FORMATS: dict[str, WeightFormat] = {
    "float32": Dense("float32"),
    "float16": Dense("float16"),
    "bfloat16": Dense("bfloat16"),
    "int8": Int8(),
    "int4": Int4(),
    "int8_blocks": Int8Blocks(),
    FP8.name: Fp8(),
}


def format_of(linear: Linear) -> WeightFormat:
    name = linear.format or linear.stored_dtype
    return FORMATS.get(name) or Blocks(Scheme.named(name))
