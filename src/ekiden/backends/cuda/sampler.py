"""From rows of vocabulary scores to tokens and log probabilities. Only those leave the device."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from ekiden.backends.sampling_common import EXTREME, is_greedy, sharpness, uniform
from ekiden.protocol.forward_batch import SamplingMetadata
from ekiden.protocol.requests import Logprob

_PIECE_VALUES = 2**22  # of scores at once: sorting takes about 60 bytes for each
# Weights are integers, with this for the best token. A parallel running total of floats is neither
# repeatable nor monotonic, and could land on a token that was ruled out.
_UNIT = 2.0**40

T = TypeVar("T")


def score(scores: Tensor, wanted: Sequence[tuple[int, int, int]]) -> list[Logprob]:
    results = []
    for chunk in _pieces(scores, wanted):
        rows, targets, tops = zip(*chunk, strict=True)
        own, most = _finite(_rows(scores, rows)), max(tops)
        tokens = torch.tensor(targets, device=scores.device)[:, None]
        if most:
            best = own.sort(dim=1, descending=True, stable=True).indices
            tokens = torch.cat([tokens, best[:, :most]], 1)
        values = own.log_softmax(1).gather(1, tokens)
        for ids, logprobs, top in zip(tokens.tolist(), values.tolist(), tops, strict=True):
            pairs = tuple(zip(ids, logprobs, strict=True))
            results.append(Logprob(logprobs[0], pairs[1 : top + 1]))
    return results


def draw(
    scores: Tensor, wanted: Sequence[tuple[int, SamplingMetadata]]
) -> list[tuple[int, Logprob | None]]:
    tokens: list[int] = []
    for chunk in _pieces(scores, wanted):
        rows, draws = zip(*chunk, strict=True)
        tokens += _choose(_rows(scores, rows), draws).tolist()
    asked = {
        index: (row, tokens[index], top)
        for index, (row, draw) in enumerate(wanted)
        if (top := draw.sampling.logprobs) is not None
    }
    logprobs = dict(zip(asked, score(scores, list(asked.values())), strict=True))
    return [(token, logprobs.get(index)) for index, token in enumerate(tokens)]


def _choose(scores: Tensor, draws: Sequence[SamplingMetadata]) -> Tensor:
    """One token for each row, still on the device."""
    scores = _finite(scores)
    for row, draw in enumerate(draws):
        _adjust(scores[row], draw)
    tokens = scores.argmax(1)
    if rows := [row for row, draw in enumerate(draws) if not is_greedy(draw.sampling)]:
        index = torch.tensor(rows, device=scores.device)
        tokens[index] = _sample(scores[index], [draws[row] for row in rows])
    return tokens


def _pieces(scores: Tensor, wanted: Sequence[T]) -> Iterator[Sequence[T]]:
    step = max(_PIECE_VALUES // scores.shape[1], 1)
    return (wanted[start : start + step] for start in range(0, len(wanted), step))


def _rows(scores: Tensor, rows: Sequence[int]) -> Tensor:
    if list(rows) == list(range(rows[0], rows[0] + len(rows))):  # no copy, and no wait for one
        return scores[rows[0] : rows[0] + len(rows)]
    return scores[torch.tensor(rows, device=scores.device)]


def _finite(scores: Tensor) -> Tensor:
    """Always a copy."""
    return _bounded(scores.float())


def _bounded(values: Tensor) -> Tensor:
    return values.nan_to_num(-EXTREME).clamp_(-EXTREME, EXTREME).float()


def _adjust(scores: Tensor, draw: SamplingMetadata) -> None:
    """Apply the bias, then the penalties, then the bans and the mask, to one row."""
    sampling = draw.sampling

    def add(amounts: dict[int, float]) -> None:
        tokens = torch.tensor(list(amounts), device=scores.device)
        change = torch.tensor(list(amounts.values()), dtype=torch.float64, device=scores.device)
        scores[tokens] = _bounded(scores[tokens] + change)

    if sampling.logit_bias:
        add(dict(sampling.logit_bias))
    if (penalty := sampling.repetition_penalty) != 1:
        tokens = torch.tensor([*{*draw.prompt, *draw.output}], dtype=torch.int64).to(scores.device)
        seen = scores[tokens].double()
        scores[tokens] = _bounded(torch.where(seen > 0, seen / penalty, seen * penalty))
    each, once = sampling.frequency_penalty, sampling.presence_penalty
    if draw.output and (each or once):
        add({token: -(count * each + once) for token, count in Counter(draw.output).items()})
    # A checkpoint may name stop tokens that its own vocabulary lacks.
    if banned := [token for token in draw.banned if 0 <= token < len(scores)]:
        scores.index_fill_(0, torch.tensor(banned, device=scores.device), -torch.inf)
    if draw.grammar_bitmask:
        # A token beyond the mask's end is not allowed.
        mask = bytearray(draw.grammar_bitmask.ljust(len(scores) // 8 + 1, b"\0"))
        packed = torch.frombuffer(mask, dtype=torch.uint8).to(scores.device)
        bits = packed[:, None] >> torch.arange(8, dtype=torch.uint8, device=scores.device) & 1
        scores.masked_fill_(bits.view(-1)[: len(scores)] == 0, -torch.inf)


def _sample(scores: Tensor, draws: Sequence[SamplingMetadata]) -> Tensor:
    """Temperature, then min-p, top-k and top-p, each on what the one before left."""
    size, samplings = scores.shape[1], [draw.sampling for draw in draws]
    settings = [
        (sharpness(s), min(s.min_p, 1.0), min(s.top_k or size, size), s.top_p, uniform(draw))
        for s, draw in zip(samplings, draws, strict=True)
    ]
    columns = torch.tensor(settings, dtype=torch.float64, device=scores.device)
    sharp, least, most, share, chance = columns.chunk(5, 1)
    relative = ((scores - scores.amax(1, keepdim=True)) * sharp.float()).exp_()
    # The comparison also clears the NaN of a row in which every token is banned.
    weights = torch.where(relative >= least.float(), relative * _UNIT, 0.0).long()
    if any(0 < s.top_k < size or s.top_p < 1 for s in samplings):
        order = scores.sort(dim=1, descending=True, stable=True).indices
        rank = torch.arange(size, device=scores.device)
        ranked = weights.gather(1, order) * (rank < most.long())
        totals = ranked.cumsum(1)
        needed = (totals[:, -1:] * share).ceil_().long().clamp_(min=1)
        weights.scatter_(1, order, ranked * (totals - ranked < needed))
    # In the order of the tokens, as on the CPU, so that one seed gives one token on both.
    totals = weights.cumsum(1)
    point = torch.minimum((totals[:, -1:] * chance).long(), totals[:, -1:] - 1)
    return torch.searchsorted(totals, point, right=True)[:, 0]
