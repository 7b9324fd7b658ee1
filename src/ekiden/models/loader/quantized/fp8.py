"""E4M3 weights, with a scale for the tensor, for each output, or for each block."""

from dataclasses import dataclass
from functools import partial

from ekiden.backends.quantized import FP8
from ekiden.backends.weights import FLOAT_DTYPES, Weight
from ekiden.models.loader.config import HFConfig
from ekiden.models.loader.quantized.matrix import Layout, Matrix, broadcast, row_scale_shapes
from ekiden.models.loader.quantized.tensors import Tensors
from ekiden.models.loader.quantized.weight import GroupedWeight

_SCALE_DTYPES = (*FLOAT_DTYPES, "F8_E8M0")


@dataclass(frozen=True)
class Fp8Settings:
    block: tuple[int, int] | None  # the outputs and inputs that share a scale


def read(config: HFConfig, tensors: Tensors) -> dict[str, Weight]:
    config.choice("fmt", ("e4m3",), "e4m3")
    blocked = config.has("weight_block_size")
    settings = read_block(config, "weight_block_size") if blocked else Fp8Settings(None)
    return {
        name: tensors.each_expert(name, partial(matrix, name, settings))
        for name, tensor in tensors.stored.items()
        if tensor.dtype.startswith("F8") and tensor.dtype not in _SCALE_DTYPES
    }


def read_block(config: HFConfig, name: str) -> Fp8Settings:
    sizes = config.sequence(name, [])
    if len(sizes) != 2 or any(type(s) is not int or s < 1 for s in sizes) or sizes[1] % FP8.block:
        config.reject(name, f"two sizes, of which the second is a multiple of {FP8.block}")
    return Fp8Settings((sizes[0], sizes[1]))


def matrix(name: str, settings: Fp8Settings, tensors: Tensors) -> Weight:
    codes = tensors.get(name, ("F8_E4M3",), (-1, -1))
    # In spite of its name, a scale_inv multiplies the codes too.
    scale = f"{name}_scale_inv" if tensors.has(f"{name}_scale_inv") else f"{name}_scale"
    outputs, inputs = codes.shape
    if settings.block is None:
        stored = tensors.get(scale, _SCALE_DTYPES, *row_scale_shapes(outputs))
        return GroupedWeight(FP8, codes.shape, Matrix(codes), broadcast(stored, outputs))
    height, width = settings.block
    grid = tensors.get(scale, _SCALE_DTYPES, (-(-outputs // height), -(-inputs // width)))
    scales = Matrix(grid, Layout(height=height))
    return GroupedWeight(FP8, codes.shape, Matrix(codes), scales, width)
