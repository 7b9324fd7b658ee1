"""Mistral: Llama with an optional sliding window in every layer."""

from ekiden.models.layers import rope
from ekiden.models.layers.attention import Attention, head_dim
from ekiden.models.layers.decoder import Decoder, Module, pre_norm_decoder
from ekiden.models.layers.mlp import gated_mlp
from ekiden.models.loader.scope import Scope


def build(root: Scope) -> Decoder:
    config = root.config
    config.default(rms_norm_eps=1e-6, max_position_embeddings=131072)
    config.default(num_key_value_heads=8, sliding_window=4096)
    config.refuse("layer_types")  # Ministral's alternating windows
    frequencies = rope.frequencies(config, head_dim(config))
    window = config.size("sliding_window") if config.has("sliding_window") else None

    def branches(layer: Scope, index: int) -> tuple[Module, Module]:
        return Attention(layer / "self_attn", frequencies, window=window), gated_mlp(layer / "mlp")

    return pre_norm_decoder(root, branches)
