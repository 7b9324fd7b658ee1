"""Reads a text file that a user wrote: prompts, or a pipeline."""

import json
import re
from pathlib import Path

from ekiden.errors import EkidenError

_LINE_END = re.compile(r"\r{0,2}\n|\r")  # not `splitlines`: a JSON string may hold U+2028


def read_text(path: Path, max_bytes: int) -> str:
    """Take UTF-8, or UTF-16 as PowerShell writes it. Every line end becomes a line feed."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise EkidenError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > max_bytes:
        raise EkidenError(f"{path} is over the limit of {max_bytes:,} bytes.")
    try:
        return _LINE_END.sub("\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace")
        line = len(_LINE_END.split(before))
        raise EkidenError(
            f"{path}, line {line}: this is not {error.encoding.upper()}. Save it as UTF-8."
        ) from None
