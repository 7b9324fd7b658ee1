"""The CPU sampler's shortcuts change no token: compare it with the plain, sorting algorithm."""

import platform

import numpy as np
import pytest

from ekiden.backends.cpu import sampler, top_p
from ekiden.backends.sampling import EXTREME, inverse_temperature, seeded_uniform
from ekiden.protocol.forward_batch import SamplingMetadata
from ekiden.protocol.persistent_batch import sampler_prompt
from ekiden.protocol.requests import Sampling

TOP_P = [1e-9, 0.1, 0.5, 0.8, 0.9, 0.95, 0.99, 0.999, 0.99999, 1 - 1e-12]
KINDS = ["peaked", "flat", "nearly equal", "tied", "equal", "extreme"]


def make_logits(kind, rng, size):
    noise = rng.standard_normal(size)
    if kind == "peaked":
        noise *= 2.5
        noise[rng.integers(size, size=50)] = 20 - 2 * np.log(np.arange(1, 51))
    elif kind == "extreme":
        noise *= 10.0 ** rng.integers(-40, 37, size)
    logits = {"nearly equal": noise * 1e-5, "tied": np.rint(noise), "equal": noise * 0}
    return logits.get(kind, noise).astype(np.float32)


def sorted_nucleus(weights, mass):
    total = float(weights.sum())
    candidates = np.flatnonzero(weights > 0.5 * (1 - mass) * total / len(weights))
    ranked = candidates[np.argsort(-weights[candidates], kind="stable")]
    return np.sort(ranked[: weights[ranked].cumsum(dtype=float).searchsorted(mass * total) + 1])


def invert(weights, uniform):
    totals = weights.cumsum(dtype=float)
    point = min(uniform * totals[-1], np.nextafter(totals[-1], 0))
    index = totals.searchsorted(point, side="right")
    before = totals[index - 1] if index else 0.0
    return index, (point - before) / (totals[index] - before)


@np.errstate(all="ignore")
def plain_sample(logits, metadata):
    sampling, logits = metadata.sampling, logits.clip(-EXTREME, EXTREME)
    seen = [*metadata.prompt, *metadata.output]
    values, penalty = logits[seen].astype(float), sampling.repetition_penalty
    logits[seen] = np.where(values > 0, values / penalty, values * penalty).clip(-EXTREME, EXTREME)
    logits[list(metadata.banned)] = -np.inf
    if sampling.temperature == 0:
        return logits.argmax()
    tokens = np.arange(len(logits))
    if sampling.top_k:
        tokens = np.sort(np.argsort(-logits, kind="stable")[: sampling.top_k])
    exponents = (logits[tokens] - logits.max()) * np.float32(inverse_temperature(sampling))
    weights = np.exp(np.maximum(exponents, -80)) * (exponents > -80)
    weights *= weights >= sampling.min_p
    if sampling.top_p < 1:
        inside = sorted_nucleus(weights, sampling.top_p)
        tokens, weights = tokens[inside], weights[inside]
    sums = np.add.reduceat(weights, range(0, len(weights), 256))
    bucket, uniform = invert(sums, seeded_uniform(metadata))
    return tokens[256 * bucket + invert(weights[256 * bucket :][:256], uniform)[0]]


def random_metadata(rng, size):
    def one_of(*values):
        return values[rng.integers(len(values))]

    sampling = Sampling(
        seed=int(rng.integers(2**31)),
        temperature=one_of(0, 0.05, 0.7, 1.0, 1.0, 1.0, 30.0),
        top_p=one_of(*TOP_P, 1.0),
        top_k=one_of(0, 0, 0, 40),
        min_p=one_of(0, 0, 0, 0.02),
        repetition_penalty=one_of(1.0, 1.0, 1.1, 1.1, 0.6, 1e300, 1e-300),
    )
    prompt, output, banned = (
        rng.integers(size, size=count).tolist() for count in (size // 4, one_of(0, 9), one_of(0, 2))
    )
    return SamplingMetadata(sampling, 0, sampler_prompt(prompt, sampling), output, tuple(banned))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("size", "cases"),
    [(7, 60), (1003, 100), (9001, 20), pytest.param(152_000, 40, marks=pytest.mark.slow)],
)
def test_tokens_equal_those_of_the_plain_algorithm(kind, size, cases):
    rng = np.random.default_rng([size, KINDS.index(kind)])
    for _ in range(cases):
        logits, metadata = make_logits(kind, rng, size), random_metadata(rng, size)
        before = logits.copy()
        assert sampler.sample(logits, metadata)[0] == plain_sample(before, metadata)
        assert np.array_equal(logits, before)


def test_weights_have_the_bits_of_numpys_exp():
    rng = np.random.default_rng(0)
    halfway = (np.arange(116) + 0.5) * np.log(2)  # where range reduction rounds
    gaps = [
        [0, 80, 1e37, np.inf],
        halfway,
        90 * rng.random(100_000),
        10 ** rng.uniform(-40, 0, 999),
    ]
    logits = -np.concatenate(gaps).astype(np.float32)
    expected = np.exp(np.maximum(logits, -80)) * (logits > -80)
    found = sampler._weights(logits, np.float32(1))
    # On Arm, NumPy calls the C library.
    np.testing.assert_array_max_ulp(found, expected, 0 if platform.machine() == "x86_64" else 3)


@pytest.mark.parametrize("kind", KINDS[:-1])
@pytest.mark.parametrize("size", [1, 16, 333])
def test_the_nucleus_has_exactly_the_tokens_that_sorting_finds(kind, size):
    logits = make_logits(kind, np.random.default_rng(size), size)
    weights = np.exp(logits - logits.max())
    for mass in TOP_P:
        expected, found = sorted_nucleus(weights, mass), top_p.nucleus(weights.copy(), mass)
        assert np.array_equal(found.weights, weights[expected])
        assert [found.token(index) for index in range(len(expected))] == expected.tolist()
