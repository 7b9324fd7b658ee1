"""Integer codes in blocks, packed as `block_layout` describes, for 8-bit activations."""

import numpy as np

from ekiden.backends.cpu.block_layout import STEPS, BlockLayout
from ekiden.backends.cpu.constants import (
    BAND_ROWS,
    CHUNK,
    CHUNK_WORDS,
    QUANTIZED_SCRATCH_FLOATS,
    STRIP,
    TASK_ROWS,
)
from ekiden.backends.cpu.formats.base import PackedLinear
from ekiden.backends.cpu.graph import Buffer, Graph
from ekiden.backends.interface import Array
from ekiden.backends.quantized import FP4_ZERO, QuantizedWeight, Scheme
from ekiden.backends.weights import Weight


class Blocks:
    def __init__(self, scheme: Scheme) -> None:
        self.name = scheme.name
        self.scheme = scheme
        self._layout = BlockLayout(scheme)

    def panel_bytes(self, in_features: int) -> int:
        return self._layout.strip_bytes(in_features) // 2

    def read(self, weight: Weight) -> Array:
        assert isinstance(weight, QuantizedWeight)
        return weight.blocks()

    def pack(self, rows: Array, in_features: int) -> bytes:
        scheme, layout = self.scheme, self._layout
        blocks = rows.reshape(-1, STRIP, rows.shape[1])
        header = [self._scales(blocks["scale"])]
        if scheme.offset:
            offsets = blocks[scheme.offset]
            header.append(self._scales(offsets) if scheme.offset == "min" else offsets)
        by_chunk = (*blocks.shape, scheme.block // CHUNK, -1)
        chunk = []
        if scheme.group:
            chunk.append(blocks["group_scales"].reshape(by_chunk))
            if scheme.offset:
                chunk.append(blocks["group_mins"].reshape(by_chunk))
        chunk.append(self._planes(blocks["codes"]).reshape(by_chunk))
        chunks = np.concatenate([_outputs_last(field, 3) for field in chunk], axis=-1)
        fields = [_outputs_last(field, 2) for field in header]
        packed = np.concatenate([*fields, chunks.reshape(*chunks.shape[:2], -1)], axis=-1)
        return packed.reshape(len(packed), -1)[:, : layout.strip_bytes(in_features)].tobytes()

    def matmul(self, graph: Graph, x: Buffer, layer: PackedLinear, out: Buffer) -> None:
        rows, chunks = x.rows, -(-x.width // CHUNK)
        quantized = graph.buffer(rows, chunks * CHUNK_WORDS)
        zero = FP4_ZERO if self.scheme.codes == "fp4" else self.scheme.zero
        graph.record(
            "quantized.quantize_rows",
            rows.counts[1:],
            *(rows.counts, quantized, x, rows.bands, layer.input_orders(), x.width),
            *(zero, self._layout.groups),
            times=BAND_ROWS // TASK_ROWS,
            scratch_floats=x.width + CHUNK,
        )
        graph.scratch_floats = max(graph.scratch_floats, QUANTIZED_SCRATCH_FLOATS)
        sizes = (chunks, rows.counts, self._layout.strip_bytes(x.width))
        layer.record_matmul(graph, "quantized.matmul", quantized, out, *sizes)

    def embed(
        self, graph: Graph, out: Buffer, tokens: Array, table: PackedLinear, scale: float
    ) -> None:
        sizes = (self._layout.strip_bytes(out.width), table.input_orders())
        graph.scratch_floats = max(graph.scratch_floats, out.width + CHUNK)
        table.record_embed(graph, "quantized.embed", out, tokens, scale, *sizes)

    def _scales(self, values: Array) -> Array:
        if self.scheme.scale_type == "bfloat16":
            return (values.view(np.uint32) >> 16).astype(np.uint16)
        if self.scheme.scale_type == "e8m0":  # as float32's exponent field
            return (values.view(np.uint32) >> 23).astype(np.uint8)
        return values.astype(self.scheme.scale_type)

    def _planes(self, codes: Array) -> Array:
        """[chunks, planes] of words, each of which holds four inputs."""
        steps = np.ascontiguousarray(codes).view(np.uint32).reshape(-1, STEPS)
        if self._layout.bits == 8:
            return steps
        planes = np.zeros((len(steps), self._layout.bits), np.uint32)
        for step in range(STEPS):
            for plane, shift, width, code_shift in self._layout.bit_fields(step):
                mask = (2**width - 1) * 0x01010101
                planes[:, plane] |= (steps[:, step] >> code_shift & mask) << shift
        return planes


def _outputs_last(field: Array, axes: int) -> Array:
    """From [strips, outputs, ...] to bytes, which keep the first `axes` of the other axes."""
    moved = np.ascontiguousarray(np.moveaxis(field, 1, -1))
    return moved.reshape(*moved.shape[:axes], -1).view(np.uint8)
