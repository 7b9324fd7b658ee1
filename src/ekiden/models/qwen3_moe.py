"""Qwen3-MoE: Qwen3 with a mixture of experts in place of most MLPs."""

from ekiden.models import qwen2
from ekiden.models.layers import rope
from ekiden.models.layers.attention import Attention, head_dim
from ekiden.models.layers.decoder import Decoder, Module, pre_norm_decoder
from ekiden.models.layers.mlp import Expert, SparseMoE, gated_mlp, separate_experts, stacked_experts
from ekiden.models.loader.scope import Scope


def build(root: Scope) -> Decoder:
    config = root.config
    qwen2.set_defaults(config)
    config.default(num_experts=config.values.get("num_local_experts", 128), num_experts_per_tok=8)
    frequencies, window = rope.frequencies(config, head_dim(config)), qwen2.sliding_window(config)
    bias, count = config.flag("attention_bias"), config.size("num_experts", least=0)
    dense, period = config.sequence("mlp_only_layers", []), config.size("decoder_sparse_step", 1)

    def branches(layer: Scope, index: int) -> tuple[Module, Module]:
        attention = Attention(
            layer / "self_attn", frequencies, window=window, bias=bias, qk_norm=True
        )
        if count == 0 or index in dense or (index + 1) % period:
            return attention, gated_mlp(layer / "mlp")
        experts = _experts(layer / "mlp.experts", count)
        renormalize = config.flag("norm_topk_prob")
        return attention, SparseMoE(layer / "mlp", "gate.weight", experts, renormalize)

    return pre_norm_decoder(root, branches)


def _experts(scope: Scope, count: int) -> list[Expert]:
    """Published checkpoints hold each expert apart. transformers stacks them, and may save so."""
    width = scope.config.size("moe_intermediate_size")
    if scope.has("gate_up_proj"):
        return stacked_experts(scope, "gate_up_proj", "down_proj", count, width)
    return separate_experts(scope, count, width)
