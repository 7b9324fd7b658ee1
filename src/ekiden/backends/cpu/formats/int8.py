"""Symmetric int8 weights, with a scale for each output and group of 64 inputs.

Within a panel, a group holds its 16 float32 scales, then its weights as [32 pairs][16 outputs][2].
"""

import numpy as np

from ekiden.backends.cpu.constants import GROUP, GROUP_WORDS, LANES
from ekiden.backends.cpu.formats.base import PackedLinear
from ekiden.backends.cpu.graph import Buffer, Graph
from ekiden.backends.interface import Array
from ekiden.backends.weights import Weight


class Int8:
    name = "int8"

    def panel_bytes(self, in_features: int) -> int:
        return _groups(in_features) * GROUP_WORDS * 4

    def read(self, weight: Weight) -> Array:
        return weight.floats()

    @np.errstate(all="ignore")
    def pack(self, rows: Array, in_features: int) -> bytes:
        """Round to nearest, with each group's largest magnitude at 127."""
        panels = len(rows) // LANES
        values = np.pad(rows, ((0, 0), (0, -rows.shape[1] % GROUP))).reshape(
            panels, LANES, -1, GROUP
        )
        scales = np.abs(values).max(axis=-1) / np.float32(127)
        steps = np.rint(values / np.where(scales > 0, scales, 1)[..., None]).clip(-127, 127)
        pairs = steps.astype(np.int8).view(np.uint16).transpose(0, 2, 3, 1)
        parts = (scales.transpose(0, 2, 1), pairs.reshape(panels, -1, GROUP // 2 * LANES))
        return np.concatenate([part.copy().view(np.uint8) for part in parts], axis=-1).tobytes()

    def matmul(self, graph: Graph, x: Buffer, layer: PackedLinear, out: Buffer) -> None:
        groups = _groups(layer.linear.in_features)
        words = groups * (GROUP // 2 + 1)  # 16-bit activations, and a scale for each group
        quantized = graph.map_rows("int8.quantize_rows", x, words, x.width, groups)
        layer.record_matmul(graph, "int8.matmul", quantized, out, groups)

    def embed(
        self, graph: Graph, out: Buffer, tokens: Array, table: PackedLinear, scale: float
    ) -> None:
        table.record_embed(graph, "int8.embed", out, tokens, scale)


def _groups(in_features: int) -> int:
    return -(-in_features // GROUP)
