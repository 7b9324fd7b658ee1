"""Reads what form an answer must take: a JSON schema, a regular expression or a choice."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ekiden.errors import InvalidRequestError
from ekiden.frontend.fields import checks, limits

FIELD = "structured_outputs"

# vLLM's other settings, each with the values that ask for nothing but what we do anyway.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "grammar": (),
    "structural_tag": (),
    "whitespace_pattern": (),
    "disable_additional_properties": (False,),
}


@dataclass(frozen=True, kw_only=True, slots=True)
class StructuredOutputsParams:
    """The form of an answer, under vLLM's names. Give exactly one."""

    json: Mapping[str, Any] | str | None = None  # a JSON schema
    regex: str | None = None
    choice: Sequence[str] | None = None
    json_object: bool = False


_KINDS = [field.name for field in dataclasses.fields(StructuredOutputsParams)]


def read_structured(value: object) -> StructuredOutputsParams | None:
    """Return a checked copy, in which a schema is an object. An empty value asks for nothing."""
    if isinstance(value, StructuredOutputsParams):
        value = {name: getattr(value, name) for name in _KINDS}
    fields = checks.mapping(FIELD, value)
    for name, harmless in _UNSUPPORTED.items():
        if name in fields and fields[name] not in harmless:
            raise InvalidRequestError(f"{name} is not supported. Leave it out.", f"{FIELD}.{name}")
    if not fields:
        return None
    any_object = checks.boolean(f"{FIELD}.json_object", fields.get("json_object", False))
    if sum(name in fields for name in ("json", "regex", "choice")) + any_object != 1:
        raise InvalidRequestError(f"{FIELD} needs exactly one of {', '.join(_KINDS)}.", FIELD)
    if "json" in fields:
        return StructuredOutputsParams(json=read_schema(f"{FIELD}.json", _parse(fields["json"])))
    if "regex" in fields:
        regex = checks.string(f"{FIELD}.regex", fields["regex"], limits.MAX_GRAMMAR_CHARACTERS)
        return StructuredOutputsParams(regex=regex)
    if "choice" in fields:
        return StructuredOutputsParams(choice=_read_choices(f"{FIELD}.choice", fields["choice"]))
    return StructuredOutputsParams(json_object=True)


def read_response_format(value: object) -> StructuredOutputsParams | None:
    fields = checks.mapping("response_format", value)
    match fields.get("type"):
        case "text":
            return None
        case "json_object":
            return StructuredOutputsParams(json_object=True)
        case "json_schema":
            param = "response_format.json_schema"
            schema = checks.mapping(param, fields.get("json_schema")).get("schema")
            return StructuredOutputsParams(json=read_schema(f"{param}.schema", schema))
    raise checks.wrong(
        "response_format.type", fields.get("type"), "text, json_object or json_schema"
    )


def read_schema(param: str, value: object) -> dict[str, Any]:
    """Checks only size and depth. The rest is for the compiler to judge."""
    if not isinstance(value, dict):
        raise checks.wrong(param, value, "a JSON schema, as an object")
    try:
        text = json.dumps(value, allow_nan=False)
    except RecursionError:
        raise _too_deep(param) from None
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"{param} is not JSON: {error}.", param) from None
    check_size(param, len(text))
    schema: dict[str, Any] = json.loads(text)
    if checks.is_deeper(schema, limits.MAX_SCHEMA_DEPTH):
        raise _too_deep(param)
    return schema


def check_size(param: str, characters: int) -> None:
    if characters > limits.MAX_GRAMMAR_CHARACTERS:
        raise InvalidRequestError(
            f"{param} has {characters:,} characters, but the limit is "
            f"{limits.MAX_GRAMMAR_CHARACTERS:,}.",
            param,
        )


def _too_deep(param: str) -> InvalidRequestError:
    message = f"{param} is nested more than {limits.MAX_SCHEMA_DEPTH} levels deep. Use $defs."
    return InvalidRequestError(message, param)


def _parse(schema: object) -> object:
    if not isinstance(schema, str):
        return schema
    param = f"{FIELD}.json"
    check_size(param, len(schema))
    try:
        return json.loads(schema)
    except RecursionError:
        raise _too_deep(param) from None
    except ValueError as error:
        raise InvalidRequestError(f"{param} is not JSON: {error}.", param) from None


def _read_choices(param: str, value: object) -> list[str]:
    choices = [checks.string(param, c) for c in checks.array(param, value, limits.MAX_OPTIONS)]
    if not choices:
        raise InvalidRequestError(f"{param} is empty. Give at least one string.", param)
    check_size(param, sum(map(len, choices)))
    return choices
