"""GGML's block types, unpacked into the fields of a `Scheme`.

Each function fills `out`, which is [blocks], from `data`, which is [blocks, bytes].
"""

from collections.abc import Callable

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import quants

from ekiden.backends import quantized
from ekiden.backends.interface import Array
from ekiden.backends.quantized import Scheme


def _half(data: Array, at: int) -> Array:
    return data[:, at : at + 2].view("<f2")[:, 0]


def _fields(data: Array, bits: int, run: int) -> Array:
    """Each `run` bytes hold `run` values in their lowest `bits`, then as many in the next bits."""
    # Eight bytes at a time: NumPy is slow over short runs of single bytes.
    words = np.ascontiguousarray(data).view("<u8").reshape(len(data), -1, run // 8)
    mask = np.uint64(0x0101010101010101 * (2**bits - 1))
    planes = [(words >> np.uint64(shift)) & mask for shift in range(0, 8, bits)]
    return np.stack(planes, axis=2).view(np.uint8).reshape(len(data), -1)


def _five_bits(data: Array) -> Array:
    high = np.unpackbits(data[:, :4].ravel(), bitorder="little").reshape(-1, 32)
    return np.asarray(_fields(data[:, 4:], 4, 16) | high * np.uint8(16))


def _q4_0(data: Array, out: Array) -> None:
    out["scale"], out["codes"] = _half(data, 0), _fields(data[:, 2:], 4, 16)


def _q4_1(data: Array, out: Array) -> None:
    out["scale"], out["min"] = _half(data, 0), -_half(data, 2)
    out["codes"] = _fields(data[:, 4:], 4, 16)


def _q5_0(data: Array, out: Array) -> None:
    out["scale"], out["codes"] = _half(data, 0), _five_bits(data[:, 2:])


def _q5_1(data: Array, out: Array) -> None:
    out["scale"], out["min"] = _half(data, 0), -_half(data, 2)
    out["codes"] = _five_bits(data[:, 4:])


def _q8_0(data: Array, out: Array) -> None:
    out["scale"], out["codes"] = _half(data, 0), (data ^ np.uint8(128))[:, 2:]


def _k_scales(data: Array, out: Array) -> None:
    out["scale"], out["min"] = _half(data, 0), _half(data, 2)
    out["group_scales"], out["group_mins"] = quants.Q4_K.get_scale_min(data[:, 4:16])


def _q4_k(data: Array, out: Array) -> None:
    _k_scales(data, out)
    out["codes"] = _fields(data[:, 16:], 4, 32)


def _q5_k(data: Array, out: Array) -> None:
    _k_scales(data, out)
    out["codes"] = _fields(data[:, 48:], 4, 32) | _fields(data[:, 16:48], 1, 32) * np.uint8(16)


def _q6_k(data: Array, out: Array) -> None:
    out["scale"], out["group_scales"] = _half(data, 208), data[:, 192:208].view(np.int8)
    out["codes"] = _fields(data[:, :128], 4, 64) | _fields(data[:, 128:192], 2, 32) * np.uint8(16)


def _mxfp4(data: Array, out: Array) -> None:
    out["scale"] = np.ldexp(np.float32(1), data[:, 0].astype(np.int32) - 128)
    out["codes"] = _fields(data[:, 1:], 4, 16)


_TYPES: dict[Type, tuple[Scheme, Callable[[Array, Array], None]]] = {
    Type.Q4_0: (quantized.Q4_0, _q4_0),
    Type.Q4_1: (quantized.Q4_1, _q4_1),
    Type.Q5_0: (quantized.Q5_0, _q5_0),
    Type.Q5_1: (quantized.Q5_1, _q5_1),
    Type.Q8_0: (quantized.Q8_0, _q8_0),
    Type.Q4_K: (quantized.Q4_K, _q4_k),
    Type.Q5_K: (quantized.Q5_K, _q5_k),
    Type.Q6_K: (quantized.Q6_K, _q6_k),
    Type.MXFP4: (quantized.MXFP4, _mxfp4),
}
SCHEMES = {kind: scheme for kind, (scheme, _) in _TYPES.items()}


def unpack(data: Array, kind: Type, in_features: int) -> Array:
    """[rows, bytes] to [rows, blocks]."""
    scheme, fill = _TYPES[kind]
    blocks = scheme.new_blocks(len(data), in_features)
    fill(data.reshape(blocks.size, -1), blocks.reshape(-1))
    return blocks
