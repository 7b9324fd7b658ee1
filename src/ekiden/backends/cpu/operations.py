"""The `Backend` operations, each of which records kernel calls on the tape."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Literal

import numpy as np

from ekiden.backends.cpu import constants, memory
from ekiden.backends.cpu.batch import CpuInputBatch, CpuKVPool, CpuLayerCache, locate
from ekiden.backends.cpu.constants import LANES, TASK_ROWS
from ekiden.backends.cpu.graph import Argument, Buffer, Graph, Rows
from ekiden.backends.cpu.packing import Packed, interleave
from ekiden.backends.interface import Activation, Array, Weight
from ekiden.backends.kv_layout import CONV_CHANNELS, Caches


class CpuOperations(Caches[CpuKVPool]):
    def __init__(self, block_size: int, dtype: str, quantized: bool) -> None:
        super().__init__(CpuKVPool, block_size, dtype)
        self._quantized = quantized
        self._matrices: list[Packed] = []
        self._batch = CpuInputBatch()
        self._graph = Graph()
        self._cos_sin: dict[bytes, Buffer] = {}

    # While a model is built.

    def matrix(self, parts: Sequence[Weight], bias: Array | None = None) -> Packed:
        return self._declare([parts], constants.PLAIN, bias)

    def gated_matrix(
        self, gate: Weight, up: Weight, activation: Activation, bias: Array | None = None
    ) -> Packed:
        epilogue = constants.GATED_SILU if activation == "silu" else constants.GATED_GELU
        return self._declare([(gate, up)], epilogue, None if bias is None else interleave(*bias))

    def experts(self, weights: Sequence[tuple[Weight, Weight, Weight]]) -> tuple[Packed, Packed]:
        return (
            self._declare([expert[:2] for expert in weights], constants.GATED_SILU, None),
            self._declare([expert[2:] for expert in weights], constants.PLAIN, None),
        )

    def parameter(self, values: Array) -> Array:
        return memory.floats(values)

    def _declare(
        self, experts: list[Sequence[Weight]], epilogue: int, bias: Array | None
    ) -> Packed:
        padded = None if bias is None else memory.floats(bias)
        self._matrices.append(Packed(experts, epilogue, padded, self._quantized))
        return self._matrices[-1]

    # In the forward pass.

    def embed(self, table: Packed, scale: float) -> Buffer:
        rows = self._batch.rows
        out = self._graph.buffer(rows, table.in_features)
        arguments = (
            rows.counts,
            out,
            self._batch.tokens,
            table.address,
            table.in_features,
            float(scale),
        )
        kernel = "int8.embed" if table.quantized else "matmul.embed"
        self._graph.record(kernel, rows.counts, *arguments, grain=TASK_ROWS, format=table.format)
        return out

    def select_logit_rows(self, x: Buffer) -> Buffer:
        return self._gather(x, self._batch.logit_rows, self._batch.logit_sources)

    def split(self, x: Buffer, *widths: int) -> list[Buffer]:
        ends = zip(widths, accumulate(widths), strict=True)
        return [Buffer(x.rows, x.values[:, end - width : end], x) for width, end in ends]

    def linear(self, x: Buffer, matrix: Packed) -> Buffer:
        kernel, in_features = "matmul.matmul", matrix.in_features
        if matrix.quantized:
            kernel, in_features = "int8.matmul", matrix.groups
            x = self._map(
                "int8.quantize_rows",
                x,
                in_features * (constants.GROUP // 2 + 1),
                x.width,
                in_features,
            )
        out = self._graph.buffer(x.rows, matrix.width)
        weights = (matrix.address, matrix.bias, matrix.strips, in_features, matrix.epilogue)
        self._graph.record(
            kernel,
            x.rows.counts[1:],
            *(out, x, x.rows.bands, *weights),
            times=matrix.strips,
            format=matrix.format,
        )
        return out

    def fused_moe(
        self,
        x: Buffer,
        router_logits: Buffer,
        experts: tuple[Packed, Packed],
        top_k: int,
        renormalize: bool,
    ) -> Buffer:
        graph, rows, count = self._graph, x.rows, router_logits.width
        routed = Rows(rows.capacity * top_k, count)
        chosen, sources, places = (memory.integers(routed.capacity) for _ in range(3))
        weights = self._map(
            "moe.topk_softmax", router_logits, top_k, chosen, count, top_k, int(renormalize)
        )
        graph.record(
            "moe.sort",
            rows.counts,
            *(rows.counts, chosen, routed.counts, routed.bands, sources, places, count, top_k),
            grain=rows.capacity,
            scratch_floats=2 * count,
        )
        y = self.linear(self.linear(self._gather(x, routed, sources), experts[0]), experts[1])
        out = graph.buffer(rows, y.width)
        graph.by_rows("moe.combine", rows, out, y, weights, places, y.width, top_k)
        return out

    def rms_norm(self, x: Buffer, weight: Array, eps: float, group: int) -> Buffer:
        return self._map("rowwise.rms_norm", x, x.width, x.width, weight, group, float(eps))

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

    def rope(self, x: Buffer, frequencies: Array, head_dim: int) -> Buffer:
        key, pairs = frequencies.tobytes(), len(frequencies)
        if key not in self._cos_sin:  # computed once for all the layers that share them
            self._cos_sin[key] = cos_sin = self._graph.buffer(x.rows, 2 * pairs)
            positions = self._batch.positions
            self._graph.by_rows(
                "rowwise.rope_cos_sin", x.rows, cos_sin, positions, frequencies, pairs
            )
        return self._map("rowwise.rope", x, x.width, self._cos_sin[key], x.width, head_dim, pairs)

    def paged_attention(
        self, q: Buffer, k: Buffer, v: Buffer, cache: CpuLayerCache, scale: float
    ) -> Buffer:
        graph, batch, pool = self._graph, self._batch, cache.pool
        geometry = (self._block_size, pool.page_size, cache.dim, cache.heads)
        where = (batch.positions, batch.row_chunks, *locate(cache), *geometry)
        counts = batch.rows.counts
        graph.record(
            "attention.write_kv", counts, counts, k, v, *where, grain=TASK_ROWS, format=pool.format
        )
        out, group = graph.buffer(q.rows, q.width), q.width // k.width
        summary = constants.summary_floats(cache.dim)
        parts = graph.buffer(batch.parts, cache.heads * group * summary)
        vectors = (
            TASK_ROWS * group + constants.SPAN + constants.TILE_ROWS
        )  # queries, keys and scores
        graph.record(
            "attention.paged_attention",
            batch.run_count,
            *(out, parts, q, batch.runs, *where, group, pool.effective_window, float(scale)),
            times=cache.heads,
            claim=1,  # their lengths differ widely
            format=pool.format,
            scratch_floats=2 * vectors * summary,
        )
        graph.record(
            "attention.merge_spans",
            batch.join_count,
            *(
                out,
                parts,
                batch.joins,
                batch.positions,
                cache.dim,
                cache.heads,
                group,
                pool.effective_window,
            ),
            times=cache.heads,
        )
        return out

    def causal_conv1d(self, x: Buffer, weight: Array, bias: Array, cache: CpuLayerCache) -> Buffer:
        tasks = -(-cache.dim // CONV_CHANNELS)
        return self._recur(
            "causal_conv1d", cache, tasks, (x, weight, bias), (cache.dim, cache.size)
        )

    def selective_scan(
        self, x: Buffer, dt: Buffer, a: Array, b: Buffer, c: Buffer, d: Array, cache: CpuLayerCache
    ) -> Buffer:
        tasks, sizes = -(-cache.dim // LANES), (cache.dim, cache.size)
        return self._recur("selective_scan", cache, tasks, (x, dt, b, c, a, d), sizes)

    def mamba2_scan(
        self, x: Buffer, dt: Buffer, a: Array, b: Buffer, c: Buffer, d: Array, cache: CpuLayerCache
    ) -> Buffer:
        return self._scan_heads("mamba2_scan", cache, b.width, (x, dt, b, c, a, d))

    def gated_delta_rule(
        self,
        q: Buffer,
        k: Buffer,
        v: Buffer,
        dt: Buffer,
        a: Array,
        beta: Buffer,
        cache: CpuLayerCache,
    ) -> Buffer:
        return self._scan_heads("gated_delta_rule", cache, k.width, (q, k, v, dt, beta, a))

    def _scan_heads(
        self, kernel: str, cache: CpuLayerCache, shared_width: int, inputs: Sequence[Argument]
    ) -> Buffer:
        sizes = (cache.heads, cache.dim, cache.size, shared_width // cache.size)
        return self._recur(kernel, cache, cache.heads * -(-cache.dim // LANES), inputs, sizes)

    def _recur(
        self,
        name: str,
        cache: CpuLayerCache,
        tasks: int,
        inputs: Sequence[Argument],
        sizes: Sequence[int],
    ) -> Buffer:
        batch = self._batch
        out = self._graph.buffer(batch.rows, cache.heads * cache.dim)
        arguments = (out, *inputs, batch.chunks, *locate(cache), *sizes)
        self._graph.record(f"recurrent.{name}", batch.chunk_count, *arguments, times=tasks)
        return out

    def _map(self, kernel: str, x: Buffer, width: int, *arguments: Argument) -> Buffer:
        out = self._graph.buffer(x.rows, width)
        self._graph.by_rows(kernel, x.rows, out, x, *arguments)
        return out

    def _elementwise(
        self, operation: int, x: Buffer, y: Buffer, first: float = 0.0, second: float = 0.0
    ) -> Buffer:
        numbers = (float(first), float(second))
        return self._map("rowwise.elementwise", x, x.width, y, x.width, operation, *numbers)

    def _gather(self, x: Buffer, rows: Rows, sources: Array) -> Buffer:
        out = self._graph.buffer(rows, x.width)
        self._graph.by_rows("rowwise.gather", rows, out, x, x.width, sources)
        return out
