"""Arrays that a thread uses again and again. A fresh large one costs a fault for every page."""

import threading

import numpy as np

from ekiden.backends.interface import Array

_arrays = threading.local()


def scratch(name: str, size: int, dtype: type[np.generic]) -> Array:
    """Uninitialized, and valid until this thread asks for the same name again."""
    array: Array | None = getattr(_arrays, name, None)
    if array is None or len(array) < size:
        array = np.empty(size, dtype)
        setattr(_arrays, name, array)
    return array[:size]
