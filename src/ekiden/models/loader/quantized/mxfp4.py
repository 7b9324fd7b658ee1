"""MXFP4: two E2M1 codes in each byte, and a power of two for each 32 of them."""

from dataclasses import replace
from functools import partial

from ekiden.backends.quantized import MXFP4
from ekiden.backends.weights import FileWeight, Weight
from ekiden.models.loader.config import HFConfig
from ekiden.models.loader.quantized.matrix import Layout, Matrix
from ekiden.models.loader.quantized.tensors import Tensors
from ekiden.models.loader.quantized.weight import GroupedWeight

_BLOCK_BYTES = MXFP4.block // 2


def read(config: HFConfig, tensors: Tensors) -> dict[str, Weight]:
    return {
        name: tensors.each_expert(f"{name}_blocks", partial(_from_blocks, name), axes=3)
        for name in tensors.stems("_blocks")
    }


def _from_blocks(name: str, tensors: Tensors) -> Weight:
    codes = tensors.get(f"{name}_blocks", ("U8",), (-1, -1, _BLOCK_BYTES))
    outputs, blocks, _ = codes.shape
    return matrix(replace(codes, shape=(outputs, blocks * _BLOCK_BYTES)), f"{name}_scales", tensors)


def matrix(codes: FileWeight, scale: str, tensors: Tensors) -> Weight:
    outputs, width = codes.shape
    scales = tensors.get(scale, ("U8", "F8_E8M0"), (outputs, -(-width // _BLOCK_BYTES)))
    packed = Matrix(codes, Layout(packed="inputs", bits=4))
    return GroupedWeight(MXFP4, (outputs, 2 * width), packed, Matrix(scales), MXFP4.block)
