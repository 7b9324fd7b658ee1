"""Splits an answer's text into reasoning, content and tool calls, as it comes.

Text is buffered until it is clear where it belongs, so chunk boundaries never change the result.
Whatever fails to be a call to a known tool stays in the content, as it was written.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from ekiden.frontend.conversation import TOOL_NAME_PATTERN
from ekiden.frontend.tool_formats import CALL, END_CALL, END_THINK, PYTHON_TAG, THINK, OutputFormat

_HEAD = re.compile(
    rf'\{{\s*"name"\s*:\s*"({TOOL_NAME_PATTERN})"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{{'
)
_HERMES_LEAD = re.compile(rf"\s*{CALL}\s*")
_LLAMA_LEAD = re.compile(rf"(?:[\s;]|{re.escape(PYTHON_TAG)})*")


@dataclass(slots=True)
class CallPart:
    index: int
    name: str | None  # only in a call's first part
    arguments: str = ""


@dataclass(slots=True)
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[CallPart] = field(default_factory=list)


class _Nesting:
    """Follows the depth of JSON text."""

    def __init__(self) -> None:
        self.depth = 0
        self._quoted = self._escaped = False

    def next_change(self, text: str, start: int) -> int | None:
        """Return the index after the next bracket. An unquoted `<` is a tag, and ends the JSON."""
        for index in range(start, len(text)):
            char = text[index]
            if self._escaped:
                self._escaped = False
            elif self._quoted:
                self._quoted, self._escaped = char != '"', char == "\\"
            elif char == '"':
                self._quoted = True
            elif char == "<":
                self.depth = 0
                return index
            elif char in "{[]}":
                self.depth += 1 if char in "{[" else -1
                return index + 1
        return None


class ToolParser:
    """A state machine. Each state consumes what it can, and returns whether to run again."""

    def __init__(self, output_format: OutputFormat) -> None:
        self._names = (
            {tool.name for tool in output_format.tools.allowed} if output_format.tools else set()
        )
        self._llama = output_format.call_format == "llama"
        self._buffer = ""
        self._parts = Parts()
        self._last = False
        self._trim = output_format.thinking == "begun"  # drop the whitespace that follows a marker
        self._calls = 0
        self._nesting = _Nesting()
        self._opening = self._scanned = 0  # where in the buffer a call starts, and how far read
        self._state: Callable[[], bool] = {
            "never": self._answer,
            "maybe": self._before_reasoning,
            "begun": self._reasoning,
        }[output_format.thinking]

    @property
    def called(self) -> bool:
        """Whether there are calls, and none is cut off."""
        return self._calls > 0 and self._state != self._arguments

    def add(self, text: str, last: bool) -> Parts:
        self._buffer += text
        self._parts, self._last = Parts(), last
        while True:
            if self._trim:
                self._buffer = self._buffer.lstrip()
                self._trim = not self._buffer
            if not self._state():
                return self._parts

    def _before_reasoning(self) -> bool:
        if (found := self._skip(THINK)) is None:
            return False
        self._state = self._reasoning if found else self._answer
        return True

    def _reasoning(self) -> bool:
        text, found = self._take_before(END_THINK)
        self._parts.reasoning += text
        if found:
            self._skip(END_THINK)
            self._state = self._answer
        return found

    def _answer(self) -> bool:
        if not self._names:
            self._state = self._plain
        elif self._llama:
            self._state = self._lead
        else:
            text, found = self._take_before(CALL)
            self._parts.content += text
            if not found:
                return False
            self._state = self._lead
        return True

    def _plain(self) -> bool:
        self._parts.content += self._take(len(self._buffer))
        return False

    def _lead(self) -> bool:
        lead = (_LLAMA_LEAD if self._llama else _HERMES_LEAD).match(self._buffer)
        assert lead is not None
        if lead.end() == len(self._buffer) and not self._last:
            return False
        if not self._buffer.startswith("{", lead.end()):
            return self._give_up(len(lead[0].rstrip()))
        self._nesting, self._state = _Nesting(), self._head
        self._opening = self._scanned = lead.end()
        return True

    def _head(self) -> bool:
        """Stream a call that starts with its name. Buffer any other until it is complete."""
        end = self._nesting.next_change(self._buffer, self._scanned)
        if end is None:
            self._scanned = len(self._buffer)
            return self._last and self._give_up(len(self._buffer))
        self._scanned = end
        if self._nesting.depth == 0:
            return self._whole_call(end)
        head = _HEAD.fullmatch(self._buffer, self._opening, end)
        if head and head[1] in self._names:
            self._take(end)
            self._start_call(head[1], "{")
            self._state = self._arguments
        return True

    def _arguments(self) -> bool:
        end = self._nesting.next_change(self._buffer, 0)
        if text := self._take(len(self._buffer) if end is None else end):
            if not self._parts.calls:
                self._parts.calls.append(CallPart(self._calls - 1, None))
            self._parts.calls[-1].arguments += text
        if self._nesting.depth <= 1:
            self._state = self._tail
        return end is not None

    def _tail(self) -> bool:
        if self._nesting.depth > 0:
            end = self._nesting.next_change(self._buffer, 0)
            self._take(len(self._buffer) if end is None else end)
            return end is not None
        if not self._llama and self._skip(END_CALL) is None:
            return False
        self._trim, self._state = True, self._answer
        return True

    def _whole_call(self, end: int) -> bool:
        try:
            call = json.loads(self._buffer[self._opening : end])
            name, arguments = call.get("name"), call.get("arguments", call.get("parameters"))
            if arguments is None and not self._llama:  # for Llama, that may be a plain answer
                arguments = {}
            text = json.dumps(arguments, allow_nan=False)
        except (ValueError, RecursionError):
            return self._give_up(end)
        if not (isinstance(name, str) and name in self._names and isinstance(arguments, dict)):
            return self._give_up(end)
        self._take(end)
        self._start_call(name, text)
        self._state = self._tail
        return True

    def _start_call(self, name: str, arguments: str) -> None:
        self._parts.calls.append(CallPart(self._calls, name, arguments))
        self._calls += 1

    def _give_up(self, end: int) -> bool:
        self._parts.content += self._take(end)
        self._state = self._plain if self._llama else self._answer
        return True

    def _take(self, end: int) -> str:
        taken, self._buffer = self._buffer[:end], self._buffer[end:]
        return taken

    def _take_before(self, marker: str) -> tuple[str, bool]:
        """Take the text that is surely before the marker and the whitespace that leads to it."""
        held = self._buffer
        if (start := held.find(marker)) >= 0:
            return self._take(len(held[:start].rstrip())), True
        if self._last:
            return self._take(len(held)), False
        begun = next(size for size in range(len(marker), -1, -1) if held.endswith(marker[:size]))
        return self._take(len(held[: len(held) - begun].rstrip())), False

    def _skip(self, marker: str) -> bool | None:
        """Drop the marker if it comes next. None means that it is too early to tell."""
        text = self._buffer.lstrip()
        if text.startswith(marker):
            self._buffer, self._trim = text[len(marker) :], True
            return True
        return None if marker.startswith(text) and not self._last else False
