"""Unquantized weights: a panel is [inputs][16 outputs], in a floating-point type."""

from ekiden.backends.cpu.constants import LANES
from ekiden.backends.cpu.formats.base import PackedLinear
from ekiden.backends.cpu.graph import Buffer, Graph
from ekiden.backends.interface import Array
from ekiden.backends.weights import ITEM_BYTES, Weight


class Dense:
    def __init__(self, dtype: str) -> None:
        self.name = dtype

    def panel_bytes(self, in_features: int) -> int:
        return in_features * LANES * ITEM_BYTES[self.name]

    def read(self, weight: Weight) -> Array:
        if self.name == "float32":
            return weight.floats()
        if weight.dtype != self.name:
            raise ValueError(f"{weight.dtype} weights cannot be packed as {self.name}")
        return weight.bits()

    def pack(self, rows: Array, in_features: int) -> bytes:
        if self.name == "bfloat16":  # outputs i and i + 8 share a word
            return rows.reshape(-1, 2, LANES // 2, in_features).transpose(0, 3, 2, 1).tobytes()
        return rows.reshape(-1, LANES, in_features).transpose(0, 2, 1).tobytes()

    def matmul(self, graph: Graph, x: Buffer, layer: PackedLinear, out: Buffer) -> None:
        layer.record_matmul(graph, "matmul.matmul", x, out, x.width)

    def embed(
        self, graph: Graph, out: Buffer, tokens: Array, table: PackedLinear, scale: float
    ) -> None:
        table.record_embed(graph, "matmul.embed", out, tokens, scale)
