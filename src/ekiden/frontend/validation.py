"""Converts a client's JSON to typed values with msgspec, and explains what does not fit.

msgspec makes the checks that the annotations state. Around it, this module adds what OpenAI's
clients rely on: null means absent, 2.0 is an integer, and each error names its field in `param`.
"""

import re
import reprlib
from collections.abc import Mapping
from functools import cache
from numbers import Integral, Real
from typing import Any, ClassVar, TypeVar, overload

import msgspec
from msgspec import inspect as info

from ekiden.errors import InvalidRequestError

T = TypeVar("T")
JsonObject = dict[str, Any]

VERBATIM = msgspec.Meta(extra={"verbatim": True})  # for a value too large to walk in Python
DIGITS_TOO = msgspec.Meta(extra={"digits": True})  # for an integer that may be written as "42"

_ERROR_PATH = re.compile(r"`\$([^`]*)`$")
_MISSING_FIELD = re.compile(r"Object missing required field `(\w+)`")
_PATH_STEP = re.compile(r"\.(\w+)|\[(\d+)\]")


class RequestStruct(msgspec.Struct):
    # Fields that cannot be honoured, each with the values that ask for nothing.
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {}

    @classmethod
    def normalize(cls, fields: JsonObject) -> JsonObject:
        """Rewrite other accepted spellings before validation. `fields` must not be changed."""
        return fields


@overload
def convert(value: object, kind: type[T], param: str = "") -> T: ...
@overload
def convert(value: object, kind: object, param: str = "") -> Any: ...
def convert(value: object, kind: Any, param: str = "") -> Any:
    """`param` is the value's name in errors. A request's body has none."""
    declared = _type_info(kind)
    value = _normalize(value, declared, param)
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise _explain(str(error), value, declared, param) from None


def expecting(description: str) -> msgspec.Meta:
    """What an error says that a field must be, where its type alone would not say it well."""
    return msgspec.Meta(extra={"expected": description})


def quote(value: object) -> str:
    """A user's value, cut short and with control characters escaped, for use in a message."""
    shortener = reprlib.Repr()
    shortener.maxstring, shortener.maxlevel = 80, 2
    return shortener.repr(value)


def invalid_value(param: str, value: object, expected: str) -> InvalidRequestError:
    return InvalidRequestError(f"{param} must be {expected}, but is {quote(value)}.", param)


def too_long(param: str, length: int, unit: str, limit: int) -> InvalidRequestError:
    return InvalidRequestError(f"{param} has {length:,} {unit}, but the limit is {limit:,}.", param)


def check_unicode(param: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(
            f"{param} has half of a surrogate pair at character {error.start:,}. "
            "Send valid Unicode.",
            param,
        ) from None


def without_nulls(fields: Mapping[T, Any]) -> dict[T, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def is_deeper(value: JsonObject, levels: int) -> bool:
    """Whether parsed JSON has objects and lists nested more than this deep."""
    level: list[Any] = [value]
    for _ in range(levels):
        level = [
            child
            for parent in level
            for child in (parent.values() if type(parent) is dict else parent)
            if type(child) in (dict, list)
        ]
    return bool(level)


_type_info = cache(info.type_info)


@cache
def _field_types(struct: type) -> dict[str, info.Type]:
    declared = _type_info(struct)
    assert isinstance(declared, info.StructType)
    return {field.encode_name: field.type for field in declared.fields}


def _normalize(value: Any, declared: info.Type, param: str) -> Any:
    """Drop nulls and unknown fields, and make numbers plain. msgspec refuses what is left over."""
    if value is None or isinstance(value, bool):
        return value
    if _extra(declared, "verbatim"):
        try:
            msgspec.json.encode(value)  # the quickest search for lone surrogates
        except UnicodeEncodeError as error:
            check_unicode(param, error.object)
        return value
    kind = _member(declared, value)
    if isinstance(value, str):
        if _extra(declared, "digits") and value.isdecimal() and len(value) <= 10:
            return int(value)
        if isinstance(kind, info.StrType | info.LiteralType):
            check_unicode(param, value)
        elif not isinstance(kind, info.AnyType) and not value.isascii():
            # msgspec would encode it before refusing it, and fail on a lone surrogate.
            raise invalid_value(param, value, _describe(declared))
    elif isinstance(kind, info.IntType):
        if isinstance(value, Integral) or (isinstance(value, float) and value.is_integer()):
            return int(value)
    elif isinstance(kind, info.FloatType):
        if not isinstance(value, int) and isinstance(value, Real):  # a huge int would overflow
            return float(value)
    elif isinstance(kind, info.StructType):
        if not isinstance(value, dict):  # msgspec would index it, and skip `normalize`
            raise invalid_value(param, value, _describe(declared))
        return _normalize_struct(value, kind, param)
    elif isinstance(kind, info.ListType) and isinstance(value, list | tuple):
        if not _is_too_long(value, kind):
            item, indexed = kind.item_type, _has_fields(kind.item_type)
            return [
                _normalize(entry, item, f"{param}[{index}]" if indexed else param)
                for index, entry in enumerate(value)
            ]
    elif isinstance(kind, info.DictType) and _extra(kind.key_type, "digits"):
        return _normalize_id_map(value, kind, param)
    return value


def _normalize_struct(value: JsonObject, kind: info.StructType, param: str) -> JsonObject:
    struct = kind.cls
    assert issubclass(struct, RequestStruct)
    types, fields = _field_types(struct), {}
    for name, entry in struct.normalize(value).items():
        if entry is None:
            continue
        if name in types:
            fields[name] = _normalize(entry, types[name], _join(param, name))
        elif name == kind.tag_field:
            fields[name] = _normalize(entry, info.StrType(), _join(param, name))
        elif name in struct.UNSUPPORTED and entry not in struct.UNSUPPORTED[name]:
            message = f"{name}={quote(entry)} is not supported. Leave it out."
            raise InvalidRequestError(message, _join(param, name))
    return fields


def _normalize_id_map(value: Any, kind: info.DictType, param: str) -> Any:
    if not isinstance(value, dict) or _is_too_long(value, kind):
        return value
    return {
        _normalize(key, kind.key_type, param): _normalize(entry, kind.value_type, param)
        for key, entry in without_nulls(value).items()
    }


def _explain(message: str, value: Any, declared: info.Type, param: str) -> InvalidRequestError:
    """Follow msgspec's path, such as `$.messages[0].role`, to the value and type at fault."""
    steps = _PATH_STEP.findall(path[1]) if (path := _ERROR_PATH.search(message)) else []
    if missing := _MISSING_FIELD.match(message):
        steps.append((missing[1], ""))
    in_list = False  # the fault is in one entry of the list that `param` names
    for name, index in steps:
        kind = _member(declared, value)
        if isinstance(kind, info.StructType):
            param, value = _join(param, name), value.get(name)
            if name == kind.tag_field:
                tags = (m.tag for m in _members(declared) if isinstance(m, info.StructType))
                return invalid_value(param, value, "one of " + ", ".join(map(str, tags)))
            declared = _field_types(kind.cls)[name]
        elif isinstance(kind, info.ListType) and not _extra(declared, "expected"):
            declared, value = kind.item_type, list(value)[int(index)]
            in_list = not _has_fields(declared)
            param += "" if in_list else f"[{index}]"
        else:
            break
    if missing:
        return InvalidRequestError(f"{param} is required.", param)
    kind = _member(declared, value)
    if isinstance(kind, info.StrType | info.ListType | info.DictType) and _fits(kind, value):
        if kind.max_length is not None and len(value) > kind.max_length:
            unit = "characters" if isinstance(value, str) else "entries"
            return too_long(param, len(value), unit, kind.max_length)
        if kind.min_length and not value:
            return InvalidRequestError(f"{param} is empty. Send at least one entry.", param)
    if in_list:
        text = f"Each entry of {param} must be {_describe(declared)}, but one is {quote(value)}."
        return InvalidRequestError(text, param)
    return invalid_value(param, value, _describe(declared))


def _describe(declared: info.Type) -> str:
    if expected := _extra(declared, "expected"):
        return str(expected)
    match declared:
        case info.Metadata():
            return _describe(declared.type)
        case info.UnionType():
            members = (m for m in declared.types if not isinstance(m, info.NoneType))
            return " or ".join(dict.fromkeys(map(_describe, members)))
        case info.IntType(ge=int(least), le=int(greatest)):
            return f"an integer from {least:,} to {greatest:,}"
        case info.FloatType():
            return f"a number from {declared.ge:g} to {declared.le:g}"
        case info.BoolType():
            return "true or false"
        case info.StrType():
            return "a string"
        case info.LiteralType(values=(only,)):
            return f"{only!r}, the only kind supported"
        case info.LiteralType():
            return "one of " + ", ".join(map(str, declared.values))
        case info.ListType():
            return "a list"
    return "an object"


def _members(declared: info.Type) -> list[info.Type]:
    if isinstance(declared, info.Metadata):
        return _members(declared.type)
    if isinstance(declared, info.UnionType):
        return [member for part in declared.types for member in _members(part)]
    return [declared]


def _member(declared: info.Type, value: object) -> info.Type:
    """The member of a union that the value is meant to be."""
    members = _members(declared)
    if len(members) > 1:
        members = [member for member in members if _fits(member, value)] or members
    if len(members) > 1 and isinstance(value, dict):
        for member in members:
            if isinstance(member, info.StructType) and member.tag == value.get("type"):
                return member
    return members[0]


def _fits(kind: info.Type, value: object) -> bool:
    if isinstance(kind, info.StructType | info.DictType):
        return isinstance(value, dict)
    if isinstance(kind, info.ListType):
        return isinstance(value, list | tuple)
    if isinstance(kind, info.StrType | info.LiteralType):
        return isinstance(value, str)
    return isinstance(kind, info.IntType | info.FloatType) and isinstance(value, Real)


def _has_fields(declared: info.Type) -> bool:
    """`param` has the index of an object, as in `messages[0]`, but not of a string or number."""
    return any(isinstance(member, info.StructType) for member in _members(declared))


def _is_too_long(value: Any, kind: info.ListType | info.DictType) -> bool:
    return kind.max_length is not None and len(value) > kind.max_length


def _extra(declared: info.Type, key: str) -> object:
    return (
        declared.extra.get(key) if isinstance(declared, info.Metadata) and declared.extra else None
    )


def _join(param: str, name: str) -> str:
    return f"{param}.{name}" if param else name
