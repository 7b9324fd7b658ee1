"""One file for each family, by the `model_type` in its config."""

from collections.abc import Callable

from ekiden.errors import EkidenError
from ekiden.models import (
    gemma3,
    granite_hybrid,
    llama,
    mamba,
    mamba2,
    mistral,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
)
from ekiden.models.layers.decoder import Decoder
from ekiden.models.loader.config import HFConfig
from ekiden.models.loader.scope import Scope

FAMILIES: dict[str, Callable[[Scope], Decoder]] = {
    "gemma3": gemma3.build,
    "gemma3_text": gemma3.build,
    "granitemoehybrid": granite_hybrid.build,
    "llama": llama.build,
    "mamba": mamba.build,
    "mamba2": mamba2.build,
    "mistral": mistral.build,
    "qwen2": qwen2.build,
    "qwen3": qwen3.build,
    "qwen3_5": qwen3_5.build,
    "qwen3_5_text": qwen3_5.build,
    "qwen3_moe": qwen3_moe.build,
}


def build_decoder(root: Scope) -> Decoder:
    config = root.config
    build = FAMILIES[config.choice("model_type", FAMILIES)]
    # A classifier has a language model's type and, if tied, all of its tensors.
    for name in HFConfig(config.values).sequence("architectures", []):
        if not str(name).endswith(("CausalLM", "ConditionalGeneration", "LMHeadModel")):
            raise EkidenError(f"The architecture {name!r:.80} does not generate text.")
    # transformers honours these two in every family.
    config.refuse("per_layer_config")
    if not HFConfig(config.values).flag("is_causal", True):
        config.reject("is_causal", "true: Ekiden does not implement bidirectional attention")
    return build(root)
