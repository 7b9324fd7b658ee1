"""The `Backend` operations, each of which records kernel calls on the tape."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Literal

import numpy as np

from ekiden.backends.cpu import constants, memory
from ekiden.backends.cpu.batch import Batch, Pool, Share, locate
from ekiden.backends.cpu.constants import LANES, TASK_ROWS
from ekiden.backends.cpu.graph import Argument, Buffer, Rows, Tape
from ekiden.backends.cpu.packing import Packed, interleave
from ekiden.backends.interface import Activation, Array, Weight
from ekiden.backends.kv_layout import CONVOLUTION_CHANNELS, Caches


class Operations(Caches[Pool]):
    def __init__(self, block_size: int, dtype: str, quantized: bool) -> None:
        super().__init__(Pool, block_size, dtype)
        self._quantized = quantized
        self._matrices: list[Packed] = []
        self._batch = Batch()
        self._tape = Tape()
        self._angles: dict[bytes, Buffer] = {}

    # While a model is built.

    def matrix(self, parts: Sequence[Weight], bias: Array | None = None) -> Packed:
        return self._declare([parts], constants.PLAIN, bias)

    def gated_matrix(
        self, gate: Weight, up: Weight, activation: Activation, bias: Array | None = None
    ) -> Packed:
        ending = constants.GATED_SILU if activation == "silu" else constants.GATED_GELU
        return self._declare([(gate, up)], ending, None if bias is None else interleave(*bias))

    def experts(self, weights: Sequence[tuple[Weight, Weight, Weight]]) -> tuple[Packed, Packed]:
        return (
            self._declare([expert[:2] for expert in weights], constants.GATED_SILU, None),
            self._declare([expert[2:] for expert in weights], constants.PLAIN, None),
        )

    def constant(self, values: Array) -> Array:
        return memory.floats(values)

    def _declare(self, experts: list[Sequence[Weight]], ending: int, bias: Array | None) -> Packed:
        padded = None if bias is None else memory.floats(bias)
        self._matrices.append(Packed(experts, ending, padded, self._quantized))
        return self._matrices[-1]

    # In the forward pass.

    def embed(self, table: Packed, scale: float) -> Buffer:
        rows = self._batch.rows
        out = self._tape.buffer(rows, table.depth)
        arguments = (rows.counts, out, self._batch.tokens, table.address, table.depth, float(scale))
        kernel = "int8.embed" if table.quantized else "matmul.embed"
        self._tape.record(kernel, rows.counts, *arguments, grain=TASK_ROWS, format=table.format)
        return out

    def outputs(self, x: Buffer) -> Buffer:
        return self._gather(x, self._batch.output_rows, self._batch.outputs)

    def split(self, x: Buffer, *widths: int) -> list[Buffer]:
        ends = zip(widths, accumulate(widths), strict=True)
        return [Buffer(x.rows, x.values[:, end - width : end], x) for width, end in ends]

    def linear(self, x: Buffer, matrix: Packed) -> Buffer:
        kernel, depth = "matmul.matmul", matrix.depth
        if matrix.quantized:
            kernel, depth = "int8.matmul", matrix.groups
            x = self._map("int8.round_rows", x, depth * (constants.GROUP // 2 + 1), x.width, depth)
        out = self._tape.buffer(x.rows, matrix.width)
        weights = (matrix.address, matrix.bias, matrix.strips, depth, matrix.ending)
        self._tape.record(
            kernel,
            x.rows.counts[1:],
            *(out, x, x.rows.bands, *weights),
            times=matrix.strips,
            format=matrix.format,
        )
        return out

    def mix_experts(
        self, x: Buffer, scores: Buffer, experts: tuple[Packed, Packed], top: int, renormalise: bool
    ) -> Buffer:
        tape, rows, count = self._tape, x.rows, scores.width
        routed = Rows(rows.capacity * top, count)
        chosen, sources, places = (memory.integers(routed.capacity) for _ in range(3))
        weights = self._map("moe.choose", scores, top, chosen, count, top, int(renormalise))
        tape.record(
            "moe.sort",
            rows.counts,
            *(rows.counts, chosen, routed.counts, routed.bands, sources, places, count, top),
            grain=rows.capacity,
            scratch_floats=2 * count,
        )
        y = self.linear(self.linear(self._gather(x, routed, sources), experts[0]), experts[1])
        out = tape.buffer(rows, y.width)
        tape.by_rows("moe.combine", rows, out, y, weights, places, y.width, top)
        return out

    def rms_norm(self, x: Buffer, gain: Array, eps: float, group: int) -> Buffer:
        return self._map("rowwise.rms_norm", x, x.width, x.width, gain, group, float(eps))

    def add(self, x: Buffer, y: Buffer, scale: float = 1.0) -> Buffer:
        return self._elementwise(constants.ADD, x, y, scale)

    def gate(self, x: Buffer, by: Buffer, function: Literal["silu", "sigmoid"]) -> Buffer:
        operation = constants.TIMES_SILU if function == "silu" else constants.TIMES_SIGMOID
        return self._elementwise(operation, x, by)

    def scale(self, x: Buffer, factor: float) -> Buffer:
        return self._elementwise(constants.SCALE, x, x, factor)

    def soft_cap(self, x: Buffer, limit: float) -> Buffer:
        return self._elementwise(constants.SOFT_CAP, x, x, limit)

    def softplus(self, x: Buffer, bias: Array, least: float, greatest: float) -> Buffer:
        every_row = Buffer(x.rows, np.broadcast_to(bias, x.values.shape))
        return self._elementwise(constants.SOFTPLUS, x, every_row, least, greatest)

    def rotate(self, x: Buffer, frequencies: Array, head_dim: int) -> Buffer:
        key, pairs = frequencies.tobytes(), len(frequencies)
        if key not in self._angles:  # computed once for all the layers that share them
            self._angles[key] = turns = self._tape.buffer(x.rows, 2 * pairs)
            positions = self._batch.positions
            self._tape.by_rows("rowwise.angles", x.rows, turns, positions, frequencies, pairs)
        return self._map("rowwise.rotate", x, x.width, self._angles[key], x.width, head_dim, pairs)

    def attend(self, q: Buffer, k: Buffer, v: Buffer, cache: Share, scale: float) -> Buffer:
        tape, batch, pool = self._tape, self._batch, cache.pool
        geometry = (self._block_size, pool.page_size, cache.dim, cache.heads)
        where = (batch.positions, batch.owners, *locate(cache), *geometry)
        counts = batch.rows.counts
        tape.record(
            "attention.write", counts, counts, k, v, *where, grain=TASK_ROWS, format=pool.format
        )
        out, group = tape.buffer(q.rows, q.width), q.width // k.width
        summary = constants.summary_floats(cache.dim)
        parts = tape.buffer(batch.parts, cache.heads * group * summary)
        vectors = (
            TASK_ROWS * group + constants.SPAN + constants.TILE_ROWS
        )  # queries, keys and scores
        tape.record(
            "attention.attend",
            batch.run_count,
            *(out, parts, q, batch.runs, *where, group, pool.reach, float(scale)),
            times=cache.heads,
            claim=1,  # their lengths differ widely
            format=pool.format,
            scratch_floats=2 * vectors * summary,
        )
        tape.record(
            "attention.join",
            batch.join_count,
            *(out, parts, batch.joins, batch.positions, cache.dim, cache.heads, group, pool.reach),
            times=cache.heads,
        )
        return out

    def convolve(self, x: Buffer, taps: Array, bias: Array, cache: Share) -> Buffer:
        shares = -(-cache.dim // CONVOLUTION_CHANNELS)
        return self._recur("convolve", cache, shares, (x, taps, bias), (cache.dim, cache.size))

    def selective_scan(
        self, x: Buffer, dt: Buffer, a: Array, b: Buffer, c: Buffer, d: Array, cache: Share
    ) -> Buffer:
        shares, sizes = -(-cache.dim // LANES), (cache.dim, cache.size)
        return self._recur("selective_scan", cache, shares, (x, dt, b, c, a, d), sizes)

    def head_scan(
        self, x: Buffer, dt: Buffer, a: Array, b: Buffer, c: Buffer, d: Array, cache: Share
    ) -> Buffer:
        return self._scan_heads("head_scan", cache, b.width, (x, dt, b, c, a, d))

    def delta_scan(
        self, q: Buffer, k: Buffer, v: Buffer, dt: Buffer, a: Array, beta: Buffer, cache: Share
    ) -> Buffer:
        return self._scan_heads("delta_scan", cache, k.width, (q, k, v, dt, beta, a))

    def _scan_heads(
        self, kernel: str, cache: Share, shared_width: int, inputs: Sequence[Argument]
    ) -> Buffer:
        sizes = (cache.heads, cache.dim, cache.size, shared_width // cache.size)
        return self._recur(kernel, cache, cache.heads * -(-cache.dim // LANES), inputs, sizes)

    def _recur(
        self, name: str, cache: Share, shares: int, inputs: Sequence[Argument], sizes: Sequence[int]
    ) -> Buffer:
        batch = self._batch
        out = self._tape.buffer(batch.rows, cache.heads * cache.dim)
        arguments = (out, *inputs, batch.slices, *locate(cache), *sizes)
        self._tape.record(f"recurrent.{name}", batch.slice_count, *arguments, times=shares)
        return out

    def _map(self, kernel: str, x: Buffer, width: int, *arguments: Argument) -> Buffer:
        out = self._tape.buffer(x.rows, width)
        self._tape.by_rows(kernel, x.rows, out, x, *arguments)
        return out

    def _elementwise(
        self, operation: int, x: Buffer, y: Buffer, first: float = 0.0, second: float = 0.0
    ) -> Buffer:
        numbers = (float(first), float(second))
        return self._map("rowwise.elementwise", x, x.width, y, x.width, operation, *numbers)

    def _gather(self, x: Buffer, rows: Rows, sources: Array) -> Buffer:
        out = self._tape.buffer(rows, x.width)
        self._tape.by_rows("rowwise.gather", rows, out, x, x.width, sources)
        return out
