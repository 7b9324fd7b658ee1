"""Gated MLPs, alone or as a mixture of experts."""

from collections.abc import Sequence
from dataclasses import dataclass

from ekiden.backends.interface import Backend, Tensor
from ekiden.backends.weights import Activation, Linear, Weight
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


@dataclass(frozen=True)
class GatedMLP:
    """down(activation(gate x) * up x)"""

    gate_up: Linear
    down: Linear

    def __call__(self, ops: Backend, x: Tensor) -> Tensor:
        return ops.linear(ops.linear(x, self.gate_up), self.down)


def gated_mlp(scope: Scope, bias: bool = False, setting: str = "hidden_act") -> GatedMLP:
    width = scope.config.size("intermediate_size")
    activation = _ACTIVATIONS[scope.config.choice(setting, _ACTIVATIONS, "silu")]
    gate_up = scope.linear(scope.hidden, bias, activation, gate_proj=width, up_proj=width)
    return GatedMLP(gate_up, scope.linear(width, bias, down_proj=scope.hidden))


def stacked_experts(scope: Scope, first: str, second: str, count: int, width: int) -> list[Expert]:
    """Read experts that are saved as [expert, gate then up, hidden] and [expert, hidden, width]."""
    gate_ups = scope.weight(first, count, 2 * width, scope.hidden).unstack()
    downs = scope.weight(second, count, scope.hidden, width).unstack()
    pairs = zip(gate_ups, downs, strict=True)
    return [(both.rows(0, width), both.rows(width, 2 * width), down) for both, down in pairs]


def separate_experts(scope: Scope, count: int, width: int) -> list[Expert]:
    return [
        (
            scope.weight(f"{index}.gate_proj.weight", width, scope.hidden),
            scope.weight(f"{index}.up_proj.weight", width, scope.hidden),
            scope.weight(f"{index}.down_proj.weight", scope.hidden, width),
        )
        for index in range(count)
    ]


class SparseMoE:
    def __init__(
        self, scope: Scope, router: str, experts: Sequence[Expert], renormalize: bool
    ) -> None:
        require_silu(scope)
        self.renormalize = renormalize
        self.top_k = scope.config.size("num_experts_per_tok")
        if self.top_k > len(experts):
            scope.config.reject("num_experts_per_tok", "at most the number of experts")
        count = len(experts)
        self.router = scope.linear_from("router", [scope.weight(router, count, scope.hidden)])
        gate_ups = [part for gate, up, _ in experts for part in (gate, up)]
        self.gate_up = scope.linear_from("experts.gate_up", gate_ups, None, "silu", count)
        downs = [down for _, _, down in experts]
        self.down = scope.linear_from("experts.down", downs, num_experts=count)

    def __call__(self, ops: Backend, x: Tensor) -> Tensor:
        logits = ops.linear(x, self.router)
        return ops.fused_moe(x, logits, self.gate_up, self.down, self.top_k, self.renormalize)
