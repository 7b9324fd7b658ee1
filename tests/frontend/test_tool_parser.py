import itertools
import random

import pytest

from ekiden.frontend.conversation import Tool, ToolChoice, choose_tools
from ekiden.frontend.tool_formats import OutputFormat
from ekiden.frontend.tool_parser import ToolParser

TOOLS = choose_tools([Tool(name, {}, False, {}) for name in "fg"], ToolChoice())
HERMES, LLAMA = OutputFormat("maybe", TOOLS, "hermes"), OutputFormat("never", TOOLS, "llama")
TRICKY = '{"a": ["}", "\\"</tool_call>"], "b": {}}'


def call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def split(output_format, pieces):
    parser, reasoning, content, calls = ToolParser(output_format), "", "", []
    for index, piece in enumerate(pieces, start=1):
        parts = parser.add(piece, last=index == len(pieces))
        reasoning, content = reasoning + parts.reasoning, content + parts.content
        for part in parts.calls:
            if part.name:
                calls.append((part.name, ""))
            assert part.index == len(calls) - 1
            calls[-1] = (calls[-1][0], calls[-1][1] + part.arguments)
    return reasoning, content, calls


@pytest.mark.parametrize(
    ("output_format", "text", "expected"),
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
            (output_format, text, ("", text, []))
            for output_format, text in [
                (HERMES, " a < b, and <think> comes late <tool_"),
                (HERMES, f"So {call('unknown', '{}')} it is"),
                (HERMES, 'A <tool_call> tag, or <tool_call>{"name": [1]} <tool_call>{"na'),
                (LLAMA, '{"name": "f", "age": 3}'),
                (LLAMA, 'Like {"name": "f", "parameters": {}}'),
            ]
        ),
    ],
)
def test_each_part_goes_to_its_field(output_format, text, expected):
    assert split(output_format, [text]) == expected
    if "python_tag" not in text:  # which is one token
        assert split(output_format, list(text)) == expected


@pytest.mark.parametrize("output_format", [HERMES, LLAMA, OutputFormat("begun", TOOLS, "llama")])
def test_the_way_text_is_cut_changes_nothing(output_format):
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
        assert split(output_format, pieces) == split(output_format, [text]), text
