"""The recurrent parts that several families share."""

from dataclasses import dataclass

import numpy as np

from ekiden.backends.interface import Array, Backend, Tensor
from ekiden.errors import EkidenError
from ekiden.models.layers.mlp import require_silu
from ekiden.models.layers.norm import RMSNorm
from ekiden.models.loader.scope import Scope


def decay_rates(scope: Scope, *shape: int) -> Array:
    return np.asarray(-np.exp(scope.floats("A_log", *shape).astype(np.float64)))


class CausalConv1d:
    """A short causal convolution in each channel, then SiLU."""

    def __init__(self, scope: Scope, channels: int, kernel_size: int, bias: bool) -> None:
        require_silu(scope)
        self.weight = scope.floats("weight", channels, 1, kernel_size)[:, 0].T
        self.bias = scope.floats("bias", channels) if bias else np.zeros(channels)
        self.cache = scope.conv_cache(channels, kernel_size)

    def __call__(self, ops: Backend, x: Tensor) -> Tensor:
        return ops.causal_conv1d(x, self.weight, self.bias, self.cache)


@dataclass(frozen=True)
class Mamba2Shape:
    heads: int
    head_dim: int
    state_size: int
    groups: int
    kernel_size: int
    bias: bool
    conv_bias: bool
    eps: float


class Mamba2Mixer:
    def __init__(self, scope: Scope, shape: Mamba2Shape) -> None:
        heads, groups = shape.heads, shape.groups
        if heads % groups:
            raise EkidenError(f"config.json has {heads} Mamba heads in {groups} unequal groups.")
        inner, shared = heads * shape.head_dim, groups * shape.state_size
        mixed = inner + 2 * shared
        self.widths, self.mixed_widths = (inner, mixed, heads), (inner, shared, shared)
        self.in_proj = scope.linear(scope.hidden, shape.bias, in_proj=sum(self.widths))
        self.conv1d = CausalConv1d(scope / "conv1d", mixed, shape.kernel_size, shape.conv_bias)
        self.dt_bias = scope.floats("dt_bias", heads)
        self.dt_limits = scope.config.interval("time_step_limit")
        self.a, self.d = decay_rates(scope, heads), scope.floats("D", heads)
        self.cache = scope.ssm_cache(heads, shape.head_dim, shape.state_size)
        self.norm = RMSNorm(scope / "norm", inner, shape.eps, groups=groups)
        self.out_proj = scope.linear(inner, shape.bias, out_proj=scope.hidden)

    def __call__(self, ops: Backend, x: Tensor) -> Tensor:
        gate, mixed, dt = ops.split(ops.linear(x, self.in_proj), *self.widths)
        x, b, c = ops.split(self.conv1d(ops, mixed), *self.mixed_widths)
        dt = ops.softplus(dt, self.dt_bias, *self.dt_limits)
        y = ops.mamba2_scan(x, dt, self.a, b, c, self.d, self.cache)
        return ops.linear(self.norm(ops, ops.gate(y, gate, "silu")), self.out_proj)
