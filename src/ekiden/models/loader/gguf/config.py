"""The config.json that a GGUF file's metadata stands for, for each of llama.cpp's architectures.

Where the converter drops a setting, the value here is the one that llama.cpp assumes.
"""

from collections.abc import Callable
from typing import Any

from ekiden.models.loader.gguf.header import Header
from ekiden.models.loader.gguf.weights import FLOAT_TYPES, make_weight

Config = dict[str, Any]

ROPE_FACTORS = "rope_freqs.weight"

_MAX_LAYERS = 4096
_GEMMA_27B_LAYERS = 62


def derive_config(header: Header) -> Config:
    kind = header.get("general.type", str, "model")
    name = header.get("general.architecture", str)
    if kind == "adapter":
        raise header.error("is an adapter, not a model. Merge it into its base model first.")
    if kind == "mmproj" or name == "clip":
        raise header.error("is a multimodal projector (mmproj). Give the language model's file.")
    if name not in _ARCHITECTURES:
        raise header.error(
            f"has the architecture {name!r:.60}, which Ekiden does not implement. "
            f"It supports {', '.join(sorted(_ARCHITECTURES))}."
        )
    if not header.get("{arch}.attention.causal", bool, True):
        raise header.error("has bidirectional attention, so it does not generate text.")
    if "token_embd.weight" not in header.tensors:
        raise header.error("has no token_embd.weight, so it is not a whole model.")
    shared = {
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "hidden_size": _size(header, "embedding_length"),
        "num_hidden_layers": _layers(header),
        "tie_word_embeddings": "output.weight" not in header.tensors,
    }
    return shared | _ARCHITECTURES[name](header)


def _size(header: Header, key: str, default: int | None = None) -> int:
    value = header.get("{arch}." + key, int, default)
    if value < 1 and value != default:
        raise header.error(f"has unusable metadata: {key} is {value}.")
    return value


def _number(header: Header, key: str, default: float | None = None) -> float:
    return header.get("{arch}." + key, float, default)


def _layers(header: Header) -> int:
    """Without those for multi-token prediction, which come last."""
    count = _size(header, "block_count") - _size(header, "nextn_predict_layers", 0)
    if not 0 < count <= _MAX_LAYERS:
        raise header.error(f"has unusable metadata: it claims {count} layers.")
    return count


def _per_layer(header: Header, key: str) -> list[int]:
    """For a key that has either one value or one for each layer."""
    key = "{arch}." + key
    if isinstance(header.value(key), list):
        return header.get_list(key, int, _size(header, "block_count"))
    return [header.get(key, int)] * _layers(header)


def _any_layer_has(header: Header, name: str) -> bool:
    return any(f"blk.{index}.{name}" in header.tensors for index in range(_layers(header)))


def _rope(header: Header, theta: float = 10000.0) -> Config:
    rope: Config = {"rope_theta": _number(header, "rope.freq_base", theta)}
    kind = header.get("{arch}.rope.scaling.type", str, "linear")
    factor = _number(header, "rope.scaling.factor", _number(header, "rope.scale_linear", 0.0))
    if kind not in ("none", "linear"):
        raise header.error(f"scales its RoPE with {kind!r:.60}, which Ekiden does not implement.")
    if kind == "linear" and factor:
        rope |= {"rope_type": "linear", "factor": factor}
    if factors := header.tensors.get(ROPE_FACTORS):  # Llama 3's scaling, already evaluated
        if factors.type not in FLOAT_TYPES:
            raise header.error(f"stores {ROPE_FACTORS} as {factors.type.name}, not as floats.")
        rope["frequency_factors"] = make_weight(factors).floats().ravel().tolist()
    return rope


def _attention(header: Header, partial_rope: bool = False) -> Config:
    heads = max(*_per_layer(header, "attention.head_count"), 1)
    grouped = header.value("{arch}.attention.head_count_kv") is not None
    dim = _size(header, "attention.key_length", _size(header, "embedding_length") // heads)
    rotated = _size(header, "rope.dimension_count", dim)
    if not dim or (rotated != dim and not partial_rope):
        raise header.error(
            f"rotates {rotated} of each head's {dim} columns, "
            "which Ekiden does not implement for this architecture."
        )
    kv_heads = max(_per_layer(header, "attention.head_count_kv")) if grouped else heads
    return {
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": dim,
        "attention_bias": _any_layer_has(header, "attn_output.bias"),
        "intermediate_size": max(_per_layer(header, "feed_forward_length")),
        "max_position_embeddings": _size(header, "context_length"),
        "rms_norm_eps": _number(header, "attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(header),
    }


def _llama(header: Header) -> Config:
    """Mistral too, whose sliding window the converter drops."""
    if _size(header, "expert_count", 0):
        raise header.error("is a Llama with experts (Mixtral), which Ekiden does not implement.")
    return _attention(header) | {
        "model_type": "llama",
        "attention_bias": _any_layer_has(header, "attn_q.bias"),
        "mlp_bias": _any_layer_has(header, "ffn_down.bias"),
    }


def _qwen3_moe(header: Header) -> Config:
    return _attention(header) | {
        "model_type": "qwen3_moe",
        "num_experts": _size(header, "expert_count"),
        "num_experts_per_tok": _size(header, "expert_used_count"),
        "moe_intermediate_size": _size(header, "expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _gemma3(header: Header) -> Config:
    config, window = _attention(header), _size(header, "attention.sliding_window", 0)
    key, layers = "{arch}.attention.sliding_window_pattern", _layers(header)
    if isinstance(header.value(key), list):
        sliding = header.get_list(key, bool, layers)
    else:
        period = _size(header, "attention.sliding_window_pattern", 6)
        sliding = [(index + 1) % period > 0 for index in range(layers)]
    scalar = config["head_dim"]
    if layers == _GEMMA_27B_LAYERS:
        scalar = _size(header, "embedding_length") // config["num_attention_heads"]
    return config | {
        "model_type": "gemma3_text",
        "sliding_window": window,
        "layer_types": ["sliding_attention" if window and s else "full_attention" for s in sliding],
        "query_pre_attn_scalar": scalar,
        "final_logit_softcapping": _number(header, "final_logit_softcapping", 0.0) or None,
        "rope_parameters": {
            "full_attention": _rope(header, 1e6),
            "sliding_attention": {"rope_theta": _number(header, "rope.freq_base_swa", 1e4)},
        },
    }


def _state_space(header: Header) -> Config:
    return {
        "state_size": _size(header, "ssm.state_size"),
        "conv_kernel": _size(header, "ssm.conv_kernel"),
        "use_bias": _any_layer_has(header, "ssm_in.bias"),
        "use_conv_bias": _any_layer_has(header, "ssm_conv1d.bias"),
        "layer_norm_epsilon": _number(header, "attention.layer_norm_rms_epsilon"),
    }


def _mamba(header: Header) -> Config:
    if header.get("{arch}.ssm.dt_b_c_rms", bool, False):
        raise header.error("is a FalconMamba, which Ekiden does not implement.")
    return _state_space(header) | {
        "model_type": "mamba",
        "expand": _size(header, "ssm.inner_size") / _size(header, "embedding_length"),
        "time_step_rank": _size(header, "ssm.time_step_rank"),
    }


def _mamba2(header: Header) -> Config:
    heads = _size(header, "ssm.time_step_rank")
    return _state_space(header) | {
        "model_type": "mamba2",
        "num_heads": heads,
        "head_dim": _size(header, "ssm.inner_size") // heads,
        "n_groups": _size(header, "ssm.group_count"),
    }


def _granite_hybrid(header: Header) -> Config:
    config, mamba, experts = _attention(header), _mamba2(header), _size(header, "expert_count", 0)
    kv_heads = _per_layer(header, "attention.head_count_kv")
    rotary = header.get("{arch}.rope.scaling.finetuned", bool, True)  # llama.cpp's switch for RoPE
    width = _size(header, "expert_shared_feed_forward_length", config["intermediate_size"])
    return config | {
        "model_type": "granitemoehybrid",
        "layer_types": ["attention" if heads else "mamba" for heads in kv_heads],
        "position_embedding_type": "rope" if rotary else "nope",
        "num_local_experts": experts,
        "num_experts_per_tok": _size(header, "expert_used_count") if experts else None,
        "shared_intermediate_size": width,
        "attention_multiplier": _number(header, "attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": _number(header, "embedding_scale", 1.0),
        "residual_multiplier": _number(header, "residual_scale", 1.0),
        "logits_scaling": _number(header, "logit_scale", 1.0),
        "mamba_expand": _size(header, "ssm.inner_size") // _size(header, "embedding_length"),
        "mamba_n_heads": mamba["num_heads"],
        "mamba_n_groups": mamba["n_groups"],
        "mamba_d_state": mamba["state_size"],
        "mamba_d_conv": mamba["conv_kernel"],
        "mamba_proj_bias": mamba["use_bias"],
        "mamba_conv_bias": mamba["use_conv_bias"],
    }


def _qwen3_5(header: Header) -> Config:
    config, heads = _attention(header, partial_rope=True), _size(header, "ssm.time_step_rank")
    linear = [f"blk.{index}.ssm_a" in header.tensors for index in range(_layers(header))]
    return config | {
        "model_type": "qwen3_5_text",
        "layer_types": ["linear_attention" if each else "full_attention" for each in linear],
        "partial_rotary_factor": _size(header, "rope.dimension_count") / config["head_dim"],
        "linear_conv_kernel_dim": _size(header, "ssm.conv_kernel"),
        "linear_num_key_heads": _size(header, "ssm.group_count"),
        "linear_key_head_dim": _size(header, "ssm.state_size"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": _size(header, "ssm.inner_size") // heads,
    }


_ARCHITECTURES: dict[str, Callable[[Header], Config]] = {
    "gemma3": _gemma3,
    "granitehybrid": _granite_hybrid,
    "llama": _llama,
    "mamba": _mamba,
    "mamba2": _mamba2,
    "qwen2": lambda header: _attention(header) | {"model_type": "qwen2"},
    "qwen3": lambda header: _attention(header) | {"model_type": "qwen3"},
    "qwen35": _qwen3_5,
    "qwen3moe": _qwen3_moe,
}
