"""The usual arrangement of a transformer's layers, under their usual names."""

from collections.abc import Callable

from ekiden.models.layers.decoder import Decoder, DecoderLayer, Module, RMSNorm, decoder
from ekiden.models.loader.scope import Scope

_MAX_LAYERS = 4096


def layer_indices(root: Scope) -> range:
    count = root.config.size("num_hidden_layers")
    if count > _MAX_LAYERS:
        root.config.reject("num_hidden_layers", f"at most {_MAX_LAYERS}")
    return range(count)


def pre_norm_stack(
    root: Scope,
    branches: Callable[[Scope, int], tuple[Module, Module]],
    *,
    zero_centred: bool = False,
    residual_scale: float = 1.0,
) -> Decoder:
    """`branches` builds one layer's mixer and MLP. A norm comes before each."""
    eps = root.config.number("rms_norm_eps")

    def norm(scope: Scope) -> RMSNorm:
        return RMSNorm(scope, root.hidden, eps, zero_centred=zero_centred)

    blocks = []
    for index in layer_indices(root):
        layer = root / "model.layers" / index
        mixer, mlp = branches(layer, index)
        first, second = norm(layer / "input_layernorm"), norm(layer / "post_attention_layernorm")
        blocks.append(DecoderLayer([first, mixer], [second, mlp], residual_scale))
    return decoder(root, blocks, norm(root / "model.norm"))
