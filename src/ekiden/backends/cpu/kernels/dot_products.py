"""Each processor's instructions for sums of four 8-bit products, as LLVM IR.

Integer sums are exact, so every processor gives the same bits. Operands are vectors of 32-bit words
that fill one register, and each word is four codes or four activations.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from ekiden.backends.cpu.kernels.simd import I32, call, indices

I8, I16 = ir.IntType(8), ir.IntType(16)


def as_vector(builder: Any, value: Any, element: Any) -> Any:
    count = value.type.count * value.type.element.width // element.width
    return builder.bitcast(value, ir.VectorType(element, count))


class Portable:
    """Plain IR. A tile is `rows` by `columns` registers of sums, each of `lanes` outputs."""

    lanes, rows, columns = 4, 2, 2
    signed = True  # whether it takes 8-bit codes as signed. Narrower codes are never negative

    def __init__(self, largest_code: int) -> None:
        self.largest_code = largest_code

    def begin(self, builder: Any, bias: Any) -> Any:
        """The state of a sum that starts at `bias`."""
        return bias

    def add(self, builder: Any, state: Any, codes: Any, x: Any) -> Any:
        wide = ir.VectorType(I32, 4 * self.lanes)
        products = builder.mul(*(builder.sext(as_vector(builder, v, I8), wide) for v in (codes, x)))
        for first in range(4):
            picked = indices(range(first, wide.count, 4))
            state = builder.add(state, builder.shuffle_vector(products, products, picked))
        return state

    def end(self, builder: Any, state: Any) -> Any:
        return state

    def look_up(self, builder: Any, table: Sequence[int], codes: Any) -> Any:
        """Replace each byte by its entry in a table of sixteen."""
        entries = ir.Constant(ir.VectorType(I8, 16), list(table))
        found = as_vector(builder, codes, I8)
        for index in map(I32, range(found.type.count)):
            entry = builder.extract_element(entries, builder.extract_element(found, index))
            found = builder.insert_element(found, entry, index)
        return builder.bitcast(found, codes.type)


class _Shuffling(Portable):
    shuffle: str

    def look_up(self, builder: Any, table: Sequence[int], codes: Any) -> Any:
        index = as_vector(builder, codes, I8)
        entries = ir.Constant(index.type, list(table) * (self.lanes // 4))
        return builder.bitcast(call(builder, self.shuffle, index.type, entries, index), codes.type)


class ArmDot(_Shuffling):
    lanes, rows, columns = 4, 4, 4
    shuffle = "llvm.aarch64.neon.tbl1.v16i8"

    def add(self, builder: Any, state: Any, codes: Any, x: Any) -> Any:
        operands = (as_vector(builder, value, I8) for value in (codes, x))
        return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", state.type, state, *operands)


class Avx2(_Shuffling):
    """Pairs of products are summed in 16 bits for as long as they cannot overflow."""

    lanes, rows, columns = 8, 4, 2
    shuffle = "llvm.x86.avx2.pshuf.b"

    def begin(self, builder: Any, bias: Any) -> Any:
        return bias, None, 0

    def add(self, builder: Any, state: Any, codes: Any, x: Any) -> Any:
        total, pairs, count = state
        codes, x = as_vector(builder, codes, I8), as_vector(builder, x, I8)
        if self.largest_code == 255:  # the instruction's first operand is unsigned
            x = call(builder, "llvm.x86.avx2.psign.b", x.type, x, codes)
            codes = call(builder, "llvm.abs.v32i8", codes.type, codes, ir.IntType(1)(0))
        new = call(builder, "llvm.x86.avx2.pmadd.ub.sw", ir.VectorType(I16, 16), codes, x)
        state = total, builder.add(pairs, new) if count else new, count + 1
        has_room = (count + 2) * 2 * 127 * min(self.largest_code, 128) < 2**15
        return state if has_room else self.begin(builder, self.end(builder, state))

    def end(self, builder: Any, state: Any) -> Any:
        total, pairs, count = state
        if not count:
            return total
        ones = ir.Constant(pairs.type, 1)
        return builder.add(total, call(builder, "llvm.x86.avx2.pmadd.wd", total.type, pairs, ones))


class AvxVnni(_Shuffling):
    lanes, rows, columns = 8, 5, 2
    shuffle = Avx2.shuffle
    signed = False

    def add(self, builder: Any, state: Any, codes: Any, x: Any) -> Any:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}"
        return call(builder, name, state.type, state, codes, x)


class Avx512Vnni(AvxVnni):
    lanes, rows, columns = 16, 8, 2
    shuffle = "llvm.x86.avx512.pshuf.b.512"


def instructions_for(features: str) -> type[Portable]:
    """`features` is LLVM's list, such as +avx2,-avx512f."""
    best_first = {"avx512vnni": Avx512Vnni, "avxvnni": AvxVnni, "avx2": Avx2, "dotprod": ArmDot}
    present = features.split(",")
    return next((kind for name, kind in best_first.items() if f"+{name}" in present), Portable)
