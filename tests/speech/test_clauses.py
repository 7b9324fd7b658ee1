import random

import pytest

from ekiden.speech.messages import Style
from ekiden.speech.text.clauses import MAX_CLAUSE_WEIGHT, MAX_WORDS, ClauseCutter


def cut(*pieces, english=True, first_words=MAX_WORDS):
    cutter = ClauseCutter(Style("any"), english, first_words)
    chunks = [chunk for piece in pieces for chunk in cutter.add(piece, False)] + cutter.add(
        "", True
    )
    assert [chunk.last for chunk in chunks].index(True) == len(chunks) - 1
    return [chunk.text for chunk in chunks if chunk.length]


SPOKEN = {
    "It costs $1,234.50, or $0.99.": ["It costs 1,234 dollars and 50 cents, or 99 cents."],
    "From $1 to £2.5 million or €3bn": ["From 1 dollar to 2.5 million pounds or 3 billion euros."],
    "In 1984, 1905, 2007 and the 1990s.": ["In 19 84, 19 oh 5, 2007 and the 19 nineties."],
    "Pi is 3.14. It is -5°C.": ["Pi is 3.14.", "It is -5 degrees Celsius."],
    "Run 10-20 km at 9:05 or 9:00.": ["Run 10 to 20 kilometers at 9 oh 5 or 9 o'clock."],
    "Add 3/4 cup and 1 kg, 24/7.": ["Add 3 quarters cup and 1 kilogram, 24/7."],
    "Add 1 1/2 cups, or 5/3.": ["Add 1 and 1 half cups, or 5 over 3."],
    "So 3 - 5 = -2. Is it 9 - 4?": ["So 3 minus 5 = -2.", "Is it 9 minus 4?"],
    "In 10 - 20 min, 9:30 - 1:15.": ["In 10 to 20 minutes, 9 30 to 1 15."],
    "Is 2**8 0x100? Cut 2x4 to 1 ft.": ["Is 2 to the power of 8 0x100?", "Cut 2 by 4 to 1 foot."],
    "Let $$a+b$$ be $x$. Pay $5 or $6.": ["Let a+b be x.", "Pay 5 dollars or 6 dollars."],
    "Due 2024-05-03 or June 21.": ["Due May 3rd, 20 24 or June 21st."],
    "Call 555-1234.": ["Call 5 5 5, 1 2 3 4."],
    "Dr. Lee vs. Mr. J. Smith, e.g. No. 5.": [
        "Doctor Lee versus Mister J Smith, for example number 5."
    ],
    "No. So do I. The U.S. Army agrees.": ["No.", "So do I.", "The U.S Army agrees."],
    "Pens, ink, etc. Then World War II.": ["Pens, ink, et cetera.", "Then World War 2."],
    "# Title\n\n- **bold** item\n- `snake_case`": ["Title.", "bold item.", "snake case."],
    "1. First\n2. _Second_\n\n---\n> quoted": ["1, First.", "2, Second.", "quoted."],
    "See [the docs](https://a.org/x) or https://www.b.com/y?z=1.": ["See the docs or b.com."],
    "| a | b |\n|---|---|\n| 1 | 2 |": ["a, b,", "1, 2,"],
    "Try:\n```python\nprint(2 * 3)\n```": ["Try:", "print(2 times 3)"],
    "Great 👍🏽 job ❤️! 👨‍👩‍👧 :)": ["Great job!"],
    "A <b>line</b> that was\r\nwrapped &amp; x < y": ["A line that was wrapped & x less than y."],
    "Wait... what? 你好 café\x00\x01": ["Wait, what?", "café."],
    "😀 *** ...": [],
}


@pytest.mark.parametrize("text", SPOKEN)
def test_text_is_rewritten_as_a_person_would_say_it(text):
    assert cut(text) == SPOKEN[text]


def test_other_languages_keep_their_script_and_numbers():
    assert cut("**Привет**, 1984 km 😀", english=False) == ["Привет, 1984 km."]
    assert cut("你好。再见。", english=False) == ["你好。", "再见。"]


def test_the_first_clause_is_short_and_ends_on_a_word_that_can_bear_a_pause():
    text = "Welcome to the race where each runner hands a sash to the next one in the team of six"
    assert cut(text, first_words=2) == [
        "Welcome to the race",
        "where each runner hands a sash",
        "to the next one in the team of six.",
    ]


@pytest.mark.parametrize(("text", "first"), [("Sure,", "Sure,"), ("1,", ""), ("It is", "")])
def test_the_first_clause_waits_for_the_next_word_only_if_that_could_change_it(text, first):
    (chunk,) = ClauseCutter(Style("any"), True, 2).add(text, False)
    assert chunk.text == first
    assert cut("Sure!", "\n1. Go", first_words=2) == ["Sure!", "1, Go."]


@pytest.mark.parametrize("text", ["word " * 500, "x" * 4096, "7" * 4096, "& " * 50 + "%a" * 999])
def test_text_with_no_punctuation_is_cut_into_bounded_clauses_and_none_is_lost(text):
    clauses = cut(text)
    assert max(map(len, clauses)) <= MAX_CLAUSE_WEIGHT
    assert sum(map(str.isalnum, "".join(clauses))) == sum(map(str.isalnum, text))


def test_the_clauses_do_not_depend_on_how_the_text_arrives():
    words = [word for text in SPOKEN for word in text.split(" ")]
    for seed in range(200):
        draw = random.Random(seed)
        text = "".join(
            word + draw.choice(["", " ", " ", "\n"]) for word in draw.choices(words, k=30)
        )
        places = sorted(draw.choices(range(len(text)), k=20))
        pieces = [text[a:b] for a, b in zip([0, *places], [*places, None], strict=True)]
        assert cut(*pieces, first_words=3) == cut(text, first_words=3), seed
