"""Cuts text into clauses as it is written, so that the first is spoken before the last exists."""

import re
import unicodedata

from ekiden.speech.messages import Chunk, Style
from ekiden.speech.text import english, markup

MAX_WORDS = 30
MAX_WORD_CHARACTERS = 512  # a longer run with no space is cut anywhere
MAX_CLAUSE_WEIGHT = 240  # about 15 s of speech
_COMMA_WORDS = 8  # later on, shorter phrases stay with their sentence, which sounds better
_GRACE_WORDS = 3  # how far a cut may be put off to find a better word to end on

_CLOSERS = "\"')]}*_`~\u201d\u2019\u00bb"
_WIDE_STOPS = "\u3002\uff01\uff1f\uff0c\uff1b"  # no space follows these
_SENTENCE_ENDS = tuple(".!?\u2026\u0964\u061f\u3002\uff01\uff1f")
_PHRASE_ENDS = tuple(",;:\u2014\u060c\uff0c\uff1b")
_LIST_NUMBER = re.compile(r"\d{1,3}[.)]")
_PLAIN_PAUSE = re.compile(r"[^\W\d_]+[,!?]")  # as in "Sure,": no need to see what follows


class ClauseCutter:
    """The chunks depend on the text alone, and not on how it arrives.

    With `first_words`, the first clause is about that short, and each may be three times the last.
    """

    def __init__(self, style: Style, is_english: bool, first_words: int = MAX_WORDS) -> None:
        self._style = style
        self._english = is_english
        self._limit = first_words
        self._hurried = first_words < MAX_WORDS  # until the first clause is out
        self._clause: list[str] = []
        self._word = ""
        self._gap = ""  # the white space after the word: none, a space or a line break
        self._starts_line = True
        self._offset = 0

    def add(self, text: str, last: bool) -> list[Chunk]:
        """At least one chunk, which may be empty."""
        clauses = []
        for character in text:
            if character.isspace():
                self._gap = "\n" if character in "\r\n\u2028\u2029" else self._gap or " "
                continue
            full = len(self._word) >= MAX_WORD_CHARACTERS or self._word.endswith(tuple(_WIDE_STOPS))
            if (self._gap or full) and self._end_word(character):
                clauses += self._end_clause(self._starts_line)
            self._word += character
            if self._hurried and _PLAIN_PAUSE.fullmatch(self._word) and self._end_word(""):
                clauses += self._end_clause(ends_line=False)
        if last:
            self._end_word("")
            clauses += self._end_clause(ends_line=True)
        chunks = []
        for place, clause in enumerate(clauses or [""], 1):
            ends = last and place >= len(clauses)
            chunks.append(Chunk(self._style, self._offset, len(clause), ends, text=clause))
            self._offset += len(clause)
        return chunks

    def _end_word(self, following: str) -> bool:
        """Add the word, given the next one's first character. Return whether the clause ends."""
        word, started_line, ends_line = self._word, self._starts_line, self._gap == "\n"
        self._word, self._gap = "", ""
        if not word:
            self._starts_line |= ends_line
            return False
        self._starts_line = ends_line
        if started_line and not ends_line:
            if markup.is_line_mark(word):
                self._starts_line = True
                return False
            if _LIST_NUMBER.fullmatch(word):
                self._clause.append(word[:-1] + ",")
                return False
        self._clause.append(word)
        # A line that goes on in lower case was only wrapped.
        return (ends_line and not following.islower()) or self._is_pause(word, following)

    def _is_pause(self, word: str, following: str) -> bool:
        bare, count = word.rstrip(_CLOSERS), len(self._clause)
        if count >= self._limit + _GRACE_WORDS:
            return True
        if bare.endswith(_SENTENCE_ENDS):
            if self._english and english.is_abbreviation(bare, following):
                return False
            return not following.islower() or count >= self._limit
        if bare.endswith(_PHRASE_ENDS):
            return self._hurried or count >= min(_COMMA_WORDS, self._limit)
        leans = bare[-1:].isdigit() or (self._english and english.leans_forward(bare))
        return count >= self._limit and not leans

    def _end_clause(self, ends_line: bool) -> list[str]:
        text, self._clause = markup.strip(" ".join(self._clause)), []
        if self._english:
            text = english.spell_out(text)
        text = markup.tidy(text)
        if not any(character.isalnum() for character in text):
            return []
        if ends_line and text[-1].isalnum():
            text += "."  # a heading or a list item ends as a sentence does
        self._limit, self._hurried = min(3 * self._limit, MAX_WORDS), False
        return _wrap(text)


def _wrap(text: str) -> list[str]:
    """Bound the time that one chunk can take, whatever it holds."""
    pieces, start, weight = [], 0, 0
    for place, character in enumerate(text):
        kind = unicodedata.category(character)
        weight += 6 if kind[0] in "NS" or kind == "Lo" or character in "%&@/\\" else 1
        if weight >= MAX_CLAUSE_WEIGHT * (0.8 if character == " " else 1):
            pieces.append(text[start:place])
            start, weight = place, 0
    return [piece.strip() for piece in (*pieces, text[start:]) if piece.strip()]
