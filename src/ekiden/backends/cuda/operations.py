"""The `Backend` operations on tensors. None waits for the device, so a graph can capture them.

Products take and give the checkpoint's type. The residual stream, the scans and the arithmetic
inside every kernel are float32.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ekiden.backends.cuda.batch import CudaInputBatch
from ekiden.backends.cuda.kernels import attention, moe, recurrent, rowwise
from ekiden.backends.cuda.pools import CudaKVPool, CudaLayerCache
from ekiden.backends.interface import Activation, Array, Weight
from ekiden.backends.kv_layout import Caches
from ekiden.errors import EkidenError

_PIECE_VALUES = 2**24  # of a matrix held in host memory at once


@dataclass
class Matrix:
    parts: Sequence[Weight]
    bias: Tensor | None = None
    activation: Activation | None = None  # if the rows are a gate's and then an up's
    values: Tensor = field(default_factory=lambda: torch.empty(0))

    def load(self, dtype: torch.dtype, device: torch.device) -> None:
        in_features, row = self.parts[0].shape[1], 0
        rows, step = sum(part.shape[0] for part in self.parts), _PIECE_VALUES // in_features + 1
        self.values = torch.empty((rows, in_features), dtype=dtype, device=device)
        for part in self.parts:
            for start in range(0, part.shape[0], step):
                bits = torch.from_numpy(part.rows(start, start + step).bits().view(np.uint8))
                self.values[row : row + len(bits)] = bits.view(getattr(torch, part.dtype))
                row += len(bits)


class CudaOperations(Caches[CudaKVPool]):
    def __init__(self, block_size: int, dtype: str, device: torch.device, programs: int) -> None:
        """It takes about `programs` instances of a kernel to fill the device."""
        super().__init__(CudaKVPool, block_size, dtype)
        self._dtype: torch.dtype = getattr(torch, dtype)
        self._device = device
        self._programs = programs
        self._matrices: list[Matrix] = []
        self._parameters: dict[tuple[tuple[int, ...], bytes], Tensor] = {}

    def _begin(self, batch: CudaInputBatch) -> None:
        self._batch = batch
        self._cos_sin: dict[int, Tensor] = {}

    # While a model is built.

    def matrix(self, parts: Sequence[Weight], bias: Array | None = None) -> Matrix:
        return self._declare(parts, bias)

    def gated_matrix(
        self, gate: Weight, up: Weight, activation: Activation, bias: Array | None = None
    ) -> Matrix:
        return self._declare([gate, up], bias, activation)

    def experts(self, weights: Sequence[tuple[Weight, Weight, Weight]]) -> tuple[Matrix, Matrix]:
        first = self._declare([part for expert in weights for part in expert[:2]], None)
        return first, self._declare([expert[2] for expert in weights], None)

    def parameter(self, values: Array) -> Tensor:
        """Equal constants are one tensor, which lets layers share their angles."""
        values = np.array(values, np.float32, order="C")
        key = (values.shape, values.tobytes())
        if key not in self._parameters:
            self._parameters[key] = torch.from_numpy(values).to(self._device)
        return self._parameters[key]

    def attention_cache(self, heads: int, head_dim: int, window: int | None) -> CudaLayerCache:
        if head_dim > attention.MAX_HEAD_DIM:
            raise EkidenError(
                f"This model's head_dim is {head_dim}, but a GPU takes at most "
                f"{attention.MAX_HEAD_DIM}. Use --device cpu."
            )
        return super().attention_cache(heads, head_dim, window)

    def _declare(
        self, parts: Sequence[Weight], bias: Array | None, activation: Activation | None = None
    ) -> Matrix:
        narrowed = None if bias is None else self.parameter(bias.ravel()).to(self._dtype)
        self._matrices.append(Matrix(parts, narrowed, activation))
        return self._matrices[-1]

    # In the forward pass.

    def embed(self, table: Matrix, scale: float) -> Tensor:
        return self.scale(table.values.index_select(0, self._batch.tokens), scale)

    def select_logit_rows(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._batch.logit_rows)

    def split(self, x: Tensor, *widths: int) -> Sequence[Tensor]:
        return torch.split(x, list(widths), 1)

    def linear(self, x: Tensor, matrix: Matrix) -> Tensor:
        y = functional.linear(x.to(self._dtype), matrix.values, matrix.bias)
        return y if matrix.activation is None else self._activate(y, matrix.activation)

    def fused_moe(
        self,
        x: Tensor,
        router_logits: Tensor,
        matrices: tuple[Matrix, Matrix],
        top_k: int,
        renormalize: bool,
    ) -> Tensor:
        rows, count = router_logits.shape
        # Not topk: 16-bit scores often tie, and only a stable sort then prefers the lower index.
        ranked, chosen = router_logits.float().sort(dim=1, descending=True, stable=True)
        weights = ranked[:, :top_k].softmax(1) if renormalize else ranked.softmax(1)[:, :top_k]
        expert_ids, order = chosen[:, :top_k].reshape(-1).sort(stable=True)
        bounds = torch.searchsorted(expert_ids, torch.arange(count + 1, device=x.device))

        def multiply(x: Tensor, matrix: Matrix) -> Tensor:
            stacked = matrix.values.view(count, -1, x.shape[1])
            return moe.multiply(x, stacked, order, bounds, few=self._batch.decoding)

        y = multiply(self._activate(multiply(x.to(self._dtype), matrices[0]), "silu"), matrices[1])
        return (y.view(rows, top_k, -1) * weights[:, :, None]).sum(1)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, group: int) -> Tensor:
        return rowwise.rms_norm(x, weight, eps, group, self._dtype)

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        return torch.add(x.float(), y, alpha=scale)

    def gate(self, x: Tensor, by: Tensor, function: Literal["silu", "sigmoid"]) -> Tensor:
        return rowwise.gate(x, by, function, torch.float32)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x.float() if factor == 1 else x.float() * factor

    def soft_cap(self, x: Tensor, limit: float) -> Tensor:
        return (x.float() / limit).tanh_().mul_(limit)

    def softplus(self, x: Tensor, bias: Tensor, least: float, greatest: float) -> Tensor:
        return functional.softplus(x + bias).clamp_(least, greatest)

    def rope(self, x: Tensor, frequencies: Tensor, head_dim: int) -> Tensor:
        if id(frequencies) not in self._cos_sin:
            angles = self._batch.positions[:, None] * frequencies
            self._cos_sin[id(frequencies)] = torch.cat([angles.cos(), angles.sin()], 1)
        return rowwise.rope(x, self._cos_sin[id(frequencies)], head_dim)

    def paged_attention(
        self, q: Tensor, k: Tensor, v: Tensor, cache: CudaLayerCache, scale: float
    ) -> Tensor:
        attention.write_kv(k, v, self._batch, cache)
        return attention.paged_attention(q, self._batch, cache, scale, self._dtype, self._programs)

    def causal_conv1d(
        self, x: Tensor, weight: Tensor, bias: Tensor, cache: CudaLayerCache
    ) -> Tensor:
        return recurrent.causal_conv1d(x, weight, bias, self._batch, cache)

    def selective_scan(
        self,
        x: Tensor,
        dt: Tensor,
        a: Tensor,
        b: Tensor,
        c: Tensor,
        d: Tensor,
        cache: CudaLayerCache,
    ) -> Tensor:
        return recurrent.scan("selective", x, dt, a, b, c, d, self._batch, cache)

    def mamba2_scan(
        self,
        x: Tensor,
        dt: Tensor,
        a: Tensor,
        b: Tensor,
        c: Tensor,
        d: Tensor,
        cache: CudaLayerCache,
    ) -> Tensor:
        return recurrent.scan("mamba2", x, dt, a, b, c, d, self._batch, cache)

    def gated_delta_rule(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dt: Tensor,
        a: Tensor,
        beta: Tensor,
        cache: CudaLayerCache,
    ) -> Tensor:
        return recurrent.scan("delta", v, dt, a, k, q, beta, self._batch, cache)

    def _activate(self, both: Tensor, activation: Activation) -> Tensor:
        gate, up = both.chunk(2, 1)
        return rowwise.gate(up, gate, activation, self._dtype)
