"""Reads `tools`, `tool_choice` and `parallel_tool_calls`."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ekiden.errors import InvalidRequestError
from ekiden.frontend.fields import checks, limits
from ekiden.frontend.fields.structured import check_size, read_schema

NAME_PATTERN = r"[A-Za-z0-9_.-]{1,128}"


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    parameters: dict[str, Any]
    strict: bool


@dataclass(frozen=True, slots=True)
class Toolset:
    declared: Sequence[Mapping[str, Any]]  # as the client wrote them, for the prompt
    allowed: Sequence[Tool]
    required: bool
    parallel: bool

    @property
    def needs_grammar(self) -> bool:
        """Whether a model that is left to itself could break what the client was promised."""
        return (
            self.required
            or not self.parallel
            or len(self.allowed) < len(self.declared)
            or any(tool.strict for tool in self.allowed)
        )


def read_tools(fields: Mapping[str, Any]) -> Toolset | None:
    """None if the model is to call nothing."""
    declared = checks.array("tools", fields.get("tools", []), limits.MAX_TOOLS)
    tools: dict[str, Tool] = {}
    size = 0
    for place, entry in enumerate(declared):
        tool = _read_tool(f"tools[{place}]", entry)
        if tools.setdefault(tool.name, tool) is not tool:
            raise InvalidRequestError(f"Two tools are named {tool.name}.", "tools")
        check_size("tools", size := size + len(json.dumps(tool.parameters)))
    parallel = checks.boolean("parallel_tool_calls", fields.get("parallel_tool_calls", True))
    mode, names = _read_choice(fields.get("tool_choice", "auto"), list(tools))
    if mode in ("required", "function") and not names:
        raise InvalidRequestError("tool_choice asks for a call, but has no tools.", "tool_choice")
    if mode == "none" or not names:
        return None
    allowed = [tools[name] for name in dict.fromkeys(names)]
    return Toolset(declared, allowed, mode != "auto", parallel and mode != "function")


def read_function(param: str, value: object) -> dict[str, Any]:
    """The inner object of `{"type": "function", "function": {...}}`."""
    fields = checks.mapping(param, value)
    if (kind := fields.get("type", "function")) != "function":
        raise checks.wrong(f"{param}.type", kind, "'function', the only kind supported")
    return checks.mapping(f"{param}.function", fields.get("function"))


def _read_tool(param: str, value: object) -> Tool:
    function, param = read_function(param, value), f"{param}.function"
    name = checks.string(f"{param}.name", function.get("name"))
    if not re.fullmatch(NAME_PATTERN, name):
        raise checks.wrong(f"{param}.name", name, "1 to 128 letters, digits, '_', '.' or '-'")
    checks.string(f"{param}.description", function.get("description", ""))
    schema = read_schema(f"{param}.parameters", function.get("parameters", {}))
    if schema.get("type", "object") != "object":
        raise checks.wrong(f"{param}.parameters.type", schema["type"], "'object'")
    strict = checks.boolean(f"{param}.strict", function.get("strict", False))
    return Tool(name, _close(schema) | {"type": "object"}, strict)


def _close(schema: dict[str, Any]) -> dict[str, Any]:
    """A function takes the arguments that it lists, though a schema allows others by default."""
    plain = {"type", "properties", "required", "title", "description", "$defs", "$schema"}
    listed, required = schema.get("properties", {}), schema.get("required", [])
    if not (schema.keys() <= plain and isinstance(listed, dict) and isinstance(required, list)):
        return schema
    bare = "type" in schema and "properties" not in schema  # any object at all
    if bare or not all(isinstance(name, str) and name in listed for name in required):
        return schema
    return schema | {"additionalProperties": False}


def _read_choice(value: object, names: list[str]) -> tuple[str, list[str]]:
    """Return the mode, and the names of the tools that it applies to."""
    if isinstance(value, str) and value in ("none", "auto", "required"):
        return value, names
    if not isinstance(value, dict):
        raise checks.wrong("tool_choice", value, "none, auto, required or an object")
    if value.get("type") != "allowed_tools":
        return "function", [_read_name("tool_choice", value, names)]
    param = "tool_choice.allowed_tools"
    fields = checks.mapping(param, value.get("allowed_tools"))
    if (mode := fields.get("mode")) not in ("auto", "required"):
        raise checks.wrong(f"{param}.mode", mode, "auto or required")
    listed = checks.array(f"{param}.tools", fields.get("tools"), limits.MAX_TOOLS)
    return mode, [_read_name(f"{param}.tools[{i}]", entry, names) for i, entry in enumerate(listed)]


def _read_name(param: str, value: object, names: list[str]) -> str:
    name = read_function(param, value).get("name")
    if name not in names:
        raise checks.wrong(f"{param}.function.name", name, "the name of one of the tools")
    return str(name)
