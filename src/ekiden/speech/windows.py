"""Decoding a part of the frames so that it sounds exactly as it would within the whole."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ekiden.errors import EkidenError

Frames = NDArray[Any]  # [channels or codebooks, time]
Samples = NDArray[np.float32]
Decode = Callable[[Frames], Samples]

MAX_MEASURED_CONTEXT = 64
TOLERANCE = 2e-5  # on the probe, which leaves a margin under the 1e-4 that the docs promise
_PROBE_FRAMES = 4
_PROBE_MARGIN = 16


def decode_window(
    decode: Decode, frames: Frames, span: tuple[int, int], context: tuple[int, int], hop: int
) -> Samples:
    """The context is decoded and dropped. Nothing is cross-faded."""
    (start, stop), (left, right) = span, context
    first = max(start - left, 0)
    samples = decode(frames[:, first : stop + right])[(start - first) * hop :]
    if stop == frames.shape[1]:
        return samples  # some decoders end a few samples short, as the whole does too
    if len(samples) < (stop - start) * hop:
        raise EkidenError(f"its decoder made too few samples for {stop - start} frames.")
    return samples[: (stop - start) * hop]


def probe_length(context: int) -> int:
    return 2 * (context + _PROBE_MARGIN) + _PROBE_FRAMES


class ContextProbe:
    """Compares a window in the middle of some frames with the same part of their whole audio."""

    def __init__(self, decode: Decode, frames: Frames, hop: int) -> None:
        start = (frames.shape[1] - _PROBE_FRAMES) // 2
        self._decode, self._frames, self._hop = decode, frames, hop
        self._span = (start, start + _PROBE_FRAMES)
        self._whole = decode(frames)[start * hop : (start + _PROBE_FRAMES) * hop]

    def is_enough(self, left: int, right: int) -> bool:
        try:
            part = decode_window(self._decode, self._frames, self._span, (left, right), self._hop)
        except EkidenError:
            return False
        return bool(np.abs(part - self._whole).max() <= TOLERANCE)

    def least_context(self) -> tuple[int, int] | None:
        """None if the decoder needs more than `MAX_MEASURED_CONTEXT` frames."""
        sizes = (16, 32, MAX_MEASURED_CONTEXT)
        if (most := next((n for n in sizes if self.is_enough(n, n)), None)) is None:
            return None
        right = bisect_left(range(most), True, key=lambda n: self.is_enough(most, n))
        left = bisect_left(range(most), True, key=lambda n: self.is_enough(n, right))
        return left, right
