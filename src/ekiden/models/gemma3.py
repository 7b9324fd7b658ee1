"""Gemma 3's text model: sliding and full attention, with a norm on both sides of each branch."""

from dataclasses import replace

from ekiden.backends.interface import Array
from ekiden.models.layers import rope
from ekiden.models.layers.attention import Attention, head_dim
from ekiden.models.layers.decoder import Decoder, DecoderLayer, decoder, layer_indices
from ekiden.models.layers.mlp import gated_mlp
from ekiden.models.layers.norm import RMSNorm
from ekiden.models.loader.config import HFConfig
from ekiden.models.loader.scope import Scope

_KINDS = ("full_attention", "sliding_attention")
_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "query_pre_attn_scalar": 256,
    "rms_norm_eps": 1e-6,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def build(root: Scope) -> Decoder:
    config = root.config
    config.default(**_DEFAULTS)
    config.refuse("attn_logit_softcapping", "use_bidirectional_attention")
    period = HFConfig(config.values).size("sliding_window_pattern", 6)
    kinds = config.layer_types(_KINDS, [_KINDS[(i + 1) % period > 0] for i in layer_indices(root)])
    frequencies = {kind: _frequencies(config, kind) for kind in _KINDS}

    def norm(scope: Scope) -> RMSNorm:
        return RMSNorm(scope, root.hidden, config.number("rms_norm_eps"), zero_centred=True)

    def decoder_layer(layer: Scope, kind: str) -> DecoderLayer:
        attention = Attention(
            layer / "self_attn",
            frequencies[kind],
            window=config.size("sliding_window") if kind == "sliding_attention" else None,
            scale=config.number("query_pre_attn_scalar") ** -0.5,
            bias=config.flag("attention_bias"),
            qk_norm=True,
            zero_centred=True,
        )
        mlp = gated_mlp(layer / "mlp", setting="hidden_activation")
        names = ("input", "post_attention", "pre_feedforward", "post_feedforward")
        norms = [norm(layer / f"{name}_layernorm") for name in names]
        return DecoderLayer([norms[0], attention, norms[1]], [norms[2], mlp, norms[3]])

    layers = [
        decoder_layer(root.layer("model.layers", index), kind) for index, kind in enumerate(kinds)
    ]
    capped = config.has("final_logit_softcapping")
    return replace(
        decoder(root, layers, norm(root / "model.norm")),
        embedding_scale=root.hidden**0.5,
        logit_soft_cap=config.number("final_logit_softcapping") if capped else None,
    )


def _frequencies(config: HFConfig, kind: str) -> Array:
    if kind == "full_attention":
        theta, scaling = config.values.get("rope_theta", 1e6), config.mapping("rope_scaling")
    else:
        theta, scaling = config.values.get("rope_local_base_freq", 1e4), {}
    own = HFConfig(config.mapping("rope_parameters")).mapping(kind)
    return rope.frequencies(config, head_dim(config), {"rope_theta": theta} | own | scaling, kind)
