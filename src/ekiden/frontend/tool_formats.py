"""How a model marks its reasoning and its tool calls, as far as its chat template shows."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ekiden.frontend.conversation import Toolset

TemplateMessage = dict[str, Any]  # as a chat template reads it

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"  # Llama 3 may write this before a call

# "taught" is Hermes' format, for a template that has none of the formats that we can read.
CallFormat = Literal["hermes", "llama", "taught"]

_TOOL_PROMPT = """These tools are available, one on each line:
<tools>
{tools}
</tools>
To use a tool, write its name and its arguments like this, and then wait for the result:
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument": "its value"}}}}
</tool_call>"""


@dataclass(frozen=True, slots=True)
class OutputFormat:
    """The parts that one answer may have. By default it is all plain content."""

    thinking: Literal["never", "maybe", "begun"] = "never"
    tools: Toolset | None = None
    call_format: CallFormat = "hermes"

    @property
    def markers(self) -> tuple[str, ...]:
        thoughts = () if self.thinking == "never" else (THINK, END_THINK)
        return (*thoughts, CALL, END_CALL) if self.tools else thoughts


def call_format(template: str) -> CallFormat:
    in_xml = "<function=" in template or "<arg_key>" in template
    if CALL in template and "tools" in template and not in_xml:
        return "hermes"
    return "llama" if "ipython" in template and '"parameters"' in template else "taught"


def detect_output_format(template: str, prompt: str, tools: Toolset | None) -> OutputFormat:
    ending = prompt.rstrip()
    if END_THINK not in template or ending.endswith(END_THINK):
        return OutputFormat("never", tools, call_format(template))
    return OutputFormat(
        "begun" if ending.endswith(THINK) else "maybe", tools, call_format(template)
    )


def teach_tools(
    messages: Sequence[TemplateMessage], tools: Sequence[Mapping[str, Any]], has_system_role: bool
) -> list[TemplateMessage]:
    """Put tools, calls and results into the text of ordinary messages."""
    plain: list[TemplateMessage] = []
    for index, message in enumerate(messages):
        if message["role"] != "tool":
            plain.append(_inline_calls(message))
            continue
        result = f"<tool_response>\n{message['content']}\n</tool_response>"
        if index and messages[index - 1]["role"] == "tool":  # some templates make roles alternate
            plain[-1]["content"] += f"\n{result}"
        else:
            plain.append({"role": "user", "content": result})
    if not tools:
        return plain
    tool_prompt = _TOOL_PROMPT.format(tools="\n".join(_dump(tool["function"]) for tool in tools))
    first = plain[0]
    if first["role"] in ("system", "developer"):
        first["content"] += f"\n\n{tool_prompt}"
    elif has_system_role:
        plain.insert(0, {"role": "system", "content": tool_prompt})
    else:
        first["content"] = f"{tool_prompt}\n\n{first['content']}"
    return plain


def _inline_calls(message: TemplateMessage) -> TemplateMessage:
    plain = dict(message)
    if calls := plain.pop("tool_calls", None):
        written = [f"{CALL}\n{_dump(call['function'])}\n{END_CALL}" for call in calls]
        plain["content"] = "\n".join(filter(None, [plain["content"], *written]))
    return plain


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
