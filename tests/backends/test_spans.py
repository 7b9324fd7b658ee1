"""Attention over several spans, which threads divide by span when a chunk has few rows."""

import random

import pytest

from ekiden.backends.cpu import batch
from tests.support import tiny_models
from tests.support.runner_harness import RunnerHarness, random_tokens


@pytest.mark.parametrize("max_parts", [batch.MAX_PARTS, 9])
@pytest.mark.parametrize("window", [None, 3, 256, 270])
def test_long_sequences_get_the_same_bits_in_chunks_of_any_size(monkeypatch, window, max_parts):
    monkeypatch.setattr(batch, "MAX_PARTS", max_parts)
    harness = RunnerHarness(
        tiny_models.cached("mistral", sliding_window=window), tokens=2500, threads=3
    )
    rng, tokens = random.Random(window), random_tokens(800)
    alone = harness.prompt_logprobs(tokens)
    pair = [harness.sequence(tokens), harness.sequence(tokens)]
    while waiting := [sequence for sequence in pair if sequence.done < len(tokens)]:
        harness.run(*((sequence, rng.choice((1, 2, 7, 16, 17))) for sequence in waiting))
    assert [sequence.logprobs for sequence in pair] == [alone, alone]
