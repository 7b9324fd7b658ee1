"""Gated MLPs, alone or as a mixture of experts."""

from collections.abc import Sequence

import numpy as np

from ekiden.backends.interface import Activation, Backend, Matrix, Tensor, Weight
from ekiden.models.layers.decoder import Module
from ekiden.models.loader.scope import Scope

Expert = tuple[Weight, Weight, Weight]  # gate, up, down

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


def require_silu(scope: Scope) -> None:
    scope.config.choice("hidden_act", ("silu", "swish"), "silu")


def two_linears(ops: Backend, first: Matrix, second: Matrix) -> Module:
    return lambda x: ops.linear(ops.linear(x, first), second)


def gated_mlp(scope: Scope, bias: bool = False, setting: str = "hidden_act") -> Module:
    """down(activation(gate x) * up x)"""
    width, names = scope.config.size("intermediate_size"), ("gate_proj", "up_proj")
    activation = _ACTIVATIONS[scope.config.choice(setting, _ACTIVATIONS, "silu")]
    gate, up = (scope.weight(f"{name}.weight", width, scope.hidden) for name in names)
    biases = np.stack([scope.floats(f"{name}.bias", width) for name in names]) if bias else None
    gated = scope.ops.gated_matrix(gate, up, activation, biases)
    return two_linears(scope.ops, gated, scope.linear(width, bias, down_proj=scope.hidden))


def stacked_experts(scope: Scope, first: str, second: str, count: int, width: int) -> list[Expert]:
    """Read experts that are saved as [expert, gate then up, hidden] and [expert, hidden, width]."""
    gate_ups = scope.weight(first, count, 2 * width, scope.hidden).unstack()
    downs = scope.weight(second, count, scope.hidden, width).unstack()
    pairs = zip(gate_ups, downs, strict=True)
    return [(both.rows(0, width), both.rows(width, 2 * width), down) for both, down in pairs]


class SparseMoE:
    def __init__(
        self, scope: Scope, router: str, experts: Sequence[Expert], renormalize: bool
    ) -> None:
        require_silu(scope)
        self.ops, self.renormalize = scope.ops, renormalize
        self.top_k = scope.config.size("num_experts_per_tok")
        if self.top_k > len(experts):
            scope.config.reject("num_experts_per_tok", "at most the number of experts")
        self.router = scope.ops.matrix([scope.weight(router, len(experts), scope.hidden)])
        self.experts = scope.ops.experts(experts)

    def __call__(self, x: Tensor) -> Tensor:
        router_logits = self.ops.linear(x, self.router)
        return self.ops.fused_moe(x, router_logits, self.experts, self.top_k, self.renormalize)
