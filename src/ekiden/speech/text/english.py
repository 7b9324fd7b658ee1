"""Rewrites the English that espeak-ng would misread. It says plain numbers well by itself."""

import re
import unicodedata
from collections.abc import Callable


def _pairs(text: str) -> dict[str, str]:
    return dict(pair.split("=") for pair in re.split(r",\s*", text))


# Their full stop never ends a sentence.
_LEADING = _pairs(
    "Mr=Mister, Mrs=Missus, Ms=Miz, Dr=Doctor, Prof=Professor, St=Saint, Mt=Mount, Gen=General, "
    "Capt=Captain, Lt=Lieutenant, Sgt=Sergeant, Sen=Senator, Gov=Governor, Rev=Reverend, "
    "vs=versus, e.g=for example, i.e=that is, approx=approximately, cf=compare"
)
# These are abbreviations only before a number.
_NUMBERING = _pairs(
    "No=number, Fig=figure, Vol=volume, Ch=chapter, p=page, pp=pages, Jan=January, Feb=February, "
    "Mar=March, Apr=April, Aug=August, Sep=September, Sept=September, Oct=October, Nov=November, "
    "Dec=December"
)
_TRAILING = _pairs(
    "etc=et cetera, Jr=Junior, Sr=Senior, Inc=Incorporated, Ltd=Limited, Corp=Corporation, "
    "Ave=Avenue, Rd=Road, Blvd=Boulevard, Dept=Department"
)
# A + stands for the s of the plural.
_UNITS = _pairs(
    "km/h=kilometer+ per hour, m/s=meter+ per second, mph=mile+ per hour, km=kilometer+, "
    "cm=centimeter+, mm=millimeter+, m=meter+, kg=kilogram+, mg=milligram+, g=gram+, lb=pound+, "
    "lbs=pound+, oz=ounce+, ml=milliliter+, mL=milliliter+, ms=millisecond+, min=minute+, "
    "hr=hour+, hrs=hour+, KB=kilobyte+, MB=megabyte+, GB=gigabyte+, TB=terabyte+, Hz=hertz, "
    "kHz=kilohertz, MHz=megahertz, GHz=gigahertz, kW=kilowatt+, kWh=kilowatt hour+, ft=feet, "
    "tsp=teaspoon+, tbsp=tablespoon+, \u00b0C=degree+ Celsius, \u00b0F=degree+ Fahrenheit"
)
_MONEY = {
    "$": ("dollar", "cent", "cents"),
    "\u20ac": ("euro", "cent", "cents"),
    "\u00a3": ("pound", "penny", "pence"),
}
_SCALES = _pairs("k=thousand, K=thousand, m=million, M=million, B=billion, bn=billion, T=trillion")
_PARTS = _pairs("2=half, 3=third, 4=quarter, 5=fifth, 8=eighth, 10=tenth")
_ROMAN = _pairs("II=2, III=3, IV=4, VI=6, VII=7, VIII=8, IX=9, XI=11, XII=12, XIV=14, XVI=16")
_SIGNS = _pairs("<=less than, >=greater than, ^=to the power of, \u00d7=times, \u2192=to")
_LEANING = re.compile(
    r"an?|the|and|or|but|of|to|in|on|at|by|for|with|from|as|that|my|your|our|their|its|I|very", re.I
)
_MONTH = "January|February|March|April|May|June|July|August|September|October|November|December"
_NUMBER = r"\d+(?:,\d{3})*(?:\.\d+)?"
_ALONE, _ENDS = r"(?<![\w.,/:-])", r"(?![\w/-]|[.,:]\d)"


def is_abbreviation(word: str, following: str) -> bool:
    """Whether the full stop that ends this word lets its sentence go on."""
    stem = word.lstrip("(\"'*_\u201c")[:-1]
    if not word.endswith("."):
        return False
    if stem in _NUMBERING:
        return following.isdigit()
    initials = re.fullmatch(r"[A-HJ-Z]|(?:[A-Z]\.)+[A-Z]", stem) is not None
    return initials or stem in _LEADING or stem.lower() in ("e.g", "i.e")


def leans_forward(word: str) -> bool:
    """A pause after such a word sounds like a stumble."""
    return _LEANING.fullmatch(word) is not None


def spell_out(text: str) -> str:
    # An English voice would say "Chinese letter" for each character of another script.
    text = "".join(letter if _is_sayable(letter) else " " for letter in text)
    for pattern, replacement in _RULES:
        text = pattern.sub(replacement, text)
    return text


def _is_sayable(letter: str) -> bool:
    if letter.isascii() or not letter.isalpha():
        return True
    return unicodedata.name(letter, "").startswith(("LATIN", "GREEK", "MICRO"))


def _any(words: dict[str, str]) -> str:
    return "|".join(map(re.escape, sorted(words, key=len, reverse=True)))


def _money(found: re.Match[str]) -> str:
    (unit, cent, cents), amount, scale = _MONEY[found[1]], found[2], found[3] or found[4]
    if scale:
        return f"{amount} {_SCALES.get(scale, scale)} {unit}s"
    whole, _, part = amount.partition(".")
    if len(part) not in (0, 2):
        return f"{amount} {unit}s"
    words = [f"{whole} {unit}{'' if whole == '1' else 's'}"] if whole != "0" or not part else []
    if part and (int(part) or not words):
        words.append(f"{int(part)} {cent if int(part) == 1 else cents}")
    return " and ".join(words)


def _unit(found: re.Match[str]) -> str:
    return f"{found[1]} {_UNITS[found[2]].replace('+', '' if found[1] == '1' else 's')}"


def _ordinal(number: int) -> str:
    endings = {} if number in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}
    return f"{number}{endings.get(number % 10, 'th')}"


def _year(found: re.Match[str]) -> str:
    century, rest = divmod(int(found[1]), 100)
    if century == 20 and rest < 10:
        return "two thousands" if found[2] else found[1]
    if found[2] and rest % 10 == 0:
        tens = "hundreds tens twenties thirties forties fifties sixties seventies eighties nineties"
        return f"{century} {tens.split()[rest // 10]}"
    return f"{century} {'hundred' if not rest else f'oh {rest}' if rest < 10 else rest}"


def _clock(found: re.Match[str]) -> str:
    hour, minute, half = int(found[1]), int(found[2]), found[3] or ""
    if minute:
        return f"{hour} {'oh ' if minute < 10 else ''}{minute}{half}"
    return f"{hour}{half}" if half else f"{hour} o'clock"


def _fraction(found: re.Match[str]) -> str:
    if int(found[1]) >= int(found[2]):
        return f"{found[1]} over {found[2]}"
    return f"{found[1]} {_PARTS[found[2]]}{'' if found[1] == '1' else 's'}"


def _dash(found: re.Match[str]) -> str:
    """Between spaces it is a subtraction or a range, and a range goes upwards."""
    left, right = (float(number.replace(",", "")) for number in found.groups())
    return f"{found[1]} {'minus' if left >= right or '=' in found.string else 'to'} "


def _digits(found: re.Match[str]) -> str:
    return ", ".join(" ".join(group) for group in re.findall(r"\d+", found[0]))


_Replacement = str | Callable[[re.Match[str]], str]
_PATTERNS: list[tuple[str, _Replacement]] = [
    (r"(?<=[a-z] )St\.(?= [a-z]|,|$)", "Street"),
    (r"\b(E\.g|I\.e)\.", lambda found: found[0].lower()),
    (rf"(?<![\w.])({_any(_LEADING)})\.(?!\w)", lambda found: _LEADING[found[1]]),
    (rf"(?<![\w.])({_any(_NUMBERING)})\.(?= ?\d)", lambda found: _NUMBERING[found[1]]),
    (rf"\b({_any(_TRAILING)})\.($)?", lambda f: _TRAILING[f[1]] + ("" if f[2] is None else ".")),
    (r"(?<![\w.])([A-Z](?:\.[A-Z])*)\.(?= )", r"\1"),
    (r"#(?=\d)", "number "),
    (
        rf"{_ALONE}(\d{{4}})-(0[1-9]|1[0-2])-([0-3]\d){_ENDS}",
        lambda found: (
            f"{_MONTH.split('|')[int(found[2]) - 1]} {_ordinal(int(found[3]))}, {found[1]}"
        ),
    ),
    (
        rf"\b({_MONTH}) ([0-3]?\d){_ENDS}",
        lambda found: f"{found[1]} {_ordinal(int(found[2]))}",
    ),
    (rf"{_ALONE}(?:(?:\d-)?\d{{3}}-|\(\d{{3}}\) )?\d{{3}}-\d{{4}}(?<!00){_ENDS}", _digits),
    (r"\d{13,}", _digits),
    (rf"{_ALONE}({_NUMBER}) [-\u2013] (?=({_NUMBER})(?![\d:]))", _dash),
    (r"(?<=\d) [-\u2013] (?=\d)", " to "),
    (rf"{_ALONE}([$\u20ac\u00a3]?{_NUMBER})[-\u2013](?=[$\u20ac\u00a3]?\d+(?![\d-]))", r"\1 to "),
    (rf"{_ALONE}([0-2]?\d):([0-5]\d)(?![\d:])( ?[AaPp]\.?[Mm]\b)?", _clock),
    (
        rf"([$\u20ac\u00a3])({_NUMBER})(?: (thousand|[mb]illion|trillion)\b|({_any(_SCALES)})\b)?",
        _money,
    ),
    (r"(?<![\w.,/])1 ?ft\b", "1 foot"),
    (rf"(?<=\d) (?=[1-3]/[2-48]{_ENDS})", " and "),
    (rf"(?<![\w.,])({_NUMBER}) ?({_any(_UNITS)})(?![\w/'])", _unit),
    (rf"{_ALONE}(\d)/({_any(_PARTS)}){_ENDS}", _fraction),
    (rf"{_ALONE}(1[1-9]\d\d|20\d\d)('?s)?{_ENDS}(?! (?:dollar|euro|pound|percent))(?!%)", _year),
    (r"(?<=\d)(?<!\b0) ?x ?(?=\d)", " by "),
    (rf"(?<=[a-z] )({_any(_ROMAN)})\b", lambda found: _ROMAN[found[1]]),
    (r"~(?=\d)", "about "),
    (r"[-=]>", "\u2192"),
    (r"([<>])=", r" \1 or equal to "),
    (r"(?<= )[<>](?= ?\w)|(?<=\w)\^(?=\w)|[\u00d7\u2192]", lambda found: f" {_SIGNS[found[0]]} "),
    (r"[<>^~]", " "),
]
_RULES = [(re.compile(pattern), replacement) for pattern, replacement in _PATTERNS]
