"""From a request's fields to masks and back to parts, with random tokens in place of a model."""

import asyncio
import json
import random

import jsonschema
import numpy as np
import pytest

from ekiden.api.openai.chat import process_chat
from ekiden.api.openai.requests import ChatCompletionRequest
from ekiden.frontend.input_processor import InputProcessor
from ekiden.frontend.output_processor import OutputProcessor
from ekiden.frontend.tokenizer import Tokenizer
from ekiden.frontend.validation import convert
from ekiden.models.loader.files import tokenizer_json
from ekiden.protocol.events import ComputeMask
from ekiden.protocol.requests import Output
from ekiden.structured_output.bitmask import GrammarBitmasks
from tests.support.tool_formats import CLOCK, HERMES, LLAMA, WEATHER, dress

VOCAB_SIZE, END = 49152, 2
KINDS = {"hermes": (HERMES, True), "spelt out": (HERMES, False), "llama": (LLAMA, True)}
ONLY_CLOCK = {"type": "function", "function": {"name": "get_time"}}
NAMED = {"type": "object", "properties": {"name": {"enum": ["get_time", "x"]}, "n": {"const": 1}}}
NAMED |= {"required": ["name", "n"], "additionalProperties": False}
FORMAT = {"type": "json_schema", "json_schema": {"schema": NAMED}}


class Writer:
    def __init__(self, folder):
        self.tokenizer = Tokenizer(folder)
        self.masks = GrammarBitmasks(lambda: tokenizer_json(folder), VOCAB_SIZE, kept_sequences=1)
        self.serial = 0

    def process(self, **fields):
        fields["messages"] = [{"role": "user", "content": "Hi"}]
        processor = InputProcessor(self.tokenizer, VOCAB_SIZE, 2048, 2048)
        return process_chat(convert(fields, ChatCompletionRequest), processor)

    def allowed(self, processed, output, sequence):
        ask = ComputeMask(sequence, processed.request.goal.grammar, tuple(output), ())
        packed = np.frombuffer(self.masks.compute(ask, lambda: True), np.uint8)
        return np.unpackbits(packed, bitorder="little")

    def write(self, processed, rng):
        """Any tokens that the masks allow, with a leaning towards markers and the end."""
        self.serial += 1
        wishes = ["<think>", "</think>", "<tool_call>", "<|python_tag|>", "{", "\n", "<|im_end|>"]
        output, wish = [], []
        while output[-1:] != [END]:
            allowed = self.allowed(processed, output, self.serial)
            if not wish and rng.random() < 0.7:
                wish = self.tokenizer.encode(rng.choice(wishes))
            if wish and allowed[wish[0]]:
                output.append(wish.pop(0))
            else:
                wish = []
                output.append(int(rng.choice(np.flatnonzero(allowed))))
        return output

    def parts(self, processed, output):
        class Once:
            async def read(self):
                return [Output(processed.request.id, 0, 0, tuple(output), finish="stop")]

        return asyncio.run(OutputProcessor(Once(), self.tokenizer, [processed]).collect())[0]


@pytest.fixture(scope="module", params=KINDS)
def writer(request, default_folder, tmp_path_factory):
    return Writer(dress(default_folder, tmp_path_factory.mktemp("text"), *KINDS[request.param]))


@pytest.mark.parametrize(
    ("fields", "names", "counts"),
    [
        ({"tool_choice": "required"}, {"get_weather", "get_time"}, range(1, 99)),
        ({"tool_choice": ONLY_CLOCK}, {"get_time"}, [1]),
        ({"tool_choice": ONLY_CLOCK, "chat_template_kwargs": {"eager": True}}, {"get_time"}, [1]),
        ({"parallel_tool_calls": False}, {"get_weather", "get_time"}, [0, 1]),
        ({"response_format": FORMAT}, {"get_weather", "get_time"}, range(99)),
        (
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "allowed_tools": {"mode": "auto", "tools": [ONLY_CLOCK]},
                }
            },
            {"get_time"},
            range(99),
        ),
    ],
)
def test_whatever_the_masks_allow_is_read_as_what_was_promised(writer, fields, names, counts):
    processed, rng, called, seen = (
        writer.process(tools=[WEATHER, CLOCK], **fields),
        random.Random(0),
        [],
        set(),
    )
    schemas = {t["function"]["name"]: t["function"]["parameters"] for t in (WEATHER, CLOCK)}
    for _ in range(12):
        answer = writer.parts(processed, writer.write(processed, rng))
        assert len(answer.calls) in counts
        assert answer.called == bool(answer.calls)
        for call in answer.calls:
            jsonschema.validate(json.loads(call.arguments), schemas[call.name])
            called.append(call.name)
        if "response_format" in fields and not answer.calls:
            jsonschema.validate(json.loads(answer.text), NAMED)
        elif 0 not in counts:
            assert answer.text == ""
        seen.add(bool(answer.calls))
    assert set() < set(called) <= names
    assert (False in seen) == (0 in counts)


def test_a_rebuilt_matcher_gives_the_masks_of_the_one_that_was_lost(writer):
    processed = writer.process(tools=[WEATHER, CLOCK], tool_choice="required")
    output = writer.write(processed, random.Random(1))
    kept = [writer.allowed(processed, output[:end], -1) for end in range(len(output))]
    for end, mask in enumerate(kept):  # with room for one matcher, each evicts the other
        assert (writer.allowed(processed, output[:end], -2 - end % 2) == mask).all()
