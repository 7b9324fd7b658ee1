"""compressed-tensors, as llm-compressor writes it: integers, packed or not, FP8 and MXFP4."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ekiden.backends.quantized import MXFP4
from ekiden.backends.weights import FLOAT_DTYPES, Weight
from ekiden.models.loader.config import HFConfig
from ekiden.models.loader.quantized import fp8, mxfp4
from ekiden.models.loader.quantized.fp8 import Fp8Settings
from ekiden.models.loader.quantized.integers import IntegerSettings, read_bits, read_group_size
from ekiden.models.loader.quantized.matrix import Layout, Matrix, broadcast, row_scale_shapes
from ekiden.models.loader.quantized.tensors import Tensors, first_that_fits
from ekiden.models.loader.quantized.weight import GroupedWeight

_FORMATS = (
    "dense",
    "float-quantized",
    "int-quantized",
    "mixed-precision",
    "mxfp4-pack-quantized",
    "naive-quantized",
    "pack-quantized",
)


@dataclass(frozen=True)
class _Integers(IntegerSettings):
    act_order: bool


@dataclass(frozen=True)
class _Mxfp4:
    """It has no settings."""


_Settings = _Integers | Fp8Settings | _Mxfp4


def read(config: HFConfig, tensors: Tensors) -> dict[str, Weight]:
    config.refuse("transform_config")
    if config.mapping("sparsity_config").get("format", "dense") != "dense":
        config.refuse("sparsity_config")
    config.choice("format", _FORMATS, "dense")
    named = HFConfig(config.mapping("config_groups"))
    groups = [HFConfig(named.mapping(name)) for name in named.values]
    candidates = [_settings(group) for group in groups if group.has("weights")]
    if not candidates:  # only the KV cache or the activations were quantized
        return {}

    def weight(name: str, stored: str) -> Weight:
        return first_that_fits(
            candidates, lambda s: tensors.each_expert(stored, partial(_matrix, name, s))
        )

    weights = {name: weight(name, f"{name}_packed") for name in tensors.stems("_packed")}
    return weights | {
        name: weight(name, name)
        for name, tensor in tensors.stored.items()
        if name.endswith((".weight", "_proj")) and tensor.dtype.startswith(("I8", "F8"))
    }


def _settings(group: HFConfig) -> _Settings:
    group.choice("format", _FORMATS, "dense")
    config = HFConfig(group.mapping("weights"))
    bits, symmetric = read_bits(config, "num_bits"), config.flag("symmetric", True)
    if config.choice("type", ("int", "float"), "int") == "int":
        grouped = config.choice("strategy", ("tensor", "channel", "group")) == "group"
        act_order = grouped and config.values.get("actorder") in (True, "group", "dynamic")
        return _Integers(bits, read_group_size(config) if grouped else None, symmetric, act_order)
    if not symmetric:
        config.reject("symmetric", "true for floating-point weights")
    if bits == 4:
        if config.values.get("strategy") != "group" or config.size("group_size") != MXFP4.block:
            config.reject("group_size", "32, as in MXFP4: Ekiden does not implement NVFP4")
        return _Mxfp4()
    if config.choice("strategy", ("tensor", "channel", "block")) == "block":
        return fp8.read_block(config, "block_structure")
    return Fp8Settings(None)


def _matrix(name: str, settings: _Settings, tensors: Tensors) -> Weight:
    if isinstance(settings, Fp8Settings):
        return fp8.matrix(name, settings, tensors)
    if isinstance(settings, _Mxfp4):
        codes = tensors.get(f"{name}_packed", ("U8",), (-1, -1))
        return mxfp4.matrix(codes, f"{name}_scale", tensors)
    return _integers(name, settings, tensors)


def _integers(name: str, settings: _Integers, tensors: Tensors) -> Weight:
    if tensors.has(f"{name}_packed"):
        outputs, inputs = _unpacked_shape(name, tensors)
        words = tensors.get(f"{name}_packed", ("I32",), (outputs, -(-inputs // settings.per_word)))
        codes = Matrix(words, Layout(packed="inputs", bits=settings.bits))
    else:
        codes = Matrix(tensors.get(name, ("I8",), (-1, -1)), Layout(addend=settings.midpoint))
        outputs, inputs = codes.tensor.shape
    shapes = row_scale_shapes(outputs)
    if settings.group_size:
        shapes = [(outputs, settings.groups(inputs))]
    scales = broadcast(tensors.get(f"{name}_scale", FLOAT_DTYPES, *shapes), outputs)
    zero_points = None
    if not settings.symmetric or tensors.has(f"{name}_zero_point"):
        settings = replace(settings, symmetric=False)
        zero_points = _zero_points(f"{name}_zero_point", settings, tensors, shapes)
    group_indices = None
    if settings.act_order or _has_group_indices(f"{name}_g_idx", tensors):
        group_indices = tensors.group_indices(f"{name}_g_idx", inputs, settings.group_size)
    scheme, shape = settings.scheme(scales.tensor), (outputs, inputs)
    return GroupedWeight(
        scheme, shape, codes, scales, settings.group_size, zero_points, group_indices
    )


def _unpacked_shape(name: str, tensors: Tensors) -> list[int]:
    """A stack of experts has one shape tensor, which also counts them."""
    axes = 3 if tensors.expert else 2
    stored = Tensors(tensors.stored).get(f"{name}_shape", ("I64", "I32"), (axes,))
    return [int(size) for size in stored.bits()[-2:]]


def _zero_points(
    name: str, settings: _Integers, tensors: Tensors, shapes: list[tuple[int, ...]]
) -> Matrix:
    outputs, groups = shapes[0]
    if tensors.has(name) and tensors.stored[name].dtype == "I8":
        return broadcast(tensors.get(name, ("I8",), *shapes), outputs, settings.midpoint)
    words = tensors.get(name, ("I32",), (-(-outputs // settings.per_word), groups))
    return Matrix(words, Layout(packed="outputs", bits=settings.bits))


def _has_group_indices(name: str, tensors: Tensors) -> bool:
    """Some versions save a g_idx that was never filled in, which is all -1."""
    return tensors.has(name) and bool(
        np.any(tensors.get(name, ("I32", "I64"), (-1,)).bits().view(np.int8) != -1)
    )
