"""The inner loops of `quantized`, generated as LLVM IR for one scheme and one processor.

For each chunk in turn, a sum gains (integer dot product * weight scale) * activation scale, and
then min * -(the activations' sum). Nothing else rounds, so tiles and instructions change no bit.

A few rows are bandwidth-bound, and unpack codes in registers. More rows share the unpacking: a span
of chunks is unpacked into scratch memory, which stays in the first-level cache for every tile.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from ekiden.backends.cpu import constants
from ekiden.backends.cpu.block_layout import PLANE_BYTES, SCALE_BYTES, STEPS, BlockLayout
from ekiden.backends.cpu.constants import BAND_ROWS, CHUNK, CHUNK_WORDS, SPAN_CHUNKS, STRIP
from ekiden.backends.cpu.kernels.dot_products import I8, I16, Portable, as_vector
from ekiden.backends.cpu.kernels.simd import I32, I64, broadcast, call, emit_prefetch
from ekiden.backends.quantized import FP4_VALUES, FP4_ZERO, Scheme

F32 = ir.FloatType()
_LINE_BYTES = 64
_AHEAD_BYTES = 4096  # of prefetching, for a few rows
_ROW_BYTES = 4 * CHUNK_WORDS
_UNPACKED_BYTES = constants.UNPACKED_PLANES * PLANE_BYTES
_MINS_PLANE = STEPS + 2  # after the codes and two groups' scales


def define(module: Any, scheme: Scheme, instructions: type[Portable]) -> None:
    _Emitter(module, scheme, instructions, "ekiden_multiply_strip", 6).multiply_strip()
    _Emitter(module, scheme, _OneLane, "ekiden_dequantize_row", 4).dequantize_row()


class _OneLane(Portable):
    lanes = 1


class _Emitter:
    """Builds one function. Its arguments, addresses too, are 64-bit integers."""

    def __init__(
        self, module: Any, scheme: Scheme, instructions: type[Portable], name: str, arity: int
    ) -> None:
        function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * arity), name)
        function.attributes.alignstack = _LINE_BYTES  # so that no spilled register straddles lines
        self.arguments = function.args
        self.builder = ir.IRBuilder(function.append_basic_block())
        self.scheme, self.layout = scheme, BlockLayout(scheme)
        is_fp4 = scheme.codes == "fp4"
        self.dot = instructions(2 * FP4_ZERO if is_fp4 else 2**self.layout.bits - 1)
        self.flips_sign = self.layout.bits == 8 and self.dot.signed
        self.zero = FP4_ZERO if is_fp4 else 0 if self.flips_sign else scheme.zero

    def multiply_strip(self) -> None:
        """Leave [rows][32] sums at the start of scratch memory."""
        b = self.builder
        scratch, x, x_stride, strip, rows, chunks = self.arguments
        sums, x, strip = map(self.pointer, (scratch, x, strip))
        cgutils.memset(b, sums, b.mul(rows, I64(4 * STRIP)), 0)
        with b.if_else(b.icmp_signed("<=", rows, I64(self.dot.rows))) as (few, many):
            with few:
                for count in self.tile_sizes(rows):
                    with self.loop(chunks) as chunk:
                        packed = _Packed(self, strip, chunk)
                        self.prefetch(self.at(packed.chunk, _AHEAD_BYTES), self.mean_chunk_bytes())
                        self.multiply_tile(sums, self.at(x, x_stride, chunk), packed, count)
            with many, cgutils.for_range_slice(b, I64(0), chunks, I64(SPAN_CHUNKS)) as (first, _):
                left = b.sub(chunks, first)
                count = b.select(b.icmp_signed("<", left, I64(SPAN_CHUNKS)), left, I64(SPAN_CHUNKS))
                self.multiply_span(sums, self.at(x, x_stride, first), strip, first, count)
        b.ret_void()

    def multiply_span(self, sums: Any, x: Any, strip: Any, first: Any, chunks: Any) -> None:
        b, x_stride, rows = self.builder, self.arguments[2], self.arguments[4]
        span = self.at(sums, 4 * STRIP * BAND_ROWS)
        with self.loop(chunks) as chunk:
            unpacked = _Unpacked(self, self.at(span, _UNPACKED_BYTES, chunk))
            unpacked.fill(_Packed(self, strip, b.add(first, chunk)))
        tiles = b.udiv(b.add(rows, I64(self.dot.rows - 1)), I64(self.dot.rows))
        # The tiles share the prefetch of the next span, so that memory and arithmetic overlap.
        following = _Packed(self, strip, b.add(first, chunks)).chunk
        pace = b.add(b.udiv(I64(self.mean_chunk_bytes()), tiles), I64(1))
        with self.loop(tiles) as tile:
            row, stop = (b.udiv(b.mul(rows, t), tiles) for t in (tile, b.add(tile, I64(1))))
            ahead = self.at(following, pace, b.mul(tile, chunks))
            for count in self.tile_sizes(b.sub(stop, row), least=(self.dot.rows + 1) // 2):
                with self.loop(chunks) as chunk:
                    self.prefetch(self.at(ahead, pace, chunk), self.mean_chunk_bytes() // 2)
                    self.multiply_tile(
                        self.at(sums, 4 * STRIP, row),
                        self.at(self.at(x, _ROW_BYTES, row), x_stride, chunk),
                        _Unpacked(self, self.at(span, _UNPACKED_BYTES, chunk)),
                        count,
                    )

    def multiply_tile(self, sums: Any, x: Any, weights: "_Packed | _Unpacked", rows: int) -> None:
        """One chunk, of a few rows by the whole strip."""
        b, dot, groups = self.builder, self.dot, self.layout.groups

        def word(row: int, index: int, kind: Any = I32) -> Any:
            value = self.read(self.at(x, row * _ROW_BYTES + 4 * index), kind)
            return broadcast(b, value, dot.lanes)

        for first in range(0, STRIP, dot.lanes * dot.columns):
            outputs = range(first, first + dot.lanes * dot.columns, dot.lanes)
            cells = [(row, output) for row in range(rows) for output in outputs]
            values: dict[tuple[int, int], Any] = {}
            for group in range(groups):
                biases = [
                    word(row, constants.CHUNK_BIASES + group) if self.zero else self.vector(I32)(0)
                    for row in range(rows)
                ]
                states = {cell: dot.begin(b, biases[cell[0]]) for cell in cells}
                for step in range(group * STEPS // groups, (group + 1) * STEPS // groups):
                    codes = {output: weights.codes(output, step) for output in outputs}
                    for row, output in cells:
                        state = states[row, output]
                        states[row, output] = dot.add(b, state, codes[output], word(row, step))
                scales = {output: weights.scales(output, group) for output in outputs}
                for cell in cells:
                    whole, scale = self.floats(dot.end(b, states[cell])), scales[cell[1]]
                    values[cell] = (
                        self.fma(whole, scale, values[cell]) if group else b.fmul(whole, scale)
                    )
            mins = {output: weights.mins(output) for output in outputs if self.scheme.offset}
            for row in range(rows):
                x_scale = word(row, constants.CHUNK_SCALE, F32)
                x_sum = word(row, constants.CHUNK_SUM, F32)
                for output in outputs:
                    target = self.at(sums, 4 * (row * STRIP + output))
                    total = self.read(target, self.vector(F32))
                    total = self.fma(values[row, output], x_scale, total)
                    self.write(target, self.fma(mins[output], x_sum, total) if mins else total)

    def dequantize_row(self) -> None:
        b, (out, strip, output, chunks) = self.builder, self.arguments
        with self.loop(chunks) as chunk:
            packed = _Packed(self, self.pointer(strip), chunk)
            for step in range(STEPS):
                codes = b.sext(as_vector(b, packed.codes(output, step), I8), ir.VectorType(I32, 4))
                values = self.floats(b.sub(codes, codes.type(self.zero)))
                scale = packed.scales(output, step * self.layout.groups // STEPS)
                values = b.fmul(values, broadcast(b, b.bitcast(scale, F32), 4))
                if self.scheme.offset:
                    values = b.fsub(values, broadcast(b, b.bitcast(packed.mins(output), F32), 4))
                self.write(self.at(self.at(self.pointer(out), 4 * CHUNK, chunk), 16 * step), values)
        b.ret_void()

    def mean_chunk_bytes(self) -> int:
        return self.layout.block_bytes * CHUNK // self.scheme.block

    def tile_sizes(self, rows: Any, least: int = 1) -> Iterator[int]:
        """A switch on `rows`: the caller emits each case's body."""
        b = self.builder
        done = b.append_basic_block()
        switch = b.switch(rows, done)
        for count in range(least, self.dot.rows + 1):
            b.position_at_end(b.append_basic_block())
            switch.add_case(count, b.block)
            yield count
            b.branch(done)
        b.position_at_end(done)

    @contextmanager
    def loop(self, count: Any) -> Iterator[Any]:
        with cgutils.for_range_slice(self.builder, I64(0), count, I64(1)) as (index, _):
            yield index

    def prefetch(self, pointer: Any, size: int) -> None:
        for offset in range(0, size, _LINE_BYTES):
            emit_prefetch(self.builder, self.at(pointer, offset))

    def pointer(self, address: Any) -> Any:
        return self.builder.inttoptr(address, I8.as_pointer())

    def at(self, pointer: Any, size: Any, count: Any = 1) -> Any:
        """`size` times `count` bytes further on. Each is a Python or an LLVM integer."""
        factors = (I64(each) if isinstance(each, int) else each for each in (size, count))
        return self.builder.gep(pointer, [self.builder.mul(*factors)])

    def vector(self, element: Any) -> Any:
        return ir.VectorType(element, self.dot.lanes)

    def read(self, pointer: Any, kind: Any) -> Any:
        return self.builder.load(self.builder.bitcast(pointer, kind.as_pointer()), align=1)

    def write(self, pointer: Any, value: Any) -> None:
        self.builder.store(value, self.builder.bitcast(pointer, value.type.as_pointer()), align=1)

    def floats(self, integers: Any) -> Any:
        return self.builder.sitofp(integers, ir.VectorType(F32, integers.type.count))

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        return call(self.builder, f"llvm.fma.v{self.dot.lanes}f32", a.type, a, b, c)


class _Packed:
    """One chunk as it is stored. Each method gives one register, from `output` up."""

    def __init__(self, emitter: _Emitter, strip: Any, chunk: Any) -> None:
        self._emitter = e = emitter
        per_block = I64(e.scheme.block // CHUNK)
        self._header = e.at(strip, e.layout.block_bytes, e.builder.udiv(chunk, per_block))
        first = e.at(self._header, e.layout.header_bytes)
        self.chunk = e.at(first, e.layout.chunk_bytes, e.builder.urem(chunk, per_block))

    def codes(self, output: Any, step: int) -> Any:
        e, b = self._emitter, self._emitter.builder
        words = e.vector(I32)
        codes = words(0)
        for plane, shift, width, code_shift in e.layout.bit_fields(step):
            start = e.at(self.chunk, e.layout.planes_at + plane * PLANE_BYTES)
            bits = e.read(e.at(start, 4, output), words)
            move = b.lshr if shift > code_shift else b.shl
            mask = words(((2**width - 1) << code_shift) * 0x01010101)
            codes = b.or_(codes, b.and_(move(bits, words(abs(shift - code_shift))), mask))
        if e.scheme.codes == "fp4":
            return e.dot.look_up(b, [value + FP4_ZERO for value in FP4_VALUES], codes)
        return b.xor(codes, words(0x80808080)) if e.flips_sign else codes

    def scales(self, output: Any, group: int) -> Any:
        scales = self._block_field(0, output)
        if not self._emitter.scheme.group:
            return scales
        return self._times_bytes(scales, self.chunk, group * STRIP, output)

    def mins(self, output: Any) -> Any:
        scheme, layout = self._emitter.scheme, self._emitter.layout
        if scheme.offset == "zero_point":
            scales = self._block_field(0, output)
            return self._times_bytes(scales, self._header, layout.scales_bytes, output)
        mins = self._block_field(layout.scales_bytes, output)
        if not scheme.group:
            return mins
        return self._times_bytes(mins, self.chunk, layout.groups * STRIP, output)

    def _block_field(self, offset: int, output: Any) -> Any:
        e, b, kind = self._emitter, self._emitter.builder, self._emitter.scheme.scale_type
        pointer = e.at(e.at(self._header, offset), SCALE_BYTES[kind], output)
        if kind == "float32":
            return e.read(pointer, e.vector(F32))
        if kind == "float16":
            return b.fpext(e.read(pointer, e.vector(ir.HalfType())), e.vector(F32))
        element, shift = (I16, 16) if kind == "bfloat16" else (I8, 23)
        words = b.zext(e.read(pointer, e.vector(element)), e.vector(I32))
        return b.bitcast(b.shl(words, words.type(shift)), e.vector(F32))

    def _times_bytes(self, values: Any, pointer: Any, offset: int, output: Any) -> Any:
        e = self._emitter
        factors = e.read(e.at(e.at(pointer, offset), 1, output), e.vector(I8))
        return e.builder.fmul(values, e.floats(factors))


class _Unpacked:
    """One chunk in scratch memory: a plane for each step's codes, each group's scales, and mins."""

    def __init__(self, emitter: _Emitter, pointer: Any) -> None:
        self._emitter, self._pointer = emitter, pointer

    def fill(self, packed: _Packed) -> None:
        e = self._emitter
        for output in range(0, STRIP, e.dot.lanes):
            planes = {step: packed.codes(output, step) for step in range(STEPS)}
            planes |= {STEPS + g: packed.scales(output, g) for g in range(e.layout.groups)}
            if e.scheme.offset:
                planes[_MINS_PLANE] = packed.mins(output)
            for plane, value in planes.items():
                e.write(self._at(plane, output), value)

    def codes(self, output: int, step: int) -> Any:
        return self._read(step, output, I32)

    def scales(self, output: int, group: int) -> Any:
        return self._read(STEPS + group, output, F32)

    def mins(self, output: int) -> Any:
        return self._read(_MINS_PLANE, output, F32)

    def _read(self, plane: int, output: int, element: Any) -> Any:
        return self._emitter.read(self._at(plane, output), self._emitter.vector(element))

    def _at(self, plane: int, output: int) -> Any:
        return self._emitter.at(self._pointer, plane * PLANE_BYTES + 4 * output)
