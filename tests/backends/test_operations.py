"""Operations against NumPy, at seeded random shapes and at the edges of their number formats."""

import numpy as np
import pytest

from ekiden.backends.cpu.device import Cpu
from ekiden.backends.interface import Weight
from ekiden.protocol.steps import Slice, Table

pytestmark = pytest.mark.usefixtures("weights_cache")


def save(folder, name, values, dtype="float32"):
    values = np.asarray(values, np.float32)
    bits = (
        (values.view(np.uint32) >> 16).astype("<u2")
        if dtype == "bfloat16"
        else values.astype(dtype)
    )
    bits.tofile(folder / name)
    return Weight(folder / name, 0, dtype, values.shape)


def apply(device, folder, x, operation, blocks=()):
    """Feed the rows of `x` through an operation, as one sequence."""
    table = device.matrix([save(folder, "x", x)])
    device.load(f"{folder} {x.tobytes()}", lambda: "00" * 32)
    for pool in device.allocate(blocks):
        pool.fill(0xFF)
    device.prepare(lambda: device.outputs(operation(device.embed(table, 1.0))))
    tables = tuple(Table(0, tuple(range(count))) for count in blocks)
    return device.forward([Slice(tuple(range(len(x))), 0, tables)], range(len(x)))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 6, 7, 13, 64])
def test_products_are_right_at_any_shape(tmp_path, dtype, rows):
    rng = np.random.default_rng(rows)
    depth, *widths = (int(size) for size in rng.integers(1, 90, 3))
    x = rng.standard_normal((rows, depth), np.float32)
    parts = [
        save(tmp_path, f"w{i}", rng.normal(size=(w, depth)), dtype) for i, w in enumerate(widths)
    ]
    bias = rng.standard_normal(sum(widths), np.float32)
    device = Cpu(16, dtype, threads=2)
    matrix = device.matrix(parts, bias)
    result = apply(device, tmp_path, x, lambda x: device.linear(x, matrix))
    expected = x @ np.concatenate([part.floats() for part in parts]).T + bias
    np.testing.assert_allclose(result, expected, atol=1e-4)


@pytest.mark.parametrize("name", ["sigmoid", "softplus", "soft_cap"])
def test_activations_hold_over_the_whole_range(tmp_path, name):
    x = np.array([[*np.linspace(-100, 100, 401), -1e15, 1e15, 1e-30]], np.float32)
    wide, device = x.astype(np.float64), Cpu(16, "float32", threads=1)
    zeros = device.constant(np.zeros(x.size))
    operation, expected = {
        "sigmoid": (lambda x: device.gate(x, x, "sigmoid"), wide * np.exp(-np.logaddexp(0, -wide))),
        "softplus": (lambda x: device.softplus(x, zeros, 0, np.inf), np.logaddexp(0, wide)),
        "soft_cap": (lambda x: device.soft_cap(x, 3.0), 3 * np.tanh(wide / 3)),
    }[name]
    np.testing.assert_allclose(apply(device, tmp_path, x, operation), expected, 1e-5, 1e-6)


def test_values_beyond_float16_saturate_in_the_cache(tmp_path):
    device = Cpu(16, "bfloat16", threads=1)
    cache = device.attention_cache(1, 2, None)
    x = np.array([[1e6, -1e6], [1e6, -1e6]], np.float32)
    result = apply(device, tmp_path, x, lambda x: device.attend(x, x, x, cache, 1.0), blocks=[1])
    assert result.tolist() == [[65504, -65504]] * 2
