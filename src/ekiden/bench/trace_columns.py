"""Reads a trace's numbers and times, however a spreadsheet has spelled them.

A column is read as a whole, since one cell may not tell 1.000 from 1,000 or a day from a month.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date

from ekiden.errors import EkidenError

MAX_TOKENS = 2**22
MAX_MILLISECONDS = 10**13

_DAY_SECONDS = 86_400
_SPREADSHEET_DAYS = (30_000, 80_000)  # from 1900: the years 1982 to 2119
_UNIX_SECONDS = (10**9, 10**10)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_GROUPED = re.compile(r"([1-9]\d{0,2}([.,'\u2019\s])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,](\d+))?")
_DECIMAL = re.compile(r"(\d+)(?:[.,](\d*))?")
_SCIENTIFIC = re.compile(r"\d[.,](\d+)[Ee]\+?(\d\d?)")
_MOMENT = re.compile(
    r"(?P<date>.{6,30}?)[T,\s]+(?P<hour>\d\d?):(?P<minute>[0-5]\d)"
    r"(?::(?P<second>[0-5]\d)(?:[.,](?P<fraction>\d{1,12}))?)?\s*(?P<half>[AP]M)?\s*"
    r"(?:Z|UTC|GMT)?(?:(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?",
    re.IGNORECASE,
)
_EXAMPLE = "Write it like 2023-11-16 18:15:46.680."
_RESTORE = "Use the original file, or format the column as yyyy-mm-dd hh:mm:ss.000 before saving."


@dataclass(frozen=True, slots=True)
class Column:
    name: str
    cells: list[tuple[int, str]] = field(default_factory=list)  # line number and text

    def error(self, cell: tuple[int, str], problem: str) -> EkidenError:
        line, text = cell
        value = repr(text[:40]) if text else "missing"
        return EkidenError(f"line {line}: {self.name} is {value}. {problem}")


def read_lengths(column: Column) -> list[int]:
    """A length of 0 becomes 1, the least that a server takes."""
    lengths = []
    for cell, number in zip(column.cells, _numbers(column), strict=True):
        if number is None or number > MAX_TOKENS or not number.is_integer():
            raise column.error(cell, f"It must be a whole number from 0 to {MAX_TOKENS:,}.")
        lengths.append(max(1, int(number)))
    return lengths


def read_milliseconds(column: Column) -> list[int]:
    """Returns microseconds."""
    times = []
    for cell, number in zip(column.cells, _numbers(column), strict=True):
        if number is None or number > MAX_MILLISECONDS:
            raise column.error(cell, f"It must be 0 to {MAX_MILLISECONDS:,} milliseconds.")
        times.append(round(1000 * number))
    return times


def read_hash_ids(column: Column) -> list[tuple[int, ...]]:
    lists = []
    for cell in column.cells:
        words = re.findall(r"[^,'\s]+", cell[1].removeprefix("[").removesuffix("]"))
        if not all(re.fullmatch(r"-?\d{1,20}(\.0+)?", word) for word in words):
            raise column.error(cell, "It must be a list of whole numbers, like [0, 1, 2].")
        lists.append(tuple(int(word.partition(".")[0]) % 2**64 for word in words))
    return lists


def _numbers(column: Column) -> list[float | None]:
    """One mark before three digits groups thousands, unless every cell has three decimals."""
    texts = [text for _, text in column.cells]
    decimals = all(re.fullmatch(r"\d+[.,]\d{3}", text) for text in texts)
    if decimals and all(map(_GROUPED.fullmatch, texts)):
        raise column.error(
            column.cells[0], "Its mark may be for thousands or for decimals. Write plain digits."
        )
    # A cell such as 0.125 or 1234.5 shows which mark is the decimal one.
    marks = {
        text[len(match[1])]
        for text in texts
        if (match := _DECIMAL.fullmatch(text)) and match[2] and not _GROUPED.fullmatch(text)
    }
    numbers: list[float | None] = []
    for cell in column.cells:
        text = cell[1]
        if match := _SCIENTIFIC.fullmatch(text):
            if len(match[1]) < int(match[2]):
                raise column.error(
                    cell, "A spreadsheet has rounded it. Save it with all its digits."
                )
            numbers.append(float(text.replace(",", ".")))
        elif (match := _GROUPED.fullmatch(text)) and match[2] not in marks:
            numbers.append(float(f"{match[1].replace(match[2], '')}.{match[3] or 0}"))
        else:
            numbers.append(float(text.replace(",", ".")) if _DECIMAL.fullmatch(text) else None)
    return numbers


def read_dates(column: Column) -> list[int]:
    """Returns microseconds from any fixed moment."""
    if _DECIMAL.fullmatch(column.cells[0][1]):
        return _serial_dates(column)
    dates, clocks, has_fractions = [], [], False
    first_cells: dict[str, tuple[int, str]] = {}
    for cell in column.cells:
        match = _MOMENT.fullmatch(cell[1])
        if not match and re.fullmatch(r"\d+:\d\d(:\d\d)?([.,]\d+)?\s*([AP]M)?", cell[1]):
            raise column.error(cell, f"A spreadsheet has cut off its date or hour. {_RESTORE}")
        if not match and any(_day(cell[1], order) for order in (True, False)):
            raise column.error(cell, f"A spreadsheet has cut off its time of day. {_RESTORE}")
        if not match or int(match["hour"]) > (12 if match["half"] else 23):
            raise column.error(cell, f"It is not a date and time. {_EXAMPLE}")
        if not match["second"]:
            raise column.error(cell, f"A spreadsheet has cut off its seconds. {_RESTORE}")
        has_fractions |= bool(match["fraction"])
        first_cells.setdefault(match["date"], cell)
        dates.append(match["date"])
        clocks.append(_clock_microseconds(match))
    days = _days(column, first_cells)
    times = [days[d] * _DAY_SECONDS * 10**6 + clock for d, clock in zip(dates, clocks, strict=True)]
    if not has_fractions and len(set(times)) < len(times):
        raise column.error(
            column.cells[0], f"Times cut to whole seconds would make false bursts. {_RESTORE}"
        )
    return times


def _clock_microseconds(match: re.Match[str]) -> int:
    hour = int(match["hour"])
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"].upper() == "PM")
    zone = 60 * int(match["zone_hour"] or 0) + int(match["zone_minute"] or 0)
    minutes = 60 * hour + int(match["minute"]) + (zone if match["sign"] == "-" else -zone)
    microseconds = int((match["fraction"] or "").ljust(6, "0")[:6])
    return (60 * minutes + int(match["second"])) * 10**6 + microseconds


def _days(column: Column, cells: dict[str, tuple[int, str]]) -> dict[str, int]:
    """Whether the day or the month comes first matters only if it changes the gaps."""
    readings = []
    for day_first in (True, False):
        days = {text: _day(text, day_first) for text in cells}
        if all(days.values()):
            first = min(days.values())
            readings.append({text: day - first for text, day in days.items()})
    if readings and readings[0] == readings[-1]:
        return readings[0]
    for text, cell in cells.items():
        if not (_day(text, True) or _day(text, False)):
            raise column.error(cell, f"It is not a date and time. {_EXAMPLE}")
    raise column.error(
        list(cells.values())[-1], f"Either the day or the month may come first. {_EXAMPLE}"
    )


def _day(text: str, day_first: bool) -> int:
    """The date's ordinal, or 0 if it is no date."""
    numbers = re.findall(r"\d+", text)
    words = re.findall(r"[a-z]{3,}", text.lower())
    months = [_MONTHS.index(word[:3]) + 1 for word in words if word[:3] in _MONTHS]
    with suppress(ValueError, OverflowError):
        if months:
            day, year = sorted(numbers, key=lambda number: len(number) == 4)
            month = str(months[0])
        elif numbers and len(numbers[0]) == 4:
            year, month, day = numbers
        else:
            day, month, year = numbers
            if not day_first and "." not in text:
                day, month = month, day
        return date(int(year) + 2000 * (len(year) == 2), int(month), int(day)).toordinal()
    return 0


def _serial_dates(column: Column) -> list[int]:
    """A spreadsheet's count of days, or Unix time."""
    values = _numbers(column)
    in_days = (values[0] or 0) < _UNIX_SECONDS[0]
    least, most = _SPREADSHEET_DAYS if in_days else _UNIX_SECONDS
    times = []
    for cell, value in zip(column.cells, values, strict=True):
        if value is None or not least <= value <= most:
            raise column.error(cell, f"It is not a date and time. {_EXAMPLE}")
        times.append(round(value * (_DAY_SECONDS if in_days else 1) * 10**6))
    # The eighth decimal of a day is about a millisecond.
    if in_days and not any(re.search(r"[.,]\d{8}", text) for _, text in column.cells):
        raise column.error(column.cells[0], f"A spreadsheet has rounded it to a number. {_RESTORE}")
    return times
