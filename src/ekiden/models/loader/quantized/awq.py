"""AutoAWQ's GEMM layout: [inputs, outputs / 8] words, each with its outputs interleaved."""

from ekiden.backends.weights import FLOAT_DTYPES, Weight
from ekiden.models.loader.config import HFConfig
from ekiden.models.loader.quantized.integers import IntegerSettings, read_group_size
from ekiden.models.loader.quantized.matrix import Layout, Matrix
from ekiden.models.loader.quantized.tensors import Tensors
from ekiden.models.loader.quantized.weight import GroupedWeight

_PACKED = Layout(transposed=True, packed="outputs", bits=4, slots=(0, 4, 1, 5, 2, 6, 3, 7))


def read(config: HFConfig, tensors: Tensors) -> dict[str, Weight]:
    for name in ("version", "format", "checkpoint_format"):
        if config.has(name) and str(config.values[name]).lower() != "gemm":
            config.reject(name, "gemm, the one AWQ layout that Ekiden implements")
    if config.values.get("backend") == "llm-awq":
        config.reject("backend", "autoawq: Ekiden does not implement llm-awq's layout")
    if config.size("bits", 4) != 4:
        config.reject("bits", "4 for AWQ")
    if not config.flag("zero_point", True):
        config.reject("zero_point", "true: Ekiden does not implement AWQ without zero points")
    settings = IntegerSettings(4, read_group_size(config, 128), symmetric=False)
    return {
        f"{name}.weight": _module(tensors, name, settings) for name in tensors.stems(".qweight")
    }


def _module(tensors: Tensors, name: str, settings: IntegerSettings) -> Weight:
    codes = tensors.get(f"{name}.qweight", ("I32",), (-1, -1))
    inputs, words = codes.shape
    outputs, groups = words * settings.per_word, settings.groups(inputs)
    scales = tensors.get(f"{name}.scales", FLOAT_DTYPES, (groups, outputs))
    zero_points = tensors.get(f"{name}.qzeros", ("I32",), (groups, words))
    return GroupedWeight(
        settings.scheme(scales),
        (outputs, inputs),
        Matrix(codes, _PACKED),
        Matrix(scales, Layout(transposed=True)),
        settings.group_size,
        Matrix(zero_points, _PACKED),
    )
