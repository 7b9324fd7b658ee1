"""Reads a request's JSON body, within the limits on size, time and shape."""

import asyncio
import json
from typing import Any

from fastapi import Request

from ekiden.api.errors import ErrorResponse
from ekiden.errors import InvalidRequestError
from ekiden.frontend.fields.checks import is_deeper
from ekiden.frontend.fields.limits import (
    MAX_BODY_BYTES,
    MAX_BODY_SECONDS,
    MAX_JSON_CONTAINERS,
    MAX_JSON_DEPTH,
)


async def read_body(request: Request) -> bytearray:
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(MAX_BODY_SECONDS):
            async for chunk in request.stream():  # a chunked body declares no length
                body += chunk
                _check_size(len(body))
    except TimeoutError:
        message = f"The request's body did not arrive within {MAX_BODY_SECONDS} s."
        raise ErrorResponse(408, message, headers={"Connection": "close"}) from None
    return body


def parse_body(body: bytearray) -> dict[str, Any]:
    """The body's fields, without the null ones.

    NaN and lone surrogates get through, so that the check that refuses them can name the field.
    """
    too_deep = f"The body is nested more than {MAX_JSON_DEPTH} levels deep."
    # Parsing holds the GIL, and a million empty lists would stop every stream for a second.
    brackets = body.count(b"[") + body.count(b"{")
    if brackets > MAX_JSON_CONTAINERS and _count_containers(body) > MAX_JSON_CONTAINERS:
        raise InvalidRequestError(f"The body has over {MAX_JSON_CONTAINERS:,} objects and lists.")
    try:
        value = json.loads(body)
    except RecursionError:
        raise InvalidRequestError(too_deep) from None
    except (json.JSONDecodeError, UnicodeError) as error:
        raise InvalidRequestError(f"The body is not valid JSON: {error}.") from None
    except ValueError:
        raise InvalidRequestError("The body has a number with too many digits.") from None
    if not isinstance(value, dict):
        raise InvalidRequestError("The body must be a JSON object.")
    if brackets > MAX_JSON_DEPTH and is_deeper(value, MAX_JSON_DEPTH):
        raise InvalidRequestError(too_deep)
    return {name: entry for name, entry in value.items() if entry is not None}


def _count_containers(body: bytearray) -> int:
    """The opening brackets that are outside strings."""
    import numpy as np  # few servers ever get this far

    text = np.frombuffer(body.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    quoted = np.logical_xor.accumulate(text == ord('"'))
    return int(np.count_nonzero(((text == ord("[")) | (text == ord("{"))) & ~quoted))


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        message = f"The request's body is over the limit of {MAX_BODY_BYTES // 2**20} MiB."
        raise ErrorResponse(413, message, code="body_too_large")
