"""Each back end's operations against NumPy, at odd shapes and the edges of number formats."""

import numpy as np
import pytest

from ekiden.protocol.forward_batch import BlockTable, SequenceChunk


def check_in_chunks(harness, x, operation, expected, atol=1e-4):
    """Two sequences share each pass, in long chunks and then in short. The second is x[-4:]."""
    rest = len(x) - 4
    harness.start(x, operation, [64])
    tables = [(BlockTable(0, tuple(range(first, 64, 2))[::-1]),) for first in (0, 1)]
    steps = np.split(np.arange(rest), [rest - 24, rest - 4, rest - 3])
    long, short = [], []
    for step, rows in enumerate(steps):
        chunks = [
            SequenceChunk((rest + step,), step, tables[1]),
            SequenceChunk((*rows,), rows[0], tables[0]),
        ]
        result = harness.forward(chunks)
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


@pytest.mark.parametrize(
    "dtype", ["float32", "bfloat16", pytest.param("float16", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 6, 7, 13, 64])
def test_products_are_right_at_any_shape(make, dtype, rows):
    rng, harness = np.random.default_rng(rows), make(dtype)
    in_features, *widths = (int(size) for size in rng.integers(1, 90, 3))
    x = rng.standard_normal((rows, in_features), np.float32)
    parts = [harness.save(rng.normal(size=(w, in_features)), dtype) for w in widths]
    bias = rng.standard_normal(sum(widths), np.float32)
    linear = harness.linear(parts, bias)
    result = harness.multiply(x, linear)
    expected = x @ np.concatenate([part.floats() for part in parts]).T + bias
    # A GPU multiplies in the weights' own type.
    rounding = {"float16": 0.03, "bfloat16": 0.25} if harness.device_name == "cuda" else {}
    np.testing.assert_allclose(result, expected, atol=rounding.get(dtype, 1e-4))


@pytest.mark.parametrize("name", ["sigmoid", "softplus", "soft_cap"])
def test_activations_hold_over_the_whole_range(make, name):
    x = np.array([[*np.linspace(-100, 100, 401), -1e15, 1e15, 1e-30]], np.float32)
    wide, harness = x.astype(np.float64), make()
    zeros = np.zeros(x.size)
    operation, expected = {
        "sigmoid": (
            lambda ops, x: ops.gate(x, x, "sigmoid"),
            wide * np.exp(-np.logaddexp(0, -wide)),
        ),
        "softplus": (lambda ops, x: ops.softplus(x, zeros, 0, np.inf), np.logaddexp(0, wide)),
        "soft_cap": (lambda ops, x: ops.soft_cap(x, 3.0), 3 * np.tanh(wide / 3)),
    }[name]
    np.testing.assert_allclose(harness.apply(x, operation), expected, 1e-5, 1e-6)


def test_values_beyond_float16_saturate_in_the_cache(make):
    harness = make("bfloat16")
    cache = harness.cache("attention", 1, 2)
    x = np.array([[1e6, -1e6], [1e6, -1e6]], np.float32)
    result = harness.apply(x, lambda ops, x: ops.paged_attention(x, x, x, cache, 1.0), blocks=[1])
    np.testing.assert_allclose(result, [[65504, -65504]] * 2, 0.004)  # to within bfloat16


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_gated_products_apply_their_bias_and_activation(make, activation):
    x, gate, up, bias = noise(5, 9), noise(2100, 9), noise(9, 2100).T, noise(2, 2100)
    harness = make()
    weights = (harness.save(gate), harness.save(up.copy()))
    linear = harness.linear(weights, bias.ravel(), activation=activation)
    z = (x @ gate.T + bias[0]).astype(np.float64)
    curve = (1 + np.tanh((2 / np.pi) ** 0.5 * (z + 0.044715 * z**3))) / 2
    expected = z * (sigmoid(z) if activation == "silu" else curve) * (x @ up.T + bias[1])
    result = harness.multiply(x, linear)
    np.testing.assert_allclose(result, expected, 1e-4, 1e-4)


@pytest.mark.parametrize(("rows", "renormalize"), [(3, False), (40, True)])
def test_experts_are_chosen_by_logit_with_ties_by_index(make, rows, renormalize):
    x, harness = noise(rows, 70 + 5), make()
    x[:, 70:] = x[:, 70:].round()  # many ties
    gates, ups, downs = noise(5, 37, 70) / 8, noise(5, 70, 37).mT / 8, noise(5, 70, 37) / 8
    gate_up = harness.linear(
        harness.save(np.hstack([gates, ups])).unstack(), activation="silu", num_experts=5
    )
    down = harness.linear(harness.save(downs).unstack(), num_experts=5)
    expected = np.zeros((rows, 70))
    for row, (own, logits) in enumerate(zip(x[:, :70], x[:, 70:], strict=True)):
        best = np.argsort(-logits, kind="stable")[:3]
        weights = softmax(logits[best]) if renormalize else softmax(logits)[best]
        for e, weight in zip(best, weights, strict=True):
            z = gates[e] @ own
            expected[row] += weight * (downs[e] @ (z * sigmoid(z) * (ups[e] @ own)))

    def mix(ops, x):
        return ops.fused_moe(*ops.split(x, 70, 5), gate_up, down, 3, renormalize)

    np.testing.assert_allclose(harness.apply(x, mix), expected, atol=1e-4)


@pytest.mark.parametrize(("groups", "group"), [(1, 2500), (7, 33), (3, 1)])
def test_norms_take_each_group_alone(make, groups, group):
    x, weight, harness = noise(11, groups * group), noise(groups * group), make()
    runs = x.reshape(11, groups, group)
    expected = runs / np.sqrt((runs**2).mean(-1, keepdims=True) + 0.01)
    result = harness.apply(x, lambda ops, x: ops.rms_norm(x, weight, 0.01, group))
    np.testing.assert_allclose(result, expected.reshape(x.shape) * weight, atol=1e-5)


@pytest.mark.parametrize("pairs", [3, 11])
def test_rope_rotates_the_first_columns_of_each_head(make, pairs):
    x, frequencies, harness = noise(40, 3 * 22), noise(pairs), make()
    heads = x.reshape(40, 3, 22).copy()
    turned = heads[..., :pairs] + 1j * heads[..., pairs : 2 * pairs]
    turned *= np.exp(1j * np.arange(40, dtype=np.float32)[:, None, None] * frequencies)
    heads[..., : 2 * pairs] = np.concatenate([turned.real, turned.imag], -1)
    result = harness.apply(x, lambda ops, x: ops.rope(x, frequencies, 22))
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
    make, rows, heads, group, dim, window, block_size, dtype
):
    harness, widths = make(dtype, block_size), (heads * group * dim, heads * dim, heads * dim)
    cache = harness.cache("attention", heads, dim, window=window or 0)

    def expected(x):
        q, k, v = (p.reshape(len(x), heads, -1, dim) for p in np.split(x, np.cumsum(widths[:2]), 1))
        age = np.subtract.outer(range(len(x)), range(len(x)))
        scores = np.einsum("qhgd,khd->hgqk", q, k[:, :, 0]) * dim**-0.5
        weights = softmax(np.where((age >= 0) & (age < (window or np.inf)), scores, -np.inf))
        return np.einsum("hgqk,khd->qhgd", weights, v[:, :, 0]).reshape(len(x), -1)

    def paged_attention(ops, x):
        return ops.paged_attention(*ops.split(x, *widths), cache, dim**-0.5)

    atol = 1e-4 if dtype == "float32" else 0.01
    check_in_chunks(harness, noise(rows, sum(widths)), paged_attention, expected, atol)


@pytest.mark.parametrize(("channels", "kernel_size"), [(260, 4), (9, 2), (30, 5)])
def test_a_convolution_carries_its_state_across_chunks(make, channels, kernel_size):
    harness, weights, bias = make(), noise(kernel_size, channels), noise(channels)
    cache = harness.cache("conv", 1, channels, state_size=kernel_size)

    def expected(x):
        padded = np.pad(x, ((kernel_size - 1, 0), (0, 0)))
        y = bias + sum(padded[tap : tap + len(x)] * weights[tap] for tap in range(kernel_size))
        return y * sigmoid(y)

    x = noise(30, channels)
    check_in_chunks(harness, x, lambda ops, x: ops.causal_conv1d(x, weights, bias, cache), expected)


@pytest.mark.parametrize(
    ("rule", "heads", "groups", "dim", "size"),
    [("selective", 1, 1, 70, 7), ("mamba2", 4, 2, 5, 11), ("delta", 2, 1, 20, 100)],
)
def test_scans_carry_their_state_across_chunks(make, rule, heads, groups, dim, size):
    harness, steps = make(), dim if rule == "selective" else heads
    widths = (heads * dim, steps, groups * size, groups * size, heads)
    ends = np.cumsum(widths)
    x = noise(30, ends[-1]) / 2
    x[:, ends[0] : ends[1]] **= 2
    x[:, ends[1] : ends[3]] /= size**0.5
    a, d = -abs(noise(size, dim) if rule == "selective" else noise(heads)), noise(steps)
    cache = harness.cache("ssm", heads, dim, state_size=size)

    def scan(ops, x):
        x, dt, b, c, beta = ops.split(x, *widths)
        if rule == "delta":
            return ops.gated_delta_rule(c, b, x, dt, a, beta, cache)
        return getattr(ops, f"{rule}_scan")(x, dt, a, b, c, d, cache)

    def expected(rows):
        state = np.zeros((heads, size, dim))
        for row in rows:
            x, dt, b, c, beta = np.split(row, ends[:-1])
            x, dt, beta, skip = (v.reshape(heads, 1, -1) for v in (x, dt, beta, d))
            b, c = (np.repeat(v.reshape(groups, size, 1), heads // groups, 0) for v in (b, c))
            state *= np.exp(dt * (a if rule == "selective" else a[:, None, None]))
            state += b * (sigmoid(beta) * (x - b.mT @ state) if rule == "delta" else dt * x)
            yield (c.mT @ state + (rule != "delta") * skip * x).ravel()

    check_in_chunks(harness, x, scan, lambda rows: list(expected(rows)))
