"""The recurrent parts that several families share."""

from dataclasses import dataclass

import numpy as np

from ekiden.backends.interface import Array, Tensor
from ekiden.errors import EkidenError
from ekiden.models.layers.decoder import RMSNorm
from ekiden.models.layers.mlp import require_silu
from ekiden.models.loader.scope import Scope


def decay_rates(scope: Scope, *shape: int) -> Array:
    return np.asarray(-np.exp(scope.floats("A_log", *shape).astype(np.float64)))


class CausalConv1d:
    """A short causal convolution in each channel, then SiLU."""

    def __init__(self, scope: Scope, channels: int, kernel_size: int, bias: bool) -> None:
        require_silu(scope)
        self.ops = ops = scope.ops
        self.weight = ops.parameter(scope.floats("weight", channels, 1, kernel_size)[:, 0].T)
        self.bias = ops.parameter(scope.floats("bias", channels) if bias else np.zeros(channels))
        self.cache = ops.conv_cache(channels, kernel_size)

    def __call__(self, x: Tensor) -> Tensor:
        return self.ops.causal_conv1d(x, self.weight, self.bias, self.cache)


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
        self.ops = ops = scope.ops
        self.widths, self.mixed_widths = (inner, mixed, heads), (inner, shared, shared)
        self.input = scope.linear(scope.hidden, shape.bias, in_proj=sum(self.widths))
        self.convolution = CausalConv1d(scope / "conv1d", mixed, shape.kernel_size, shape.conv_bias)
        self.dt_bias = scope.parameter("dt_bias", heads)
        self.dt_limits = scope.config.interval("time_step_limit")
        self.a, self.d = ops.parameter(decay_rates(scope, heads)), scope.parameter("D", heads)
        self.cache = ops.ssm_cache(heads, shape.head_dim, shape.state_size)
        self.norm = RMSNorm(scope / "norm", inner, shape.eps, groups=groups)
        self.output = scope.linear(inner, shape.bias, out_proj=scope.hidden)

    def __call__(self, x: Tensor) -> Tensor:
        ops = self.ops
        gate, mixed, dt = ops.split(ops.linear(x, self.input), *self.widths)
        x, b, c = ops.split(self.convolution(mixed), *self.mixed_widths)
        dt = ops.softplus(dt, self.dt_bias, *self.dt_limits)
        y = ops.mamba2_scan(x, dt, self.a, b, c, self.d, self.cache)
        return ops.linear(self.norm(ops.gate(y, gate, "silu")), self.output)
