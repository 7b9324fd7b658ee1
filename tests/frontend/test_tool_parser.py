import itertools
import random

import pytest

from ekiden.frontend.fields.tools import read_tools
from ekiden.frontend.tool_formats import OutputFormat
from ekiden.frontend.tool_parser import ToolParser
from tests.support.tool_formats import tool

TOOLS = read_tools({"tools": [tool("f"), tool("g")]})
HERMES, LLAMA = OutputFormat("maybe", TOOLS, "hermes"), OutputFormat("never", TOOLS, "llama")
TRICKY = '{"a": ["}", "\\"</tool_call>"], "b": {}}'


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def split(shape, pieces):
    splitter, reasoning, content, calls = ToolParser(shape), "", "", []
    for place, piece in enumerate(pieces, start=1):
        parts = splitter.add(piece, last=place == len(pieces))
        reasoning, content = reasoning + parts.reasoning, content + parts.content
        for part in parts.calls:
            if part.name:
                calls.append((part.name, ""))
            assert part.index == len(calls) - 1
            calls[-1] = (calls[-1][0], calls[-1][1] + part.arguments)
    return reasoning, content, calls


@pytest.mark.parametrize(
    ("shape", "text", "expected"),
    [
        (HERMES, "<think>\nHm.\n</think>\n\nYes. ", ("Hm.", "Yes. ", [])),
        (HERMES, "<think>cut off </thi", ("cut off </thi", "", [])),
        (OutputFormat("begun"), "Hm.</think>Yes.", ("Hm.", "Yes.", [])),
        (HERMES, f"<think>{call('f', '{}')}</think>", (call("f", "{}"), "", [])),
        (HERMES, f"Wait.\n{call('f', TRICKY)}", ("", "Wait.", [("f", TRICKY)])),
        (HERMES, f"{call('f', '{}')}\n{call('g', '{}')}\n", ("", "", [("f", "{}"), ("g", "{}")])),
        (HERMES, '<tool_call>{"arguments": {"a":1}, "name": "f"}', ("", "", [("f", '{"a": 1}')])),
        (HERMES, '<tool_call>{"name": "f"}</tool_call>', ("", "", [("f", "{}")])),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a', ("", "", [("f", '{"a')])),
        (HERMES, '<tool_call>{"name": "f", "arguments": {}</tool_call>.', ("", ".", [("f", "{}")])),
        (LLAMA, f'{{"name": "f", "parameters": {TRICKY}}}', ("", "", [("f", TRICKY)])),
        (
            LLAMA,
            '<|python_tag|>{"name": "f", "parameters": {}}; '
            '{"type": "function", "name": "g", "parameters": {}}',
            ("", "", [("f", "{}"), ("g", "{}")]),
        ),
        *(
            (shape, text, ("", text, []))
            for shape, text in [
                (HERMES, " a < b, and <think> comes late <tool_"),
                (HERMES, f"So {call('unknown', '{}')} it is"),
                (HERMES, 'A <tool_call> tag, or <tool_call>{"name": [1]} <tool_call>{"na'),
                (LLAMA, '{"name": "f", "age": 3}'),
                (LLAMA, 'Like {"name": "f", "parameters": {}}'),
            ]
        ),
    ],
)
def test_each_part_goes_to_its_field(shape, text, expected):
    assert split(shape, [text]) == expected
    if "python_tag" not in text:  # which is one token
        assert split(shape, list(text)) == expected


@pytest.mark.parametrize("shape", [HERMES, LLAMA, OutputFormat("begun", TOOLS, "llama")])
def test_the_way_text_is_cut_changes_nothing(shape):
    rng = random.Random(0)
    atoms = [
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        call("f", TRICKY),
        *' \n{}[]"\\<;a',
    ]
    atoms += ['{"name": "g", "parameters": {', '{"name": "f"', "}}"]
    for _ in range(2000):
        text = "".join(rng.choices(atoms, k=rng.randint(1, 9)))
        cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=12)), len(text)]
        pieces = [text[start:end] for start, end in itertools.pairwise(cuts)]
        assert split(shape, pieces) == split(shape, [text]), text
