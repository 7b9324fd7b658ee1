"""Reads `--prompts`: a JSON Lines file with a request on each line."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from ekiden.errors import EkidenError
from ekiden.text_files import read_text

MAX_FILE_BYTES = 256 * 2**20

_NOT_EMPTY = Meta(min_length=1)
_EXAMPLE = 'Write each line like {"prompt": "Hello"} or {"messages": [{"role": "user", ...}]}.'
_EXPECTED = {
    "prompt": "prompt must be text or a list of token ids, and not empty.",
    "messages": 'messages must be a list like [{"role": "user", "content": "Hello"}].',
    "max_tokens": "max_tokens must be a whole number from 1.",
    None: f"this is neither an object nor a string. {_EXAMPLE}",
}


class _Line(Struct, omit_defaults=True):
    prompt: Annotated[str, _NOT_EMPTY] | Annotated[list[int], _NOT_EMPTY] | None = None
    messages: Annotated[list[dict[str, Any]], _NOT_EMPTY] | None = None
    # A float, since pandas writes 16.0 in a column with gaps.
    max_tokens: Annotated[float, Meta(ge=1, multiple_of=1)] | None = None

    def __post_init__(self) -> None:
        if (self.prompt is None) == (self.messages is None):
            raise EkidenError(f"it needs either a prompt or messages. {_EXAMPLE}")
        self.max_tokens = self.max_tokens and int(self.max_tokens)


@dataclass(frozen=True, slots=True)
class Prompt:
    line: int
    fields: dict[str, object]  # of a request


def read_prompts(path: str) -> list[Prompt]:
    prompts = []
    for number, line in enumerate(read_text(Path(path), MAX_FILE_BYTES).split("\n"), start=1):
        if text := line.removeprefix("\ufeff").strip():  # joined files have a mark at each join
            try:
                prompts.append(Prompt(number, _read_fields(text)))
            except EkidenError as error:
                raise EkidenError(f"{path}, line {number}: {error}") from None
    if not prompts:
        raise EkidenError(f"{path} has no prompts. {_EXAMPLE}")
    return prompts


def _read_fields(text: str) -> dict[str, object]:
    try:
        value = json.loads(text)
        line = msgspec.convert({"prompt": value} if isinstance(value, str) else value, _Line)
        # Encoded once here, so that what cannot be sent is reported with its line number.
        return msgspec.json.decode(msgspec.json.encode(line), type=dict[str, object])
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise EkidenError(f"this is not JSON ({problem}). {_EXAMPLE}") from None
    except msgspec.ValidationError as error:
        field = re.search(r"at `\$\.(\w+)", str(error))
        raise EkidenError(_EXPECTED[field[1] if field else None]) from None
    except UnicodeError:
        raise EkidenError("it has half of a character, as an unpaired \\ud800 escape.") from None
    except (RecursionError, ValueError):
        raise EkidenError("this is nested too deeply, or has too long a number.") from None
