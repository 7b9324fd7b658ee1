"""Reads OpenAI's messages into the form that chat templates expect."""

import json
from typing import Any

from ekiden.errors import InvalidRequestError
from ekiden.frontend.fields import checks, limits
from ekiden.frontend.fields.tools import read_function

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
_UNSUPPORTED = ("function_call", "audio")


def read_messages(value: object) -> list[Message]:
    listed = checks.array("messages", value, limits.MAX_MESSAGES)
    if not listed:
        raise InvalidRequestError("messages is empty. Send at least one.", "messages")
    return [_read_message(f"messages[{i}]", entry) for i, entry in enumerate(listed)]


def _read_message(param: str, value: object) -> Message:
    fields = checks.mapping(param, value)
    role = fields.get("role")
    if role not in ROLES:
        raise checks.wrong(f"{param}.role", role, "one of " + ", ".join(ROLES))
    for name in _UNSUPPORTED:
        if fields.get(name):
            raise InvalidRequestError(f"{name} is not supported. Leave it out.", f"{param}.{name}")
    content = fields.get("content", "" if role == "assistant" else None)
    if isinstance(content, list):
        parts = (_read_part(f"{param}.content[{i}]", part) for i, part in enumerate(content))
        content = "\n".join(parts)
    message: Message = {"role": role, "content": checks.string(f"{param}.content", content)}
    for name in ("name", "tool_call_id"):
        if name in fields:
            message[name] = checks.string(f"{param}.{name}", fields[name])
    for name in ("reasoning_content", "reasoning"):
        if name in fields:
            reasoning = checks.string(f"{param}.{name}", fields[name])
            message["reasoning"] = message["reasoning_content"] = reasoning
    param = f"{param}.tool_calls"
    if calls := checks.array(param, fields.get("tool_calls", []), limits.MAX_CALLS):
        if role != "assistant":
            raise InvalidRequestError("Only the assistant's messages have tool_calls.", param)
        message["tool_calls"] = [_read_call(f"{param}[{i}]", call) for i, call in enumerate(calls)]
    return message


def _read_part(param: str, value: object) -> str:
    fields = checks.mapping(param, value)
    if fields.get("type") != "text":
        raise checks.wrong(f"{param}.type", fields.get("type"), "'text', the only kind supported")
    return checks.string(f"{param}.text", fields.get("text"))


def _read_call(param: str, value: Any) -> dict[str, object]:
    function = read_function(param, value)
    name = checks.string(f"{param}.function.name", function.get("name"))
    arguments = function.get("arguments", "")
    if not isinstance(arguments, dict):
        arguments = _parse(checks.string(f"{param}.function.arguments", arguments))
    return {
        "id": checks.string(f"{param}.id", value.get("id") or ""),
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def _parse(arguments: str) -> object:
    """Templates want an object. Broken JSON stays text, so that a model can be told of its slip."""
    try:
        parsed = json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        return arguments
    if isinstance(parsed, dict) and not checks.is_deeper(parsed, limits.MAX_JSON_DEPTH):
        return parsed
    return arguments
