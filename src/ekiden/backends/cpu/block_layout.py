"""Where the fields of a quantized strip lie, for the code that packs it and the code that reads it.

A strip is one stream of blocks, and every field holds all of its 32 outputs:

    block: scales, then mins or zero points, then a chunk for each 32 inputs
    chunk: group scales, group mins, then planes of codes

A chunk is multiplied in eight steps of four inputs, the width of a dot-product instruction. A plane
is [32 outputs][4 bytes], and holds some bits of several steps' codes.
"""

from dataclasses import dataclass
from typing import NamedTuple

from ekiden.backends.cpu.constants import CHUNK, STRIP
from ekiden.backends.quantized import Scheme

STEPS = CHUNK // 4
PLANE_BYTES = 4 * STRIP
SCALE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, "e8m0": 1}


class BitField(NamedTuple):
    """`width` bits of a code, from `code_shift` up, which lie in a plane from `shift` up."""

    plane: int
    shift: int
    width: int
    code_shift: int


@dataclass(frozen=True)
class BlockLayout:
    scheme: Scheme

    @property
    def bits(self) -> int:
        codes = self.scheme.codes
        return codes if isinstance(codes, int) else 4

    @property
    def groups(self) -> int:
        """In a chunk."""
        return CHUNK // (self.scheme.group or CHUNK)

    @property
    def scales_bytes(self) -> int:
        return STRIP * SCALE_BYTES[self.scheme.scale_type]

    @property
    def header_bytes(self) -> int:
        offsets = {None: 0, "min": self.scales_bytes, "zero_point": STRIP}
        return self.scales_bytes + offsets[self.scheme.offset]

    @property
    def planes_at(self) -> int:
        """Within a chunk."""
        scheme = self.scheme
        return STRIP * (self.groups + bool(scheme.offset)) if scheme.group else 0

    @property
    def chunk_bytes(self) -> int:
        return self.planes_at + self.bits * PLANE_BYTES

    @property
    def block_bytes(self) -> int:
        return self.header_bytes + self.scheme.block // CHUNK * self.chunk_bytes

    def strip_bytes(self, in_features: int) -> int:
        """The last block has only the chunks that it needs."""
        blocks, chunks = -(-in_features // self.scheme.block), -(-in_features // CHUNK)
        return blocks * self.header_bytes + chunks * self.chunk_bytes

    def bit_fields(self, step: int) -> list[BitField]:
        if self.bits == 8:
            return [BitField(step, 0, 8, 0)]
        fields = [BitField(step // 2, step % 2 * 4, 4, 0)]
        if high := self.bits - 4:
            fields.append(BitField(4 + step * high // 8, step * high % 8, high, 4))
        return fields
