"""Each GGUF tensor under its Hugging Face name, and what the converter did to it.

`gguf.TensorNameMap` maps many names to one, so it cannot be read backwards.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import replace

from ekiden.models.loader.gguf.config import ROPE_FACTORS, Config
from ekiden.models.loader.gguf.header import Header, StoredTensor
from ekiden.models.loader.gguf.weights import (
    FLOAT_TYPES,
    Change,
    GGUFWeight,
    Reordering,
    is_readable,
    make_weight,
)

_NAME = re.compile(r"(?:blk\.(\d{1,9})\.)?(\w+)(\.weight|\.bias)?")

# A name is looked up whole, and then without its ".weight" or ".bias".
_TRANSFORMER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_QWEN3 = _TRANSFORMER | {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_MIXER = {
    "ssm_in": "in_proj",
    "ssm_conv1d": "conv1d",
    "ssm_a": "A_log",
    "ssm_d": "D",
    "ssm_out": "out_proj",
}
_MAMBA = _MIXER | {"ssm_x": "x_proj", "ssm_dt": "dt_proj"}
_MAMBA2 = _MIXER | {"ssm_dt.bias": "dt_bias", "ssm_norm": "norm"}
_DELTA_NET = _MAMBA2 | {
    "attn_qkv": "in_proj_qkv",
    "attn_gate": "in_proj_z",
    "ssm_alpha": "in_proj_a",
    "ssm_beta": "in_proj_b",
}


def _under(prefix: str, names: dict[str, str]) -> dict[str, str]:
    return {stored: f"{prefix}.{name}" for stored, name in names.items()}


def _mlp(prefix: str, suffix: str = "") -> dict[str, str]:
    return {f"ffn_{name}{suffix}": f"{prefix}.{name}_proj" for name in ("gate", "up", "down")}


_LAYER_NAMES = {
    "llama": _TRANSFORMER,
    "qwen2": _TRANSFORMER,
    "qwen3": _QWEN3,
    "qwen3_moe": {**_QWEN3, **_mlp("mlp.experts.{}", "_exps"), "ffn_gate_inp": "mlp.gate"},
    "gemma3_text": {
        **_QWEN3,
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
    "mamba": {**_under("mixer", _MAMBA), "attn_norm": "norm"},
    "mamba2": {**_under("mixer", _MAMBA2), "attn_norm": "norm"},
    "granitemoehybrid": {
        **_TRANSFORMER,
        **_under("mamba", _MAMBA2),
        **_mlp("shared_mlp"),
        **_mlp("shared_mlp", "_shexp"),
        **_mlp("block_sparse_moe.experts.{}", "_exps"),
        "ffn_gate_inp": "block_sparse_moe.router",
    },
    "qwen3_5_text": {
        **_QWEN3,
        **_under("linear_attn", _DELTA_NET),
        "post_attention_norm": "post_attention_layernorm",
    },
}
_MODEL_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm"}
_BACKBONE_NAMES = {"token_embd": "backbone.embeddings", "output_norm": "backbone.norm_f"}


def derive_weights(header: Header, config: Config) -> dict[str, GGUFWeight]:
    unreadable = {
        kind for kind in {t.type for t in header.tensors.values()} if not is_readable(kind)
    }
    weights: dict[str, GGUFWeight] = {}
    for stored, tensor in header.tensors.items():
        match = _NAME.match(stored)
        layer = int(match[1]) if match and match[1] else None
        # Further layers are for multi-token prediction.
        if stored == ROPE_FACTORS or (layer or 0) >= config["num_hidden_layers"]:
            continue
        name = _original_name(config["model_type"], stored)
        if match is None or name is None:
            raise header.error(f"has a tensor {stored!r:.80}, for which Ekiden knows no use.")
        reshaped = replace(tensor, shape=_original_shape(config, match[2], tensor.shape))
        is_matrix = len(reshaped.shape) == (3 if "{}" in name else 2)
        if tensor.type in unreadable or not (is_matrix or tensor.type in FLOAT_TYPES):
            raise header.error(
                f"stores {stored} as {tensor.type.name}, which Ekiden cannot read. "
                "Choose another quantization."
            )
        if "{}" in name:
            weights |= {name.format(i): each for i, each in enumerate(_experts(tensor))}
            continue
        weight = make_weight(reshaped, _change(config, match[2]))
        order, axis = _reordering(config, match[2]), int(match[2] == "ssm_out")
        if order and weight.shape[axis : axis + 1] != (order.size,):
            raise header.error(f"is damaged: the shape of {stored} contradicts its metadata.")
        weights[name] = (
            replace(weight, column_order=order) if axis else replace(weight, row_order=order)
        )
    return weights


def _original_name(family: str, stored: str) -> str | None:
    if not (match := _NAME.fullmatch(stored)):
        return None
    layer, module, suffix = match.groups("")
    backbone = family in ("mamba", "mamba2")
    names = (_BACKBONE_NAMES if backbone else _MODEL_NAMES) | {"output": "lm_head"}
    if not layer:
        return names[module] + suffix if module in names and suffix == ".weight" else None
    names, prefix = _LAYER_NAMES[family], f"{'backbone' if backbone else 'model'}.layers.{layer}."
    if module + suffix in names:
        return prefix + names[module + suffix]
    return prefix + names[module] + suffix if module in names else None


def _original_shape(config: Config, module: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    if module == "ssm_conv1d" and len(shape) == 2:
        return shape[0], 1, shape[1]
    if module in ("ssm_a", "ssm_d", "ssm_norm") and config["model_type"] != "mamba":
        return (math.prod(shape),)
    return shape


def _experts(stack: StoredTensor) -> Iterator[GGUFWeight]:
    size = stack.num_bytes(math.prod(stack.shape[1:]))
    for index in range(stack.shape[0] if size else 0):
        yield make_weight(replace(stack, offset=stack.offset + index * size, shape=stack.shape[1:]))


def _change(config: Config, module: str) -> Change | None:
    if module == "ssm_a":
        return "negative_exp"
    zero_centred = config["model_type"] in ("gemma3_text", "qwen3_5_text")
    return "plus_one" if zero_centred and module.endswith("norm") and module != "ssm_norm" else None


def _reordering(config: Config, module: str) -> Reordering | None:
    family = config["model_type"]
    if family in ("llama", "granitemoehybrid") and module in ("attn_q", "attn_k"):
        # llama.cpp's RoPE pairs neighbouring columns, where ours pairs the two halves of a head.
        heads = config["num_attention_heads" if module == "attn_q" else "num_key_value_heads"]
        return Reordering((heads, 2, config["head_dim"] // 2, 1))
    if family != "qwen3_5_text":
        return None
    # llama.cpp deals value heads to key heads in turn, where each of ours has a run of them.
    key_heads, dim = config["linear_num_key_heads"], config["linear_value_head_dim"]
    run = config["linear_num_value_heads"] // key_heads
    if 1 in (run, key_heads):
        return None
    if module in ("attn_qkv", "ssm_conv1d"):
        return Reordering((1, key_heads, run, dim), 2 * key_heads * config["linear_key_head_dim"])
    if module in ("attn_gate", "ssm_out"):
        return Reordering((1, key_heads, run, dim))
    if module in ("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
        return Reordering((1, key_heads, run, 1))
    return None
