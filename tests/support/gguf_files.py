"""GGUF files written with the gguf package, by the rules of llama.cpp's converter."""

import json
import re
from dataclasses import dataclass

import gguf
import numpy as np
from gguf import TokenType
from safetensors.numpy import load_file
from tokenizers import pre_tokenizers

ARCHITECTURES = {
    "llama": "llama",
    "mistral": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
    "mamba": "mamba",
    "mamba2": "mamba2",
    "granitemoehybrid": "granitehybrid",
    "qwen3_5_text": "qwen35",
}
_KEYS = {
    "block_count": ["num_hidden_layers"],
    "context_length": ["max_position_embeddings"],
    "embedding_length": ["hidden_size"],
    "feed_forward_length": ["intermediate_size"],
    "attention.head_count": ["num_attention_heads"],
    "attention.head_count_kv": ["num_key_value_heads"],
    "attention.key_length": ["head_dim"],
    "attention.layer_norm_rms_epsilon": ["rms_norm_eps", "layer_norm_epsilon"],
    "attention.sliding_window": ["sliding_window"],
    "attention.scale": ["attention_multiplier"],
    "embedding_scale": ["embedding_multiplier"],
    "residual_scale": ["residual_multiplier"],
    "logit_scale": ["logits_scaling"],
    "final_logit_softcapping": ["final_logit_softcapping"],
    "expert_count": ["num_local_experts", "num_experts"],
    "expert_used_count": ["num_experts_per_tok"],
    "expert_feed_forward_length": ["moe_intermediate_size"],
    "expert_shared_feed_forward_length": ["shared_intermediate_size"],
    "ssm.conv_kernel": ["conv_kernel", "mamba_d_conv", "linear_conv_kernel_dim"],
    "ssm.state_size": ["state_size", "mamba_d_state", "linear_key_head_dim"],
    "ssm.group_count": ["n_groups", "mamba_n_groups", "linear_num_key_heads"],
    "ssm.time_step_rank": [
        "num_heads",
        "mamba_n_heads",
        "linear_num_value_heads",
        "time_step_rank",
    ],
}


@dataclass
class GGUFFile:
    """Edit it, then write it. A tensor is floats, or a pair of bytes and their type."""

    architecture: str
    metadata: dict
    tensors: dict

    def quantize(self, kind):
        for name, values in self.tensors.items():
            if values.ndim > 1 and values.shape[-1] % 32 == 0 and not re.search("_inp|norm", name):
                self.tensors[name] = gguf.quantize(values, kind), kind
        return self

    def write(self, path, tensors_per_part=0):
        """Return the path of the first part."""
        writer = gguf.GGUFWriter(path, self.architecture, split_max_tensors=tensors_per_part)
        for key, value in self.metadata.items():
            key = key.replace("{arch}", self.architecture)
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, tensor in self.tensors.items():
            data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]


def random_blocks(kind, *shape):
    """Every bit is random, in those blocks that stand for moderate numbers."""
    values, size = gguf.GGML_QUANT_SIZES[kind]
    count = np.prod(shape) // values
    data = np.random.default_rng(0).integers(0, 256, (50 * count, size), np.uint8)
    with np.errstate(all="ignore"):
        moderate = (np.abs(gguf.dequantize(data, kind)) < 1000).all(axis=1)
    return data[moderate][:count].reshape(*shape[:-1], -1), kind


def small_llama(hidden=256):
    """One layer and a vocabulary of bytes, made without transformers."""
    rng = np.random.default_rng(0)
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab", "<|im_end|>"]
    rows = {"attn_q": hidden, "attn_k": 64, "attn_v": 64}
    rows |= dict.fromkeys(("attn_output", "ffn_gate", "ffn_up", "ffn_down"), hidden)
    shapes = {f"blk.0.{name}": (count, hidden) for name, count in rows.items()}
    shapes |= dict.fromkeys(("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"), (hidden,))
    shapes["token_embd"] = (len(tokens), hidden)
    metadata = {
        "{arch}.block_count": 1,
        "{arch}.context_length": 512,
        "{arch}.embedding_length": hidden,
        "{arch}.feed_forward_length": hidden,
        "{arch}.attention.head_count": hidden // 32,
        "{arch}.attention.head_count_kv": 2,
        "{arch}.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [1] * (len(tokens) - 1) + [3],
        "tokenizer.ggml.merges": ["a b"],
    }
    tensors = {f"{n}.weight": rng.standard_normal(shape, np.float32) for n, shape in shapes.items()}
    return GGUFFile("llama", metadata, tensors)


def byte_level_vocabulary(folder, pre="smollm"):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary, added = tokenizer["model"]["vocab"], {t["id"] for t in tokenizer["added_tokens"]}
    types = [TokenType.CONTROL if i in added else TokenType.NORMAL for i in range(len(vocabulary))]
    merges = tokenizer["model"]["merges"]
    template = folder / "chat_template.jinja"
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": sorted(vocabulary, key=vocabulary.get),
        "tokenizer.ggml.token_type": list(map(int, types)),
        "tokenizer.ggml.merges": [m if isinstance(m, str) else " ".join(m) for m in merges],
        "tokenizer.ggml.eos_token_id": vocabulary[settings["eos_token"]],
        "tokenizer.chat_template": settings.get("chat_template") or template.read_text(),
    }


def convert(folder):
    """A tiny model as a float32 GGUF file, without its vocabulary."""
    config = json.loads((folder / "config.json").read_text())
    architecture = ARCHITECTURES[config["model_type"]]
    (arch,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(arch, config["num_hidden_layers"])
    tensors = {}
    for name, values in _regroup(load_file(folder / "model.safetensors"), config):
        stored = name if name.startswith("blk.") else names.get_name(name, (".weight", ".bias"))
        tensors[stored] = _change(architecture, config, stored, values)
    rope = config.get("rope_parameters") or {}
    if rope.get("rope_type") == "llama3":
        tensors["rope_freqs.weight"] = _rope_factors(rope, config["head_dim"])
    return GGUFFile(architecture, _metadata(architecture, config), tensors)


def _metadata(architecture, config):
    found = {key: [config[n] for n in names if config.get(n)] for key, names in _KEYS.items()}
    metadata = {key: values[0] for key, values in found.items() if values}
    rope = config.get("rope_parameters") or {}
    full = rope.get("full_attention", rope)
    if full:
        metadata["rope.freq_base"] = float(full["rope_theta"])
    if full.get("rope_type") == "linear":
        metadata |= {"rope.scaling.type": "linear", "rope.scaling.factor": full["factor"]}
    if "sliding_attention" in rope:
        metadata["rope.freq_base_swa"] = float(rope["sliding_attention"]["rope_theta"])
    if architecture == "qwen35":
        inner = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        metadata |= {"ssm.inner_size": inner, "rope.dimension_count": config["head_dim"] // 4}
    elif "ssm.state_size" in metadata:
        metadata["ssm.inner_size"] = config.get("expand", 2) * config["hidden_size"]
    if architecture == "granitehybrid":
        heads = [config["num_key_value_heads"] * ("full" in k) for k in config["layer_types"]]
        metadata["attention.head_count_kv"] = heads
        metadata["rope.scaling.finetuned"] = config.get("position_embedding_type") == "rope"
    return {"{arch}." + key: value for key, value in metadata.items()}


def _regroup(tensors, config):
    """Stack experts, and part gates from up projections."""
    for name, values in tensors.items():
        block = "blk." + "".join(re.findall(r"layers\.(\d+)", name))
        moe = "experts" in name or "sparse_moe" in name
        kind = "_exps" if moe else "_shexp" if config.get("num_local_experts") else ""
        if not values.size:
            continue
        if expert := re.search(r"experts\.(\d+)\.(\w+)_proj", name):
            if expert[1] == "0":
                each = (name.replace("experts.0", f"experts.{i}") for i in range(len(tensors)))
                stack = np.stack([tensors[n] for n in each if n in tensors])
                yield f"{block}.ffn_{expert[2]}_exps.weight", stack
        elif "router" in name:
            yield f"{block}.ffn_gate_inp.weight", values
        elif name.endswith(("input_linear.weight", "gate_up_proj")):
            for part, half in zip(("gate", "up"), np.split(values, 2, axis=-2), strict=True):
                yield f"{block}.ffn_{part}{kind}.weight", half
        elif name.endswith(("output_linear.weight", "experts.down_proj")):
            yield f"{block}.ffn_down{kind}.weight", values
        else:
            yield name.replace("dt_bias", "dt_proj.bias"), values


def _change(architecture, config, name, values):
    module = name.removesuffix(".weight").removesuffix(".bias").split(".")[-1]
    if module == "ssm_a":
        values = -np.exp(values)
    elif module == "ssm_conv1d":
        values = values.squeeze()
    elif architecture in ("gemma3", "qwen35") and "norm" in module and module != "ssm_norm":
        values = values + 1
    if architecture in ("llama", "granitehybrid") and module in ("attn_q", "attn_k"):
        heads = config["num_attention_heads" if module == "attn_q" else "num_key_value_heads"]
        halves = values.reshape(heads, 2, -1, *values.shape[1:])
        return np.stack([halves[:, 0], halves[:, 1]], axis=2).reshape(values.shape)
    if architecture in ("mamba2", "granitehybrid") and module in ("ssm_a", "ssm_d", "ssm_norm"):
        groups = config.get("n_groups") or config["mamba_n_groups"]
        return values.reshape(groups, -1) if module == "ssm_norm" else values[:, None]
    return _tile_value_heads(config, module, values) if architecture == "qwen35" else values


def _tile_value_heads(config, module, values):
    if module == "ssm_out":
        return _tile_value_heads(config, "attn_gate", values.T).T
    heads, dim = config["linear_num_value_heads"], config["linear_value_head_dim"]
    if module in ("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
        dim = 1
    elif module not in ("attn_qkv", "attn_gate", "ssm_conv1d"):
        return values
    run, start = heads // config["linear_num_key_heads"], len(values) - heads * dim
    each = np.split(values[start:], heads)
    return np.concatenate([values[:start], *(head for i in range(run) for head in each[i::run])])


def _rope_factors(rope, dim):
    turns = rope["original_max_position_embeddings"] / (2 * np.pi)
    turns /= rope["rope_theta"] ** (np.arange(0, dim, 2) / dim)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return np.float32(1 / ((1 - kept) / rope["factor"] + kept))
