"""A JSON Lines file of one's own prompts, however an editor or a shell has saved it."""

import codecs
import json
import re
from dataclasses import dataclass

from ekiden.errors import EkidenError

MAX_FILE_BYTES = 256 * 2**20

_SHAPE = 'Write each line like {"prompt": "Hello"} or {"messages": [{"role": "user", ...}]}.'
# UTF-32's marks come first, as one of them starts with one of UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_LINE_END = re.compile(r"\r*\n|\r")  # not `splitlines`: a JSON string may hold U+2028
_PADDING = " \t\ufeff\xa0\x1a"  # joined files have a mark in the middle, and DOS adds Ctrl-Z


@dataclass(frozen=True, slots=True)
class Prompt:
    line: int
    fields: dict[str, object]  # of a request


def read_prompts(path: str) -> list[Prompt]:
    prompts = []
    for number, line in enumerate(_LINE_END.split(_read_text(path)), start=1):
        if text := line.strip(_PADDING):
            try:
                prompts.append(Prompt(number, _read_fields(text)))
            except EkidenError as error:
                raise EkidenError(f"{path}, line {number}: {error}") from None
    if not prompts:
        raise EkidenError(f"{path} has no prompts. {_SHAPE}")
    return prompts


def _read_text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise EkidenError(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_FILE_BYTES:
        raise EkidenError(f"{path} is over {MAX_FILE_BYTES >> 20} MiB. Use a part of it.")
    encoding = next((name for mark, name in _MARKS.items() if content.startswith(mark)), "utf-8")
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        before = content[: error.start].decode(encoding, errors="replace")
    else:
        before, nul, _ = text.partition("\0")  # as in UTF-16 with no mark
        if not nul:
            return text
    line = len(_LINE_END.split(before))
    raise EkidenError(f"{path}, line {line}: this is not {encoding.upper()}. Save it as UTF-8.")


def _read_fields(text: str) -> dict[str, object]:
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at")
        raise EkidenError(
            f"this is not JSON ({problem} at column {error.colno}). {_SHAPE}"
        ) from None
    except (RecursionError, ValueError):
        raise EkidenError("this is nested too deeply, or has too long a number.") from None
    entry = {"prompt": value} if isinstance(value, str) else value
    if not isinstance(entry, dict):
        raise EkidenError(f"this is neither an object nor a string. {_SHAPE}")
    names = ("prompt", "messages", "max_tokens")
    fields = {name: entry[name] for name in names if entry.get(name) is not None}
    _check(fields)
    return fields


def _check(fields: dict[str, object]) -> None:
    if ("prompt" in fields) == ("messages" in fields):
        raise EkidenError(f"it needs either a prompt or messages. {_SHAPE}")
    prompt, messages = fields.get("prompt"), fields.get("messages")
    if prompt is not None and not (prompt and (isinstance(prompt, str) or _all(prompt, int))):
        raise EkidenError("prompt must be text or a list of token ids, and not empty.")
    if messages is not None and not (messages and _all(messages, dict)):
        raise EkidenError('messages must be a list like [{"role": "user", "content": "Hello"}].')
    limit = fields.get("max_tokens", 1)
    if isinstance(limit, bool) or not isinstance(limit, int | float) or limit < 1 or limit % 1:
        raise EkidenError(f"max_tokens is {ascii(limit)[:40]}, but must be a whole number from 1.")
    if "max_tokens" in fields:
        fields["max_tokens"] = int(limit)  # pandas writes 16.0 in a column with gaps
    try:
        json.dumps(fields, ensure_ascii=False).encode()
    except UnicodeError:
        raise EkidenError("it has half of a character, as an unpaired \\ud800 escape.") from None


def _all(value: object, kind: type) -> bool:
    return isinstance(value, list) and all(type(item) is kind for item in value)
