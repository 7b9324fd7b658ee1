"""Each back end's operations against NumPy, at odd shapes and the edges of number formats."""

import numpy as np
import pytest

from ekiden.backends.interface import Weight
from ekiden.protocol.forward_batch import BlockTable, SequenceChunk
from tests.support.runner_harness import spoil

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


def start(device, folder, x, operation, blocks):
    """Token i is row i of `x`."""
    table = device.matrix([save(folder, "x", x)])
    device.load(f"{folder} {x.tobytes()}", lambda: "00" * 32)
    for pool in device.allocate(blocks):
        spoil(pool)
    device.capture(lambda: device.select_logit_rows(operation(device.embed(table, 1.0))))


def forward(device, chunks):
    """A pass with more rows than the device puts out is repeated, so it must start at 0."""
    rows, parts = range(sum(len(piece.tokens) for piece in chunks)), []
    for first in rows[:: device.max_logit_rows]:
        part = device.forward(chunks, rows[first : first + device.max_logit_rows])
        parts.append(part.copy() if isinstance(part, np.ndarray) else part.float().cpu().numpy())
    return np.concatenate(parts)


def apply(device, folder, x, operation, blocks=()):
    """Feed the rows of `x` through an operation, as one sequence."""
    start(device, folder, x, operation, blocks)
    tables = tuple(BlockTable(0, tuple(range(count))) for count in blocks)
    return forward(device, [SequenceChunk(tuple(range(len(x))), 0, tables)])


def check_in_chunks(device, folder, x, operation, expected, atol=1e-4):
    """Two sequences share each pass, in long chunks and then in short. The second is x[-4:]."""
    rest = len(x) - 4
    start(device, folder, x, operation, [64])
    tables = [(BlockTable(0, tuple(range(first, 64, 2))[::-1]),) for first in (0, 1)]
    chunks = np.split(np.arange(rest), [rest - 24, rest - 4, rest - 3])
    long, short = [], []
    for step, rows in enumerate(chunks):
        chunks = [
            SequenceChunk((rest + step,), step, tables[1]),
            SequenceChunk((*rows,), rows[0], tables[0]),
        ]
        result = forward(device, chunks)
        short.append(result[:1])
        long.append(result[1:])
    wide = x.astype(np.float64)
    np.testing.assert_allclose(np.concatenate(long), expected(wide[:rest]), 1e-4, atol)
    np.testing.assert_allclose(np.concatenate(short), expected(wide[rest:]), 1e-4, atol)


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 6, 7, 13, 64])
def test_products_are_right_at_any_shape(make, tmp_path, dtype, rows):
    rng = np.random.default_rng(rows)
    in_features, *widths = (int(size) for size in rng.integers(1, 90, 3))
    x = rng.standard_normal((rows, in_features), np.float32)
    parts = [
        save(tmp_path, f"w{i}", rng.normal(size=(w, in_features)), dtype)
        for i, w in enumerate(widths)
    ]
    bias = rng.standard_normal(sum(widths), np.float32)
    device = make(16, dtype, threads=2)
    matrix = device.matrix(parts, bias)
    result = apply(device, tmp_path, x, lambda x: device.linear(x, matrix))
    expected = x @ np.concatenate([part.floats() for part in parts]).T + bias
    # A GPU multiplies in the weights' own type.
    rounding = {"float16": 0.03, "bfloat16": 0.25} if make.__name__ == "CudaDevice" else {}
    np.testing.assert_allclose(result, expected, atol=rounding.get(dtype, 1e-4))


@pytest.mark.parametrize("name", ["sigmoid", "softplus", "soft_cap"])
def test_activations_hold_over_the_whole_range(make, tmp_path, name):
    x = np.array([[*np.linspace(-100, 100, 401), -1e15, 1e15, 1e-30]], np.float32)
    wide, device = x.astype(np.float64), make(16, "float32", threads=1)
    zeros = device.parameter(np.zeros(x.size))
    operation, expected = {
        "sigmoid": (lambda x: device.gate(x, x, "sigmoid"), wide * np.exp(-np.logaddexp(0, -wide))),
        "softplus": (lambda x: device.softplus(x, zeros, 0, np.inf), np.logaddexp(0, wide)),
        "soft_cap": (lambda x: device.soft_cap(x, 3.0), 3 * np.tanh(wide / 3)),
    }[name]
    np.testing.assert_allclose(apply(device, tmp_path, x, operation), expected, 1e-5, 1e-6)


def test_values_beyond_float16_saturate_in_the_cache(make, tmp_path):
    device = make(16, "bfloat16", threads=1)
    cache = device.attention_cache(1, 2, None)
    x = np.array([[1e6, -1e6], [1e6, -1e6]], np.float32)
    result = apply(
        device, tmp_path, x, lambda x: device.paged_attention(x, x, x, cache, 1.0), blocks=[1]
    )
    np.testing.assert_allclose(result, [[65504, -65504]] * 2, 0.004)  # to within bfloat16


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gated_products_apply_their_bias_and_activation(make, tmp_path, activation):
    x, gate, up, bias = noise(5, 9), noise(2100, 9), noise(9, 2100).T, noise(2, 2100)
    device = make(16, "float32", threads=1)
    weights = (save(tmp_path, "gate", gate), save(tmp_path, "up", up.copy()))
    matrix = device.gated_matrix(*weights, activation, bias)
    z = (x @ gate.T + bias[0]).astype(np.float64)
    curve = (1 + np.tanh((2 / np.pi) ** 0.5 * (z + 0.044715 * z**3))) / 2
    expected = z * (sigmoid(z) if activation == "silu" else curve) * (x @ up.T + bias[1])
    result = apply(device, tmp_path, x, lambda x: device.linear(x, matrix))
    np.testing.assert_allclose(result, expected, 1e-4, 1e-4)


@pytest.mark.parametrize(("rows", "renormalise"), [(3, False), (40, True)])
def test_experts_are_chosen_by_score_and_then_by_index(make, tmp_path, rows, renormalize):
    x, device = noise(rows, 70 + 5), make(16, "float32", threads=2)
    x[:, 70:] = x[:, 70:].round()  # many ties
    gates, ups, downs = noise(5, 37, 70) / 8, noise(5, 70, 37).mT / 8, noise(5, 70, 37) / 8
    stacks = {"gate": gates, "up": ups.copy(), "down": downs}
    parts = [save(tmp_path, name, stack).unstack() for name, stack in stacks.items()]
    experts = device.experts(list(zip(*parts, strict=True)))
    expected = np.zeros((rows, 70))
    for row, (own, scores) in enumerate(zip(x[:, :70], x[:, 70:], strict=True)):
        best = np.argsort(-scores, kind="stable")[:3]
        weights = softmax(scores[best]) if renormalize else softmax(scores)[best]
        for e, weight in zip(best, weights, strict=True):
            z = gates[e] @ own
            expected[row] += weight * (downs[e] @ (z * sigmoid(z) * (ups[e] @ own)))

    def mix(x):
        return device.fused_moe(*device.split(x, 70, 5), experts, 3, renormalize)

    np.testing.assert_allclose(apply(device, tmp_path, x, mix), expected, atol=1e-4)


@pytest.mark.parametrize(("groups", "group"), [(1, 2500), (7, 33), (3, 1)])
def test_norms_take_each_group_alone(make, tmp_path, groups, group):
    x, weight, device = noise(11, groups * group), noise(groups * group), make(16, "float32", 2)
    parameter, runs = device.parameter(weight), x.reshape(11, groups, group)
    expected = runs / np.sqrt((runs**2).mean(-1, keepdims=True) + 0.01)
    result = apply(device, tmp_path, x, lambda x: device.rms_norm(x, parameter, 0.01, group))
    np.testing.assert_allclose(result, expected.reshape(x.shape) * weight, atol=1e-5)


@pytest.mark.parametrize("pairs", [3, 11])
def test_rotation_turns_the_first_columns_of_each_head(make, tmp_path, pairs):
    x, frequencies, device = noise(40, 3 * 22), noise(pairs), make(16, "float32", 2)
    parameter, heads = device.parameter(frequencies), x.reshape(40, 3, 22).copy()
    turned = heads[..., :pairs] + 1j * heads[..., pairs : 2 * pairs]
    turned *= np.exp(1j * np.arange(40, dtype=np.float32)[:, None, None] * frequencies)
    heads[..., : 2 * pairs] = np.concatenate([turned.real, turned.imag], -1)
    result = apply(device, tmp_path, x, lambda x: device.rope(x, parameter, 22))
    np.testing.assert_allclose(result, heads.reshape(x.shape), atol=1e-5)


@pytest.mark.parametrize(
    ("rows", "heads", "group", "dim", "window", "block_size", "dtype"),
    [
        (96, 1, 1, 20, None, 16, "float32"),
        (34, 2, 3, 7, 9, 5, "float32"),
        (29, 1, 18, 4, 1, 1, "float32"),
        (88, 1, 3, 128, 70, 48, "float16"),
        (45, 2, 2, 256, None, 24, "float16"),
    ],
)
def test_attention_sees_its_own_window_of_its_own_sequence(
    make, tmp_path, rows, heads, group, dim, window, block_size, dtype
):
    device, widths = make(block_size, dtype, 2), (heads * group * dim, heads * dim, heads * dim)
    cache = device.attention_cache(heads, dim, window)

    def expected(x):
        q, k, v = (p.reshape(len(x), heads, -1, dim) for p in np.split(x, np.cumsum(widths[:2]), 1))
        age = np.subtract.outer(range(len(x)), range(len(x)))
        scores = np.einsum("qhgd,khd->hgqk", q, k[:, :, 0]) * dim**-0.5
        weights = softmax(np.where((age >= 0) & (age < (window or np.inf)), scores, -np.inf))
        return np.einsum("hgqk,khd->qhgd", weights, v[:, :, 0]).reshape(len(x), -1)

    def paged_attention(x):
        return device.paged_attention(*device.split(x, *widths), cache, dim**-0.5)

    atol = 1e-4 if dtype == "float32" else 0.01
    check_in_chunks(device, tmp_path, noise(rows, sum(widths)), paged_attention, expected, atol)


@pytest.mark.parametrize(("channels", "taps"), [(260, 4), (9, 2), (30, 5)])
def test_a_convolution_reaches_back_across_chunks(make, tmp_path, channels, taps):
    device, weights, bias = make(16, "float32", 2), noise(taps, channels), noise(channels)
    arguments = (*map(device.parameter, (weights, bias)), device.conv_cache(channels, taps))

    def expected(x):
        padded = np.pad(x, ((taps - 1, 0), (0, 0)))
        y = bias + sum(padded[tap : tap + len(x)] * weights[tap] for tap in range(taps))
        return y * sigmoid(y)

    x = noise(30, channels)
    check_in_chunks(device, tmp_path, x, lambda x: device.causal_conv1d(x, *arguments), expected)


@pytest.mark.parametrize(
    ("rule", "heads", "groups", "dim", "size"),
    [("selective", 1, 1, 70, 7), ("mamba2", 4, 2, 5, 11), ("delta", 2, 1, 20, 100)],
)
def test_scans_carry_their_state_across_chunks(make, tmp_path, rule, heads, groups, dim, size):
    device, steps = make(16, "float32", 2), dim if rule == "selective" else heads
    widths = (heads * dim, steps, groups * size, groups * size, heads)
    ends = np.cumsum(widths)
    x = noise(30, ends[-1]) / 2
    x[:, ends[0] : ends[1]] **= 2
    x[:, ends[1] : ends[3]] /= size**0.5
    a, d = -abs(noise(size, dim) if rule == "selective" else noise(heads)), noise(steps)
    cache, rates, skips = device.ssm_cache(heads, dim, size), *map(device.parameter, (a, d))

    def scan(x):
        x, dt, b, c, beta = device.split(x, *widths)
        if rule == "delta":
            return device.gated_delta_rule(c, b, x, dt, rates, beta, cache)
        return getattr(device, f"{rule}_scan")(x, dt, rates, b, c, skips, cache)

    def expected(rows):
        state = np.zeros((heads, size, dim))
        for row in rows:
            x, dt, b, c, beta = np.split(row, ends[:-1])
            x, dt, beta, skip = (v.reshape(heads, 1, -1) for v in (x, dt, beta, d))
            b, c = (np.repeat(v.reshape(groups, size, 1), heads // groups, 0) for v in (b, c))
            state *= np.exp(dt * (a if rule == "selective" else a[:, None, None]))
            state += b * (sigmoid(beta) * (x - b.mT @ state) if rule == "delta" else dt * x)
            yield (c.mT @ state + (rule != "delta") * skip * x).ravel()

    check_in_chunks(device, tmp_path, x, scan, lambda rows: list(expected(rows)))
