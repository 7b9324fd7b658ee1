"""The matrix product of a mixture of experts, with the routing left on the device."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_COLUMNS = 64


def multiply(x: Tensor, weights: Tensor, order: Tensor, bounds: Tensor, few: bool) -> Tensor:
    """One row per (token, expert) choice. Expert e has order[bounds[e] : bounds[e + 1]].

    `x` has a row for each choice, or for each run of neighbouring ones.
    """
    experts, width, in_features = weights.shape
    out, single = x.new_empty((len(order), width)), x.dtype == torch.float32
    _multiply[triton.cdiv(width, _COLUMNS), experts](
        *(out, x, x.stride(0), weights, order, bounds, len(order) // len(x), width, in_features),
        *(16 if few or single else 64, _COLUMNS, 32 if single else 64),
        WIDEN=x.is_cpu,  # the interpreter cannot multiply bfloat16
    )
    return out


@triton.jit
def _multiply(
    out: tl.tensor,
    x: tl.tensor,
    x_stride: tl.tensor,
    weights: tl.tensor,
    order: tl.tensor,
    bounds: tl.tensor,
    SHARED: tl.constexpr,
    WIDTH: tl.constexpr,
    IN_FEATURES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
    WIDEN: tl.constexpr,
) -> None:
    column, expert = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.program_id(1)
    panel = weights + (expert.to(tl.int64) * WIDTH + column)[None, :] * IN_FEATURES
    stop = tl.load(bounds + expert + 1)
    for start in range(tl.load(bounds + expert), stop, ROWS):
        place = start + tl.arange(0, ROWS)
        choice = tl.load(order + place, place < stop, 0).to(tl.int64)[:, None]
        real, wanted = (place < stop)[:, None], (column < WIDTH)[None, :]
        rows = x + choice // SHARED * x_stride
        sums = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
        for first in range(0, IN_FEATURES, STEP):
            i = first + tl.arange(0, STEP)
            left = tl.load(rows + i[None, :], real & (i < IN_FEATURES)[None, :], 0.0)
            right = tl.load(panel + i[:, None], wanted & (i < IN_FEATURES)[:, None], 0.0)
            if WIDEN:
                left, right = left.to(tl.float32), right.to(tl.float32)
            sums = tl.dot(left, right, sums, input_precision="ieee")
        tl.store(out + choice * WIDTH + column[None, :], sums, real & wanted)
