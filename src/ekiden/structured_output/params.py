"""What form an answer must take: a JSON schema, a regular expression or a choice."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from ekiden.errors import InvalidRequestError
from ekiden.frontend import limits
from ekiden.frontend.validation import (
    JsonObject,
    RequestStruct,
    convert,
    expecting,
    invalid_value,
    is_deeper,
    too_long,
    without_nulls,
)

PARAM = "structured_outputs"

JsonSchema = Annotated[
    dict[Any, Any],
    expecting("a JSON schema, as an object"),
    Meta(
        description=f"A JSON schema of at most {limits.MAX_GRAMMAR_CHARACTERS:,} characters, "
        f"nested at most {limits.MAX_SCHEMA_DEPTH} levels deep."
    ),
]


@dataclass(frozen=True, kw_only=True, slots=True)
class StructuredOutputsParams:
    """The form of an answer, under vLLM's names. Give exactly one."""

    json: Mapping[str, Any] | str | None = None  # a JSON schema
    regex: str | None = None
    choice: Sequence[str] | None = None
    json_object: bool = False


_KINDS = [field.name for field in dataclasses.fields(StructuredOutputsParams)]


class StructuredOutputs(RequestStruct):
    """The form of the answer. Give exactly one field."""

    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "grammar": (),
        "structural_tag": (),
        "whitespace_pattern": (),
        "disable_additional_properties": (False,),
    }

    json: Annotated[Any, Meta(description="A JSON schema, as an object or as text.")] = None
    regex: Annotated[str, Meta(max_length=limits.MAX_GRAMMAR_CHARACTERS)] | None = None
    choice: Annotated[list[str], Meta(min_length=1, max_length=limits.MAX_OPTIONS)] | None = None
    json_object: bool = False

    def to_params(self) -> StructuredOutputsParams:
        """In the result, a schema is always an object."""
        given = (self.json, self.regex, self.choice)
        if sum(value is not None for value in given) + self.json_object != 1:
            raise InvalidRequestError(f"{PARAM} needs exactly one of {', '.join(_KINDS)}.", PARAM)
        if self.json is not None:
            return StructuredOutputsParams(json=check_schema(f"{PARAM}.json", _parse(self.json)))
        check_size(f"{PARAM}.choice", sum(map(len, self.choice or ())))
        return StructuredOutputsParams(
            regex=self.regex, choice=self.choice, json_object=self.json_object
        )


def asks_for_nothing(value: object) -> bool:
    return value is None or (isinstance(value, dict) and not without_nulls(value))


def check_structured_outputs(value: object) -> StructuredOutputsParams | None:
    """Take a `StructuredOutputsParams` or a dictionary, and return a validated copy."""
    if isinstance(value, StructuredOutputsParams):
        value = {name: getattr(value, name) for name in _KINDS}
    return None if asks_for_nothing(value) else convert(value, StructuredOutputs, PARAM).to_params()


def check_schema(param: str, value: object) -> JsonObject:
    """Return a copy. Only size and depth are checked: the grammar compiler judges the rest."""
    if not isinstance(value, dict):
        raise invalid_value(param, value, "a JSON schema, as an object")
    try:
        text = json.dumps(value, allow_nan=False)
    except RecursionError:
        raise _too_deep(param) from None
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(f"{param} is not JSON: {error}.", param) from None
    check_size(param, len(text))
    schema: JsonObject = json.loads(text)
    if is_deeper(schema, limits.MAX_SCHEMA_DEPTH):
        raise _too_deep(param)
    return schema


def check_size(param: str, characters: int) -> None:
    if characters > limits.MAX_GRAMMAR_CHARACTERS:
        raise too_long(param, characters, "characters", limits.MAX_GRAMMAR_CHARACTERS)


def _too_deep(param: str) -> InvalidRequestError:
    message = f"{param} is nested more than {limits.MAX_SCHEMA_DEPTH} levels deep. Use $defs."
    return InvalidRequestError(message, param)


def _parse(schema: object) -> object:
    if not isinstance(schema, str):
        return schema
    param = f"{PARAM}.json"
    check_size(param, len(schema))
    try:
        return json.loads(schema)
    except RecursionError:
        raise _too_deep(param) from None
    except ValueError as error:
        raise InvalidRequestError(f"{param} is not JSON: {error}.", param) from None
