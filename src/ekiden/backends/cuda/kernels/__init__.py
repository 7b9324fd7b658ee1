"""Triton kernels, each beside the function that launches it.

Launchers take [rows, columns] tensors of any float type whose columns are adjacent. They choose
grids from shapes alone, never from values, so a CUDA graph can replay them. Arguments that change
from pass to pass are not specialised on, so nothing compiles after start-up.
"""

import os

# Triton's versions differ in their default, and some warn if it is left to them.
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
