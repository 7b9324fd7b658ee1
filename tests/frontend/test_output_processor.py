"""Stop rules, against scripted outputs: a real engine cannot be told how to batch them."""

import asyncio
import random

from ekiden import SamplingParams
from ekiden.frontend.input_processor import InputProcessor
from ekiden.frontend.output_processor import OutputProcessor
from ekiden.protocol.requests import Logprob, Output


class Script:
    def __init__(self, reads):
        self.reads = list(reads)
        self.stopped = []

    async def read(self):
        return self.reads.pop(0) if self.reads else []

    def stop(self, request_id, choice):
        self.stopped.append(choice)


def prepare(tokenizer, **params):
    return InputProcessor(tokenizer, 49152, 512, 512).prepare([5, 6], SamplingParams(**params))


def answer(tokenizer, tokens, rng, finish="length", **params):
    """Deliver `tokens` in outputs and reads of random sizes."""
    job = prepare(tokenizer, max_tokens=100, logprobs=0, **params)
    reads, start = [[]], 0
    while start < len(tokens):
        part = tuple(tokens[start : start + rng.randint(1, 4)])
        scores = tuple(Logprob(-token) for token in part)
        ending = finish if start + len(part) == len(tokens) else None
        if reads[-1] and rng.random() < 0.5:
            reads.append([])
        reads[-1].append(Output(job.request.id, 0, start, part, scores, ending))
        start += len(part)
    script = Script(reads)
    generation = OutputProcessor(script, tokenizer, [job])
    (whole,) = asyncio.run(generation.collect())
    assert generation.completion_tokens == len(whole.tokens)
    assert [-score.value for score in whole.logprobs] == whole.tokens
    return whole, script


def expected_cut(tokenizer, tokens, stops, min_tokens, keep):
    """The slow way: decode every prefix, and look for a stop string that ends in its last token."""

    def text_of(count):
        return tokenizer.decode(tokens[:count]).rstrip("\ufffd")

    for count in range(min_tokens + 1, len(tokens) + 1):
        before, text = text_of(count - 1), text_of(count)
        for start in range(len(text)):
            for stop in sorted(stops):
                if text.startswith(stop, start) and start + len(stop) > len(before):
                    return text[:start] + stop * keep, count, "stop"
    return text_of(len(tokens)), len(tokens), "length"


def test_stop_strings_cut_at_one_place_however_outputs_are_batched(tokenizer):
    rng, finishes = random.Random(0), set()
    pieces = ["a", "b", "ab", " a", "aab", "駅", "🏃"]
    for _ in range(600):
        tokens = [token for p in rng.choices(pieces, k=10) for token in tokenizer.encode(p)]
        stops = ["".join(rng.choices(pieces, k=rng.randint(1, 3))) for _ in range(2)]
        least, keep = rng.choice([0, 0, 3, 7]), rng.random() < 0.3
        whole, _ = answer(
            tokenizer, tokens, rng, stop=stops, min_tokens=least, include_stop_str_in_output=keep
        )
        expected = expected_cut(tokenizer, tokens, stops, least, keep)
        assert (whole.text, len(whole.tokens), whole.finish) == expected
        finishes.add(whole.finish)
    assert finishes == {"stop", "length"}


def test_a_stop_string_stops_the_engine_once(tokenizer):
    tokens = tokenizer.encode("one two" + " two" * 20)
    whole, script = answer(tokenizer, tokens, random.Random(0), stop="tw")
    assert (whole.text, whole.stop_reason, script.stopped) == ("one ", "tw", [0])


def test_a_stop_token_is_counted_but_not_shown(tokenizer):
    tokens = tokenizer.encode("one two three")
    whole, _ = answer(
        tokenizer, tokens, random.Random(0), "stop", stop_token_ids=tokens[-1:], stop="two thirds"
    )
    assert (whole.text, whole.tokens, whole.stop_reason) == ("one two", tokens, tokens[-1])


def test_an_answer_that_ends_inside_a_character_ends_with_a_replacement(tokenizer):
    whole, _ = answer(tokenizer, tokenizer.encode("a🏃")[:-1], random.Random(0))
    assert whole.text == "a\ufffd"


def test_no_choice_is_read_before_the_prompts_scores_have_come(tokenizer):
    job, scores = prepare(tokenizer, n=2, prompt_logprobs=0), (Logprob(-1.0),)
    second = Output(job.request.id, 1, 0, (7,), finish="length")
    first = Output(job.request.id, 0, 0, (8,), finish="length", prompt_logprobs=scores)
    generation = OutputProcessor(Script([[second], [first]]), tokenizer, [job])
    assert [delta.tokens for delta in asyncio.run(generation.read())] == [[8], [7]]
    assert generation.prompt_logprobs == [scores]
