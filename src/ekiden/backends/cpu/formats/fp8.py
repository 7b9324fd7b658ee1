"""FP8 weights. They are not integers, so they are widened in registers and meet float activations.

Within a panel, a block holds its 16 float32 scales, then its codes as [128 inputs][16 outputs].
"""

import numpy as np

from ekiden.backends.cpu.constants import FP8_BLOCK, FP8_BLOCK_BYTES, LANES
from ekiden.backends.cpu.formats.base import PackedLinear
from ekiden.backends.cpu.graph import Buffer, Graph
from ekiden.backends.interface import Array
from ekiden.backends.quantized import QuantizedWeight
from ekiden.backends.weights import Weight


class Fp8:
    name = "float8"

    def panel_bytes(self, in_features: int) -> int:
        return -(-in_features // FP8_BLOCK) * FP8_BLOCK_BYTES

    def read(self, weight: Weight) -> Array:
        assert isinstance(weight, QuantizedWeight)
        return weight.blocks()

    def pack(self, rows: Array, in_features: int) -> bytes:
        blocks = rows.reshape(-1, LANES, rows.shape[1]).transpose(0, 2, 1)
        scales = np.ascontiguousarray(blocks["scale"] * np.float32(256))  # see `emit_load`
        codes = blocks["codes"].transpose(0, 1, 3, 2).reshape(*scales.shape[:2], -1)
        return np.concatenate([scales.view(np.uint8), codes], axis=-1).tobytes()

    def matmul(self, graph: Graph, x: Buffer, layer: PackedLinear, out: Buffer) -> None:
        layer.record_matmul(graph, "fp8.matmul", x, out, x.width)

    def embed(
        self, graph: Graph, out: Buffer, tokens: Array, table: PackedLinear, scale: float
    ) -> None:
        table.record_embed(graph, "fp8.embed", out, tokens, scale)
