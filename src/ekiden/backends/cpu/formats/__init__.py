"""The CPU's weight formats. A new one is a `WeightFormat`, its kernels, and an entry here."""

from ekiden.backends.cpu.formats.base import WeightFormat
from ekiden.backends.cpu.formats.dense import Dense
from ekiden.backends.cpu.formats.int8 import Int8

FORMATS: dict[str, WeightFormat] = {
    "float32": Dense("float32"),
    "float16": Dense("float16"),
    "bfloat16": Dense("bfloat16"),
    "int8": Int8(),
}
