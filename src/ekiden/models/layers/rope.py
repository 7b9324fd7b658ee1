"""The frequencies of rotary position embeddings, from old and new spellings of the config."""

from typing import Any

import numpy as np

from ekiden.backends.interface import Array
from ekiden.models.config import Config


def settings(config: Config) -> dict[str, Any]:
    """Old configs have rope_theta and rope_scaling, where new ones have rope_parameters."""
    loose = ("rope_theta", "partial_rotary_factor")
    outer = {name: config.values[name] for name in loose if config.has(name)}
    return outer | (config.mapping("rope_scaling") or config.mapping("rope_parameters"))


def frequencies(
    config: Config, head_dim: int, values: dict[str, Any] | None = None, name: str = "rope"
) -> Array:
    values = settings(config) if values is None else values
    rope = config.section(name, {"rope_type": values.get("type"), **values})
    kind = rope.choice("rope_type", ("default", "linear", "llama3"), "default")
    dim = int(head_dim * rope.number("partial_rotary_factor", 1.0))
    if dim % 2 or not 0 < dim <= head_dim:
        config.reject("head_dim", "such that an even number of its columns are rotated")
    # Rounded where PyTorch rounds, since far positions magnify the last bit.
    exponents = np.arange(0, dim, 2, dtype=np.float32) / np.float32(dim)
    periods = rope.number("rope_theta", 10000.0) ** exponents.astype(np.float64)
    base: Array = 1 / periods.astype(np.float32)
    if kind == "linear":
        return base / rope.number("factor")
    return _llama3(rope, base) if kind == "llama3" else base


def _llama3(rope: Config, base: Array) -> Array:
    """Slow the long waves by `factor`, keep the short ones, and blend those between."""
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    turns = rope.size("original_max_position_embeddings") / (2 * np.pi / base)
    kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    return np.asarray((1 - kept) * base / rope.number("factor") + kept * base)
