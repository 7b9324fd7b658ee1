"""AutoGPTQ's and GPTQModel's layout: [inputs / values in a word, outputs] words."""

from functools import partial

from ekiden.backends.weights import FLOAT_DTYPES, Weight
from ekiden.models.loader.config import HFConfig
from ekiden.models.loader.quantized.integers import IntegerSettings, read_bits, read_group_size
from ekiden.models.loader.quantized.matrix import Layout, Matrix
from ekiden.models.loader.quantized.tensors import Tensors, first_that_fits
from ekiden.models.loader.quantized.weight import GroupedWeight

# Version 1 stores each zero point less 1. GPTQModel subtracts from whole words, so that a zero
# point of 0 borrows from its neighbour, and only adding to whole words undoes that.
_ONES = {4: 0x11111111, 8: 0x01010101}


def read(config: HFConfig, tensors: Tensors) -> dict[str, Weight]:
    config.refuse("is_marlin_format", "adapter", "rotation")
    key = "checkpoint_format" if config.has("checkpoint_format") else "format"
    version_1 = config.choice(key, ("gptq", "gptq_v2"), "gptq") == "gptq"
    dynamic = HFConfig(config.mapping("dynamic"))  # overrides for the modules that match a pattern
    variants = [config, *(HFConfig(config.values | dynamic.mapping(p)) for p in dynamic.values)]
    symmetric = all(variant.flag("sym", True) for variant in variants)
    act_order = all(variant.flag("desc_act") for variant in variants)
    candidates = [
        IntegerSettings(read_bits(variant, "bits"), read_group_size(variant, 128), symmetric)
        for variant in variants
    ]
    return {
        f"{name}.weight": first_that_fits(
            candidates, partial(_module, tensors, name, version_1, act_order)
        )
        for name in tensors.stems(".qweight")
    }


def _module(
    tensors: Tensors, name: str, version_1: bool, act_order: bool, settings: IntegerSettings
) -> Weight:
    bits, per_word = settings.bits, settings.per_word
    codes = tensors.get(f"{name}.qweight", ("I32",), (-1, -1))
    inputs, outputs = codes.shape[0] * per_word, codes.shape[1]
    groups, group_indices = settings.groups(inputs), None
    scales = tensors.get(f"{name}.scales", FLOAT_DTYPES, (groups, outputs))
    zero_points = tensors.get(f"{name}.qzeros", ("I32",), (groups, -(-outputs // per_word)))
    if act_order or tensors.has(f"{name}.g_idx"):
        group_indices = tensors.group_indices(f"{name}.g_idx", inputs, settings.group_size)
    addend = _ONES[bits] if version_1 else 0
    return GroupedWeight(
        settings.scheme(scales),
        (outputs, inputs),
        Matrix(codes, Layout(transposed=True, packed="inputs", bits=bits)),
        Matrix(scales, Layout(transposed=True)),
        settings.group_size,
        Matrix(zero_points, Layout(transposed=True, packed="outputs", bits=bits, addend=addend)),
        group_indices,
    )
