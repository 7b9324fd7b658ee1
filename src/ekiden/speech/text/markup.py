"""Removes what should not be read aloud, in any language: Markdown, HTML tags and emoji."""

import html
import re
import unicodedata

_LINE_MARK = re.compile(r"#{1,6}|>+|[-*+\u2022]|\[[xX]?\]?|\]")
_EMOJI = re.compile("[\U0001f000-\U0001faff\u2600-\u27bf\u2b00-\u2bff\ufe00-\ufe0f\u20e3]")
_TAGS = "a|b|i|u|p|br|hr|em|strong|code|pre|div|span|ul|ol|li|h[1-6]|sub|sup|think"
_KEPT_SYMBOLS = "\u00b0"

_RULES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?:```|~~~)[\w+#-]*", " "),  # a fence, with its language
        (rf"</?(?:{_TAGS})(?: [^<>=]{{1,20}}=[^<>]*)? ?/?>", " "),
        (r"\]\([^\s)]*\)?", ""),  # a link's target
        (r"\[\^\w+\]", ""),  # a footnote
        (r"\bhttps?://(?:www\.)?([\w.-]*\w)(?:[/?#:]\S*?)?(?=[.,;:!?)>]*(?:\s|$))", r"\1"),
        (r"(?<=\d) ?\* ?(?=\d)", " \u00d7 "),
        (r"(?<=\d)\*\*(?=\d)", "^"),
        (r"\$\$+|\$([^\s\d$](?:[^$]*[^\s$])?)\$(?!\d)", r" \1 "),  # the marks around a formula
        (r":?-{3,}:?|={3,}", " "),  # rules, and the line under a table's head
        (r"\|", ","),
        (r"(?<!\S)[:;]-?[()DP](?!\S)", " "),  # a smiley
        (r"[*`]|~~|!(?=\[)", ""),
        (r"[_\[\]{}\\]|#(?!\d)(?<![CF]#)", " "),
        (r"\.{2,}|\u2026|(?<!\d) [-\u2013] | [-\u2013] (?!\d)|--|\u2014", ", "),
    )
]


def is_line_mark(word: str) -> bool:
    """A heading's, a quotation's or a list item's mark, when it starts a line."""
    return _LINE_MARK.fullmatch(word) is not None


def strip(text: str) -> str:
    text = _EMOJI.sub(" ", re.sub(r"&#?\w{1,8};", lambda found: html.unescape(found[0]), text))
    text = "".join(map(_visible, unicodedata.normalize("NFC", text)))
    for pattern, replacement in _RULES:
        text = pattern.sub(replacement, text)
    return text


def tidy(text: str) -> str:
    """Close up the spaces and the punctuation that removals leave behind."""
    text = re.sub(r" (?=[,.;:!?](?: |$))", "", " ".join(text.split()))
    text = re.sub(r",+(?=[,.;:!?])|(?<=[.;:!?]),+(?= |$)", "", text)
    return text.lstrip(",;:!? ")


def _visible(character: str) -> str:
    kind = unicodedata.category(character)
    if kind == "Cf":
        return ""  # such as a soft hyphen, which splits no word
    # espeak-ng takes some control characters as commands, and reads out pictures' names.
    return " " if kind[0] == "C" or (kind == "So" and character not in _KEPT_SYMBOLS) else character
