"""The frequencies of rotary position embeddings, from old and new spellings of the config."""

from typing import Any

import numpy as np

from ekiden.backends.interface import Array
from ekiden.models.loader.config import HFConfig


def settings(config: HFConfig) -> dict[str, Any]:
    """Old configs have rope_theta and rope_scaling, where new ones have rope_parameters."""

    def loose(*names: str) -> dict[str, Any]:
        return {name: config.values[name] for name in names if config.has(name)}

    name = "rope_scaling" if config.mapping("rope_scaling") else "rope_parameters"
    if any(isinstance(value, dict) for value in config.mapping(name).values()):
        config.reject(name, "one set of settings for all layers")
    own = loose("rope_theta", "partial_rotary_factor") | config.mapping(name)
    return own | loose("original_max_position_embeddings")  # which wins in transformers too


def frequencies(
    config: HFConfig,
    head_dim: int,
    values: dict[str, Any] | None = None,
    name: str = "rope",
    *,
    partial: bool = False,  # whether the family may leave some of a head's columns unrotated
) -> Array:
    values = settings(config) if values is None else values
    rope = config.section(name, {"rope_type": values.get("type"), **values})
    kind = rope.choice("rope_type", ("default", "linear", "llama3"), "default")
    share = rope.number("partial_rotary_factor", 1.0)
    if share != 1 and not partial:
        rope.reject("partial_rotary_factor", "1 in this family")
    dim = int(head_dim * share)
    if dim % 2 or not 0 < dim <= head_dim:
        config.reject("head_dim", "such that an even number of its columns are rotated")
    # Rounded where PyTorch rounds, since far positions magnify the last bit.
    exponents = np.arange(0, dim, 2, dtype=np.float32) / np.float32(dim)
    periods = rope.number("rope_theta", 10000.0) ** exponents.astype(np.float64)
    base: Array = 1 / periods.astype(np.float32)
    if rope.has("frequency_factors"):  # a GGUF file holds Llama 3's scaling in this form
        factors = rope.sequence("frequency_factors", [])
        if len(factors) != len(base) or not all(type(f) is float and f > 0 for f in factors):
            rope.reject("frequency_factors", f"{len(base)} positive numbers")
        base = base / np.array(factors, np.float32)
    if kind == "linear":
        return base / rope.number("factor")
    return _llama3(rope, base) if kind == "llama3" else base


def _llama3(rope: HFConfig, base: Array) -> Array:
    """Llama 3's RoPE scaling: divide low frequencies by `factor`, keep high ones, blend between."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    turns = rope.size("original_max_position_embeddings") / (2 * np.pi / base)
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return np.asarray((1 - kept) * base / rope.number("factor") + kept * base)
