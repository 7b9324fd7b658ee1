"""From one row of logits to a token and its log probability."""

import math

import numpy as np

from ekiden.backends.interface import Array
from ekiden.backends.sampling import EXTREME, inverse_temperature, is_greedy, seeded_uniform
from ekiden.protocol.forward_batch import SamplingMetadata
from ekiden.protocol.requests import Logprob, Sampling

_NEGLIGIBLE = -80.0  # a token this far below the best, after temperature, is never sampled
_BUCKET = 256


def logprobs(logits: Array, target: int, top: int) -> Logprob:
    logits = _finite(logits)
    peak = logits.max()
    mass = np.exp(np.maximum(logits - peak, _NEGLIGIBLE)).sum()
    log_mass = math.log(mass)  # NumPy has another logarithm for AVX-512, with other last bits

    def logprob(token: int) -> float:
        return float(logits[token]) - float(peak) - log_mass

    return Logprob(logprob(target), tuple((t, logprob(t)) for t in _top_k(logits, top).tolist()))


def sample(logits: Array, metadata: SamplingMetadata) -> tuple[int, Logprob | None]:
    sampling = metadata.sampling
    logits = _finite(logits)
    adjusted = _process_logits(logits, metadata)
    if is_greedy(sampling):
        token = int(adjusted.argmax())
    else:
        token = _sample_random(adjusted, sampling, seeded_uniform(metadata))
    return token, None if sampling.logprobs is None else logprobs(logits, token, sampling.logprobs)


def _finite(logits: Array) -> Array:
    if logits.min() >= -EXTREME and logits.max() <= EXTREME:  # false if any is NaN
        return logits
    return _bounded(logits)


def _bounded(values: Array) -> Array:
    return np.asarray(np.clip(np.nan_to_num(values, nan=-EXTREME), -EXTREME, EXTREME))


@np.errstate(all="ignore")
def _process_logits(logits: Array, metadata: SamplingMetadata) -> Array:
    """Apply the logit bias, the penalties, the bans and the grammar bitmask, to a copy."""
    sampling = metadata.sampling
    counted = metadata.output and (sampling.presence_penalty or sampling.frequency_penalty)
    bans = metadata.banned or metadata.grammar_bitmask
    if not (sampling.logit_bias or sampling.repetition_penalty != 1 or counted or bans):
        return logits
    logits = logits.copy()
    if sampling.logit_bias:
        tokens, biases = (np.array(column) for column in zip(*sampling.logit_bias, strict=True))
        logits[tokens] = _bounded(logits[tokens] + biases.astype(np.float64))
    if (penalty := sampling.repetition_penalty) != 1:
        tokens = np.array((*metadata.prompt, *metadata.output), np.int64)
        seen = logits[tokens].astype(np.float64)
        logits[tokens] = _bounded(np.where(seen > 0, seen / penalty, seen * penalty))
    if counted:
        tokens, counts = np.unique(metadata.output, return_counts=True)
        cost = counts * float(sampling.frequency_penalty) + sampling.presence_penalty
        logits[tokens] = _bounded(logits[tokens] - cost)
    # A checkpoint may name stop tokens that its own vocabulary lacks.
    logits[[token for token in metadata.banned if 0 <= token < len(logits)]] = -np.inf
    if metadata.grammar_bitmask:
        packed = np.frombuffer(metadata.grammar_bitmask, np.uint8)
        logits[np.unpackbits(packed, count=len(logits), bitorder="little") == 0] = -np.inf
    return logits


def _top_k(values: Array, count: int) -> Array:
    """The indices of the `count` greatest values, greatest first, ties by index."""
    count = min(count, len(values))
    if count <= 0:
        return np.zeros(0, np.int64)
    candidates = np.flatnonzero(values >= np.partition(values, -count)[-count])
    return candidates[np.argsort(-values[candidates], kind="stable")[:count]]


@np.errstate(all="ignore")
def _sample_random(logits: Array, sampling: Sampling, uniform: float) -> int:
    """Temperature, then min-p, top-k and top-p, each on what the one before left."""
    tokens = None
    if 0 < sampling.top_k < len(logits):  # it commutes with the first two, and saves their work
        tokens = np.sort(_top_k(logits, sampling.top_k))
        logits = logits[tokens]
    factor = np.float32(inverse_temperature(sampling))
    exponents = (logits - logits.max()) * factor
    weights = np.exp(np.maximum(exponents, _NEGLIGIBLE))
    weights *= exponents > _NEGLIGIBLE
    if sampling.min_p > 0:
        weights *= weights >= min(sampling.min_p, 1.0)
    if sampling.top_p < 1:
        nucleus = _top_p(weights, sampling.top_p)
        index = int(nucleus[_pick(weights[nucleus], uniform)]) if len(nucleus) else 0
    else:
        index = _pick(weights, uniform)
    return index if tokens is None else int(tokens[index])


def _top_p(weights: Array, cache: float) -> Array:
    """The indices of the fewest weights that reach `cache` of the total, ties by index."""
    total = float(weights.sum())
    # Weights below this cannot together fill the part that is cut, so they need no sorting.
    candidates = np.flatnonzero(weights > 0.5 * (1 - cache) * total / len(weights))
    if len(candidates) == 0:
        return candidates
    kept = weights[candidates]
    ranked = np.sort(kept)[::-1]
    last = min(int(ranked.cumsum(dtype=np.float64).searchsorted(cache * total)), len(ranked) - 1)
    inside = kept > ranked[last]
    inside[np.flatnonzero(kept == ranked[last])[: last + 1 - np.count_nonzero(inside)]] = True
    return np.asarray(candidates[inside])


def _pick(weights: Array, uniform: float) -> int:
    """Inverse-CDF sampling in two levels, since a cumulative sum of the vocabulary is slow."""
    bucket, uniform = _invert(np.add.reduceat(weights, range(0, len(weights), _BUCKET)), uniform)
    start = bucket * _BUCKET
    return start + _invert(weights[start : start + _BUCKET], uniform)[0]


def _invert(weights: Array, uniform: float) -> tuple[int, float]:
    """Return the index on which `uniform` falls, and how far into its weight."""
    totals = weights.cumsum(dtype=np.float64)
    if not totals[-1] > 0:  # every token is banned
        return 0, 0.0
    point = min(uniform * totals[-1], np.nextafter(totals[-1], 0))
    index = int(totals.searchsorted(point, side="right"))
    before = totals[index - 1] if index else 0.0
    return index, float((point - before) / (totals[index] - before))
