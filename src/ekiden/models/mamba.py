"""Mamba: a selective state space in every layer, and no attention."""

import math
from collections.abc import Callable

from ekiden.backends.interface import Tensor
from ekiden.models.layers.decoder import Decoder, DecoderLayer, Module, RMSNorm, decoder
from ekiden.models.layers.recurrent import CausalConv1d, decay_rates
from ekiden.models.layers.stack import layer_indices
from ekiden.models.loader.scope import Scope


class Mixer:
    def __init__(self, scope: Scope) -> None:
        config, hidden = scope.config, scope.hidden
        inner, size = int(config.number("expand", 2) * hidden), config.size("state_size", 16)
        automatic = config.values.get("time_step_rank", "auto") == "auto"
        rank = math.ceil(hidden / 16) if automatic else config.size("time_step_rank")
        bias, kernel_size = config.flag("use_bias"), config.size("conv_kernel", 4)
        self.ops = ops = scope.ops
        self.inner, self.widths = inner, (rank, size, size)
        self.input = scope.linear(hidden, bias, in_proj=2 * inner)
        self.convolution = CausalConv1d(
            scope / "conv1d", inner, kernel_size, config.flag("use_conv_bias", True)
        )
        self.selection = scope.linear(inner, x_proj=sum(self.widths))
        self.dt, self.dt_bias = (
            scope.linear(rank, dt_proj=inner),
            scope.parameter("dt_proj.bias", inner),
        )
        self.a, self.d = (
            ops.parameter(decay_rates(scope, inner, size).T),
            scope.parameter("D", inner),
        )
        self.cache = ops.ssm_cache(1, inner, size)
        self.output = scope.linear(inner, bias, out_proj=hidden)

    def __call__(self, x: Tensor) -> Tensor:
        ops = self.ops
        x, gate = ops.split(ops.linear(x, self.input), self.inner, self.inner)
        x = self.convolution(x)
        dt, b, c = ops.split(ops.linear(x, self.selection), *self.widths)
        dt = ops.softplus(ops.linear(dt, self.dt), self.dt_bias, 0.0, math.inf)
        y = ops.selective_scan(x, dt, self.a, b, c, self.d, self.cache)
        return ops.linear(ops.gate(y, gate, "silu"), self.output)


def build(root: Scope) -> Decoder:
    root.config.default(tie_word_embeddings=True)
    return backbone(root, Mixer)


def backbone(root: Scope, mixer: Callable[[Scope], Module]) -> Decoder:
    eps = root.config.number("layer_norm_epsilon", 1e-5)
    layers = [root / "backbone.layers" / index for index in layer_indices(root)]
    blocks = [
        DecoderLayer([RMSNorm(at / "norm", root.hidden, eps), mixer(at / "mixer")]) for at in layers
    ]
    table = "backbone.embedding.weight"  # the original release's spelling
    table = table if root.has(table) else "backbone.embeddings.weight"
    norm = RMSNorm(root / "backbone.norm_f", root.hidden, eps)
    return decoder(root, blocks, norm, table, positional=False)
