"""Turns a conversation into a prompt, as transformers' `apply_chat_template` does."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node, Scope
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ekiden.errors import InvalidRequestError
from ekiden.server import checks, limits

_ROLES = ("system", "developer", "user", "assistant")
_UNSUPPORTED_IN_MESSAGES = ("tool_calls", "function_call", "audio")
_END_MARK = "EKIDEN_OPEN_END "  # the space shows whether the template trims content


@dataclass(frozen=True, slots=True)
class Conversation:
    """As the user gave it: `ChatTemplate.render` checks the messages."""

    messages: object
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, object] = field(default_factory=dict)


class ChatTemplate:
    """A template comes with a download, so it runs in a sandbox, and its faults cost only chat."""

    def __init__(self, source: str | None, named_tokens: Mapping[str, str]) -> None:
        self._source = source or ""
        self._named_tokens = named_tokens

    @property
    def exists(self) -> bool:
        return bool(self._source)

    def render(self, conversation: Conversation) -> str:
        if not self.exists:
            raise InvalidRequestError(
                "This model has no chat template. Send it a plain prompt (/v1/completions).",
                "messages",
            )
        messages = self._read_messages(conversation.messages)
        continuing = conversation.continue_final_message
        if continuing:
            messages[-1]["content"] += _END_MARK
        variables = {
            **self._named_tokens,
            **conversation.chat_template_kwargs,
            "messages": messages,
            "tools": None,
            "documents": None,
            "add_generation_prompt": conversation.add_generation_prompt and not continuing,
        }
        try:
            text = self._compiled.render(variables)
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidRequestError(
                f"The model's chat template failed on these messages: {str(error)[:300]}",
                "messages",
            ) from None
        return _cut_at_mark(text) if continuing else text

    @cached_property
    def _compiled(self) -> jinja2.Template:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
        return environment.from_string(self._source)

    def _read_messages(self, value: object) -> list[dict[str, str]]:
        listed = checks.array("messages", value, limits.MAX_MESSAGES)
        if not listed:
            raise InvalidRequestError("messages is empty. Send at least one.", "messages")
        messages = [_read_message(f"messages[{i}]", entry) for i, entry in enumerate(listed)]
        if "developer" not in self._source:
            for message in messages:
                if message["role"] == "developer":
                    message["role"] = "system"
        return messages


def _read_message(param: str, value: object) -> dict[str, str]:
    fields = checks.mapping(param, value)
    role = fields.get("role")
    if role not in _ROLES:
        raise checks.wrong(f"{param}.role", role, "one of " + ", ".join(_ROLES))
    for name in _UNSUPPORTED_IN_MESSAGES:
        if fields.get(name):
            raise InvalidRequestError(f"{name} is not supported. Leave it out.", f"{param}.{name}")
    content = fields.get("content", "" if role == "assistant" else None)
    if isinstance(content, list):
        parts = (_read_part(f"{param}.content[{i}]", part) for i, part in enumerate(content))
        content = "\n".join(parts)
    message = {"role": role, "content": checks.string(f"{param}.content", content)}
    if "name" in fields:
        message["name"] = checks.string(f"{param}.name", fields["name"])
    return message


def _read_part(param: str, value: object) -> str:
    fields = checks.mapping(param, value)
    if fields.get("type") != "text":
        raise checks.wrong(f"{param}.type", fields.get("type"), "'text', the only kind supported")
    return checks.string(f"{param}.text", fields.get("text"))


def _cut_at_mark(text: str) -> str:
    before, mark, after = text.rpartition(_END_MARK.strip())
    if not mark:
        raise InvalidRequestError(
            "The model's chat template drops the last message, so it cannot be continued.",
            "continue_final_message",
        )
    return before if after.startswith(" ") else before.rstrip()


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only shows its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> Node:
        line = next(parser.stream).lineno
        return Scope(parser.parse_statements(("name:endgeneration",), True), lineno=line)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
