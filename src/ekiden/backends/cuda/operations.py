"""The `Backend` operations on tensors. None waits for the device, so a graph can capture them.

Products take and give the checkpoint's type. The residual stream, the scans and the arithmetic
inside every kernel are float32.
"""

from collections.abc import Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from ekiden.backends.cuda.batch import CudaInputBatch
from ekiden.backends.cuda.kernels import attention, moe, recurrent, rowwise
from ekiden.backends.cuda.pools import CudaKVPool
from ekiden.backends.cuda.weights import CudaWeights
from ekiden.backends.interface import Array
from ekiden.backends.kv_layout import CacheView
from ekiden.backends.weights import Activation, Linear
from ekiden.kv_cache.model_spec import LayerCache


class CudaOperations:
    """The operations of one forward pass."""

    def __init__(
        self,
        batch: CudaInputBatch,
        weights: CudaWeights,
        views: Mapping[LayerCache, CacheView[CudaKVPool]],
        programs: int,
    ) -> None:
        """It takes about `programs` instances of a kernel to fill the device."""
        self._batch, self._views, self._programs = batch, views, programs
        self._layers, self._parameter, self._dtype = (
            weights.layers,
            weights.parameter,
            weights.dtype,
        )
        self._cos_sin: dict[int, Tensor] = {}

    def embed(self, table: Linear, scale: float) -> Tensor:
        loaded = self._layers[table.name]
        if loaded.linear.shard is not None:
            raise ValueError(f"the embedding table {table.name} is sharded")
        return self.scale(loaded.weight.index_select(0, self._batch.tokens), scale)

    def select_logit_rows(self, x: Tensor) -> Tensor:
        return x.index_select(0, self._batch.logit_rows)

    def split(self, x: Tensor, *widths: int) -> Sequence[Tensor]:
        return torch.split(x, list(widths), 1)

    def linear(self, x: Tensor, linear: Linear) -> Tensor:
        loaded = self._layers[linear.name]
        y = functional.linear(x.to(self._dtype), loaded.weight, loaded.bias)
        return self._activate(y, linear.activation)

    def fused_moe(
        self,
        x: Tensor,
        router_logits: Tensor,
        gate_up: Linear,
        down: Linear,
        top_k: int,
        renormalize: bool,
    ) -> Tensor:
        rows, count = router_logits.shape
        # Not topk: 16-bit logits often tie, and only a stable sort then prefers the lower index.
        ranked, chosen = router_logits.float().sort(dim=1, descending=True, stable=True)
        weights = ranked[:, :top_k].softmax(1) if renormalize else ranked.softmax(1)[:, :top_k]
        expert_ids, order = chosen[:, :top_k].reshape(-1).sort(stable=True)
        bounds = torch.searchsorted(expert_ids, torch.arange(count + 1, device=x.device))

        def multiply(x: Tensor, linear: Linear) -> Tensor:
            stacked = self._layers[linear.name].weight.view(count, -1, linear.in_features)
            y = moe.multiply(x, stacked, order, bounds, few=self._batch.decoding)
            return self._activate(y, linear.activation)

        y = multiply(multiply(x.to(self._dtype), gate_up), down)
        return (y.view(rows, top_k, -1) * weights[:, :, None]).sum(1)

    def rms_norm(self, x: Tensor, weight: Array, eps: float, group: int) -> Tensor:
        return rowwise.rms_norm(x, self._parameter(weight), eps, group, self._dtype)

    def add(self, x: Tensor, y: Tensor, scale: float = 1.0) -> Tensor:
        return torch.add(x.float(), y, alpha=scale)

    def gate(self, x: Tensor, by: Tensor, function: Literal["silu", "sigmoid"]) -> Tensor:
        return rowwise.gate(x, by, function, torch.float32)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x.float() if factor == 1 else x.float() * factor

    def soft_cap(self, x: Tensor, limit: float) -> Tensor:
        return (x.float() / limit).tanh_().mul_(limit)

    def softplus(self, x: Tensor, bias: Array, least: float, greatest: float) -> Tensor:
        return functional.softplus(x + self._parameter(bias)).clamp_(least, greatest)

    def rope(self, x: Tensor, frequencies: Array, head_dim: int) -> Tensor:
        if id(frequencies) not in self._cos_sin:  # computed once for the layers that share them
            angles = self._batch.positions[:, None] * self._parameter(frequencies)
            self._cos_sin[id(frequencies)] = torch.cat([angles.cos(), angles.sin()], 1)
        return rowwise.rope(x, self._cos_sin[id(frequencies)], head_dim)

    def paged_attention(
        self, q: Tensor, k: Tensor, v: Tensor, cache: LayerCache, scale: float
    ) -> Tensor:
        view = self._views[cache]
        attention.write_kv(k, v, self._batch, view)
        return attention.paged_attention(q, self._batch, view, scale, self._dtype, self._programs)

    def causal_conv1d(self, x: Tensor, weight: Array, bias: Array, cache: LayerCache) -> Tensor:
        kernel, offset = self._parameter(weight), self._parameter(bias)
        return recurrent.causal_conv1d(x, kernel, offset, self._batch, self._views[cache])

    def selective_scan(
        self, x: Tensor, dt: Tensor, a: Array, b: Tensor, c: Tensor, d: Array, cache: LayerCache
    ) -> Tensor:
        decay, skip, view = self._parameter(a), self._parameter(d), self._views[cache]
        return recurrent.scan("selective", x, dt, decay, b, c, skip, self._batch, view)

    def mamba2_scan(
        self, x: Tensor, dt: Tensor, a: Array, b: Tensor, c: Tensor, d: Array, cache: LayerCache
    ) -> Tensor:
        decay, skip, view = self._parameter(a), self._parameter(d), self._views[cache]
        return recurrent.scan("mamba2", x, dt, decay, b, c, skip, self._batch, view)

    def gated_delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, dt: Tensor, a: Array, beta: Tensor, cache: LayerCache
    ) -> Tensor:
        decay, view = self._parameter(a), self._views[cache]
        return recurrent.scan("delta", v, dt, decay, k, q, beta, self._batch, view)

    def _activate(self, y: Tensor, activation: Activation | None) -> Tensor:
        if activation is None:
            return y
        gate, up = y.chunk(2, 1)
        return rowwise.gate(up, gate, activation, self._dtype)
