"""Finds the columns of a trace, in a CSV or JSON Lines file."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from ekiden.bench.trace_columns import (
    Column,
    read_dates,
    read_hash_ids,
    read_lengths,
    read_milliseconds,
)
from ekiden.errors import EkidenError
from ekiden.text_files import read_text

MAX_FILE_BYTES = 64 * 2**20
MAX_TITLE_LINES = 20

_AZURE = ("TIMESTAMP", "ContextTokens", "GeneratedTokens")
_MOONCAKE = ("timestamp", "input_length", "output_length", "hash_ids")  # the last may be left out


def read_rows(path: Path) -> Iterator[tuple[int, int, int, tuple[int, ...]]]:
    """Each request's time in microseconds, prompt length, answer length and hash ids."""
    text = read_text(path, MAX_FILE_BYTES).replace("\ufeff", "")  # joined files have several marks
    try:
        columns = _json_columns(text) if re.match(r"\s*[{\[]", text) else _csv_columns(text)
        times, prompts, outputs, *hashes = columns
        if not times.cells:
            raise EkidenError("there is a header, but no request under it.")
        return zip(
            read_dates(times) if times.name == _AZURE[0] else read_milliseconds(times),
            read_lengths(prompts),
            read_lengths(outputs),
            read_hash_ids(hashes[0]) if hashes else [()] * len(times.cells),
            strict=True,
        )
    except EkidenError as error:
        raise EkidenError(f"{path}, {error}") from None


def _json_columns(text: str) -> list[Column]:
    columns = [Column(name) for name in _MOONCAKE]
    for number, line in enumerate(text.split("\n"), start=1):
        if not line.strip():
            continue
        try:
            # Six decimals, so that 1.234 is not taken for a number with a thousands separator.
            fields = json.loads(line, parse_float=lambda digits: f"{float(digits):.6f}")
        except (ValueError, RecursionError):
            fields = None
        if not isinstance(fields, dict):
            raise EkidenError(
                f"line {number}: this is not a whole JSON object. Write one request on each line, "
                'like {"timestamp": 0, "input_length": 900, "output_length": 40}.'
            )
        for column in columns:
            value = fields.get(column.name)
            column.cells.append((number, "" if value is None else str(value).strip()))
    return columns


def _csv_columns(text: str) -> list[Column]:
    header_line, delimiter, header, names = _find_header(text)
    columns = {header.index(_key(name)): Column(name) for name in names if _key(name) in header}
    for place, column in columns.items():
        if header.count(header[place]) > 1:
            raise EkidenError(f"line {header_line}: two columns are named {column.name}.")
    first = next(iter(columns))
    rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in rows:
            cells = [cell.strip() for cell in row] + [""] * (len(header) - len(row))
            if rows.line_num <= header_line or not any(cells) or _key(cells[first]) == "timestamp":
                continue
            if any(cells[len(header) :]):
                raise EkidenError(
                    f"line {rows.line_num}: there are more cells than the header's {len(header)}. "
                    f"Put quotes around a value that has {delimiter!r} in it."
                )
            for place, column in columns.items():
                column.cells.append((rows.line_num, cells[place]))
    except csv.Error as error:
        raise EkidenError(f"line {rows.line_num}: {error}. Look for an unclosed quote.") from None
    return list(columns.values())


def _find_header(text: str) -> tuple[int, str, list[str], Sequence[str]]:
    """Its line number, its delimiter, its cells, and the column names of its format."""
    problem = "line 1: this is not a trace's header."
    for number, line in enumerate(islice(io.StringIO(text), MAX_TITLE_LINES + 1), start=1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:4096].replace("\0", "")], delimiter=delimiter))
            header = [_key(cell) for cell in cells]
            for names in (_AZURE, _MOONCAKE):
                missing = [name for name in names[:3] if _key(name) not in header]
                if not missing:
                    return number, delimiter, header, names
                if len(missing) == 1:
                    problem = f"line {number}: the header has no column {missing[0]}."
    raise EkidenError(
        f"{problem} A trace is a CSV file with {', '.join(_AZURE)}, "
        f"or JSON Lines with {', '.join(_MOONCAKE[:3])}."
    )


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
