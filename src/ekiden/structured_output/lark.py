"""Writes the grammar of an answer, in llguidance's variant of Lark."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from ekiden.frontend.conversation import Tool, Toolset
from ekiden.frontend.tool_formats import CALL, END_CALL, END_THINK, PYTHON_TAG, THINK, OutputFormat
from ekiden.structured_output.params import StructuredOutputsParams

# Given free whitespace, small models write nothing else until they run out of tokens.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANYTHING = "(?s:.*)"


def write_grammar(
    output_format: OutputFormat,
    form: StructuredOutputsParams | None,
    find_marker: Callable[[str], int | None],
) -> str | None:
    """None if the answer is unconstrained. `find_marker` gives a one-token marker's id."""
    tools = output_format.tools
    if form is None and not (
        tools and (tools.needs_grammar or output_format.call_format == "taught")
    ):
        return None
    writer = _Writer(find_marker)
    alternatives = []
    if form is not None and not (tools and tools.required):
        alternatives.append(writer.form(form))
    if tools:
        calls = writer.llama_calls if output_format.call_format == "llama" else writer.hermes_calls
        alternatives.append(calls(tools, form is None and not tools.required))
    reasoning = ""
    if output_format.thinking != "never":
        reasoning = f"{writer.text_through(END_THINK)} /\\n{{1,2}}/?"
    if output_format.thinking == "maybe":
        reasoning = f"({writer.marker(THINK)} {reasoning})?"
    return "\n".join([f"start: {reasoning} ({' | '.join(alternatives)})", *writer.rules])


class _Writer:
    """Each method returns an expression, and adds to `rules` whatever that refers to."""

    def __init__(self, find_marker: Callable[[str], int | None]) -> None:
        self.rules: list[str] = []
        self._find_marker = find_marker

    def form(self, form: StructuredOutputsParams) -> str:
        if form.regex is not None:
            from llguidance import regex_to_lark  # loaded only by servers that meet a grammar

            return f"/{regex_to_lark(form.regex, use_ascii='d')}/"
        if form.choice is not None:
            # As one terminal, many choices are one automaton and not a parser's item each.
            return self._rule(" | ".join(map(_literal, form.choice)), "CHOICE{}")
        return self._json(form.json if isinstance(form.json, Mapping) else {"type": "object"})

    def hermes_calls(self, tools: Toolset, or_text: bool) -> str:
        call = self._call(tools, "arguments")
        rest = f'"\\n" {call} "\\n" {self.marker(END_CALL)}'
        more = f'("\\n" {self.marker(CALL)} {rest})*' if tools.parallel else ""
        if or_text:
            return f"{self.text_through(CALL)} {rest} {more} | {self._text_without(CALL)}?"
        return f"{self.marker(CALL)} {rest} {more}"

    def llama_calls(self, tools: Toolset, or_text: bool) -> str:
        """One call, since Llama 3's templates refuse a history with more in one message."""
        call = self._call(tools, "parameters")
        if self._find_marker(PYTHON_TAG) is not None:
            call = f"{self.marker(PYTHON_TAG)}? {call}"
        return f"{call} | /\\s*[^{{;\\s]{_ANYTHING}/" if or_text else call

    def marker(self, text: str) -> str:
        token = self._find_marker(text)
        return _literal(text) if token is None else f"<[{token}]>"

    def text_through(self, marker: str) -> str:
        if self._find_marker(marker) is None:
            return self._rule(f"/{_ANYTHING}{_escape(marker)}/", "rule{}", "[lazy]")
        return f"{self._text_without(marker)}? {self.marker(marker)}"

    def _text_without(self, marker: str) -> str:
        # A marker counts when the answer is read even if it was spelt out in ordinary tokens.
        return self._rule(f"/(?s:.+)/ & ~/{_ANYTHING}{_escape(marker)}{_ANYTHING}/", "TEXT{}")

    def _call(self, tools: Toolset, key: str) -> str:
        # In JSON's own pieces: the lexer never backs up, so a longer literal would shut out a
        # `response_format` that starts in the same way.
        def words(*pieces: str) -> str:
            return " ".join(map(_literal, pieces))

        def one(tool: Tool) -> str:
            head = words(f'"{tool.name}"', ", ", f'"{key}"', ": ")
            return f"{head} {self._json(tool.parameters, lenient=not tool.strict)}"

        opening, each = words("{", '"name"', ": "), " | ".join(map(one, tools.allowed))
        return self._rule(f'{opening} ({each}) "}}"')

    def _json(self, schema: Mapping[str, Any], lenient: bool = False) -> str:
        options = _SPACING | {"lenient": lenient, "coerce_one_of": lenient}
        return self._rule("%json " + json.dumps({**schema, "x-guidance": options}))

    def _rule(self, body: str, pattern: str = "rule{}", attributes: str = "") -> str:
        name = pattern.format(len(self.rules))
        self.rules.append(f"{name}{attributes}: {body}")
        return name


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _escape(marker: str) -> str:
    return marker.replace("/", "\\/")
