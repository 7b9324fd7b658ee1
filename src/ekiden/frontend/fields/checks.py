"""Checks of single untyped values. Each error names the field at fault."""

import reprlib
from numbers import Integral, Real
from typing import Any

from ekiden.errors import InvalidRequestError

Fields = dict[str, Any]  # of a request's body, as yet unchecked


def quote(value: object) -> str:
    """A user's value, cut short and with control characters escaped, for use in a message."""
    shortener = reprlib.Repr()
    shortener.maxstring, shortener.maxlevel = 80, 2
    return shortener.repr(value)


def wrong(param: str, value: object, expected: str) -> InvalidRequestError:
    return InvalidRequestError(f"{param} must be {expected}, but is {quote(value)}.", param)


def integer(param: str, value: Any, least: int, greatest: int) -> int:
    whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
    if not whole or isinstance(value, bool) or not least <= value <= greatest:
        raise wrong(param, value, f"an integer from {least:,} to {greatest:,}")
    return int(value)


def number(param: str, value: Any, least: float, greatest: float) -> float:
    real = isinstance(value, Real) and not isinstance(value, bool)
    if not (real and least <= value <= greatest):  # NaN fails every comparison
        raise wrong(param, value, f"a number from {least} to {greatest}")
    return float(value)


def boolean(param: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise wrong(param, value, "true or false")
    return value


def string(param: str, value: object, longest: int | None = None) -> str:
    if not isinstance(value, str):
        raise wrong(param, value, "a string")
    if longest is not None and len(value) > longest:
        raise wrong(param, value, f"at most {longest:,} characters long")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(
            f"{param} has half of a surrogate pair at character {error.start:,}. "
            "Send valid Unicode.",
            param,
        ) from None
    return value


def array(param: str, value: object, longest: int) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise wrong(param, value, "a list")
    _check_count(param, len(value), longest)
    return list(value)


def mapping(param: str, value: object, longest: int | None = None) -> dict[Any, Any]:
    """An object's entries, without the null ones: a null means the same as leaving one out."""
    if not isinstance(value, dict):
        raise wrong(param, value, "an object")
    if longest is not None:
        _check_count(param, len(value), longest)
    return {key: entry for key, entry in value.items() if entry is not None}


def is_deeper(value: dict[str, Any], levels: int) -> bool:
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


def _check_count(param: str, count: int, limit: int) -> None:
    if count > limit:
        raise InvalidRequestError(
            f"{param} has {count:,} entries, but the limit is {limit:,}.", param
        )
