"""Call the sampler's kernels on NumPy arrays, on the calling thread."""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import SupportsFloat

from ekiden.backends.cpu.constants import ARGUMENTS
from ekiden.backends.cpu.jit import kernel_address
from ekiden.backends.interface import Array

_Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
_NAMES = ("softmax.weights", "top_p.histogram", "top_p.find_between", "top_p.compact")


@functools.cache
def load_kernels() -> dict[str, Callable[..., None]]:
    """Call it before serving: the first time on a machine, it compiles them."""
    return {name: _Entry(kernel_address(name)) for name in _NAMES}


def run_kernel(name: str, outputs: tuple[Array, ...], row: Array, *scalars: SupportsFloat) -> None:
    """`row` is contiguous float32."""
    words = [0] * ARGUMENTS + [array.ctypes.data for array in (*outputs, row)] + [len(row)]
    record = struct.pack(f"{len(words)}q{len(scalars)}d", *words, *scalars)
    load_kernels()[name](record, 0, 1, None)
