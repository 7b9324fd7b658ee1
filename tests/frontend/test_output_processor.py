"""Stop rules, against scripted outputs: a real engine cannot be told how to batch them."""

import asyncio
import random

from msgspec.structs import replace

from ekiden import SamplingParams
from ekiden.frontend.input_processor import InputProcessor
from ekiden.frontend.output_processor import OutputProcessor
from ekiden.protocol.requests import Logprob, Output


class ScriptedQueue:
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
        logprobs = tuple(Logprob(-token) for token in part)
        ending = finish if start + len(part) == len(tokens) else None
        if reads[-1] and rng.random() < 0.5:
            reads.append([])
        reads[-1].append(Output(job.request.id, 0, start, part, logprobs, ending))
        start += len(part)
    queue = ScriptedQueue(reads)
    processor = OutputProcessor(queue, tokenizer, [job])
    (whole,) = asyncio.run(processor.collect())
    assert processor.completion_tokens == len(whole.tokens)
    assert [-logprob.value for logprob in whole.logprobs] == whole.tokens
    return whole, queue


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


def test_single_tokens_give_the_same_answer_as_one_output(tokenizer):
    rng = random.Random(0)
    characters = tokenizer.encode("駅🏃é")  # in parts, which random choices leave malformed
    for _ in range(200):
        tokens = tuple(rng.choices([*characters, 1, rng.randrange(49152)], k=12))
        job = prepare(tokenizer, skip_special_tokens=rng.random() < 0.5)
        whole = Output(job.request.id, 0, 0, tokens, finish="length")
        singles = [Output(job.request.id, 0, i, (token,)) for i, token in enumerate(tokens)]
        singles[-1] = replace(singles[-1], finish="length")
        (expected,), (streamed,) = (
            asyncio.run(OutputProcessor(ScriptedQueue([outputs]), tokenizer, [job]).collect())
            for outputs in ([whole], singles)
        )
        assert streamed == expected
        assert streamed.text == tokenizer.decode(tokens, job.params.skip_special_tokens)


def test_a_stop_string_stops_the_engine_once(tokenizer):
    tokens = tokenizer.encode("one two" + " two" * 20)
    whole, queue = answer(tokenizer, tokens, random.Random(0), stop="tw")
    assert (whole.text, whole.stop_reason, queue.stopped) == ("one ", "tw", [0])


def test_a_stop_token_is_counted_but_not_shown(tokenizer):
    tokens = tokenizer.encode("one two three")
    whole, _ = answer(
        tokenizer, tokens, random.Random(0), "stop", stop_token_ids=tokens[-1:], stop="two thirds"
    )
    assert (whole.text, whole.tokens, whole.stop_reason) == ("one two", tokens, tokens[-1])


def test_an_answer_that_ends_inside_a_character_ends_with_a_replacement(tokenizer):
    whole, _ = answer(tokenizer, tokenizer.encode("a🏃")[:-1], random.Random(0))
    assert whole.text == "a\ufffd"


def test_no_choice_is_read_before_the_prompt_logprobs_have_come(tokenizer):
    job, logprobs = prepare(tokenizer, n=2, prompt_logprobs=0), (Logprob(-1.0),)
    second = Output(job.request.id, 1, 0, (7,), finish="length")
    first = Output(job.request.id, 0, 0, (8,), finish="length", prompt_logprobs=logprobs)
    processor = OutputProcessor(ScriptedQueue([[second], [first]]), tokenizer, [job])
    assert [delta.tokens for delta in asyncio.run(processor.read())] == [[8], [7]]
    assert processor.prompt_logprobs == [logprobs]
