"""Check whether a reply gives the expected answer. A reply that hedges between several answers is wrong."""

import re
from collections.abc import Sequence
from fractions import Fraction

from ..dataset.files.documents.paragraph import UNSPACED
from ..dataset.layouts.problems import BOXED

NUMBER = re.compile(
    r"(?:(?<![a-zA-Z\d)）])[-−]\$?)?"  # A minus sign, unless it subtracts from what comes before it.
    r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))"  # The integer part: 1,200 or 1200, or nothing in .5.
    r"(?:\.\d+)?"  # Decimals.
    r"(?:e[-+]?\d{1,2}\b)?"  # An exponent.
    r"(?:/0*[1-9]\d*)?"  # A denominator other than zero.
)
ANSWER_MARKER = re.compile(r"####|\banswer(?: is\b:?|:)|答案[是为:：]+", re.IGNORECASE)
MAX_NUMBER_CHARS = 1000
RELATIVE_TOLERANCE = Fraction(1, 10**9)  # The calculator gives ten digits.
# A number with its decimals, one character of a script that has no spaces, or a run of letters.
WORD = re.compile(rf"\d+(?:[.,]\d+)*|[{UNSPACED}]|[^\W\d{UNSPACED}]+")
ARTICLES = frozenset({"a", "an", "the"})


def matches_answers(reply: str, answers: Sequence[str], question: str = "") -> bool:
    """Return whether the reply gives every expected answer.

    A single answer must be the reply's final answer. Several answers may appear anywhere, but the reply may add at
    most twice that many numbers to the question's, so listing every number does not pass.
    """
    if len(answers) == 1:
        return _matches(extract_final_answer(reply), answers[0], exclusive=True)
    new_numbers = set(_numbers(reply)) - set(_numbers(question))
    if not answers or len(new_numbers) > 2 * len(answers):
        return False
    return all(_matches(reply, answer, exclusive=False) for answer in answers)


def holds_answer(reply: str, answer: str) -> bool:
    """Return whether the answer's words occur in the reply, whole and in a row.

    As in SQuAD (Rajpurkar et al. 2016), letter case, punctuation and English articles do not count.
    """
    wanted, said = (WORD.findall(text.casefold()) for text in (answer, reply))
    if not ARTICLES.issuperset(wanted):
        wanted, said = ([word for word in words if word not in ARTICLES] for words in (wanted, said))
    return f" {' '.join(wanted)} " in f" {' '.join(said)} " if wanted else answer.strip() in reply


def extract_final_answer(reply: str) -> str:
    """Return what the reply boxes or marks as its answer, or else the end of its last sentence that has a number."""
    if boxed := BOXED.findall(reply):
        return " ".join(dict.fromkeys(boxed))
    if after_markers := ANSWER_MARKER.split(reply)[1:]:
        marked = [_right_hand_side(_sentences(text)[0]) for text in after_markers]
        return " ".join(dict.fromkeys(marked))
    sentences = _sentences(reply)
    last_with_number = next((text for text in reversed(sentences) if NUMBER.search(text)), sentences[-1])
    return _right_hand_side(last_with_number)


def _matches(text: str, answer: str, exclusive: bool) -> bool:
    """Return whether `text` contains the answer. With `exclusive`, it must not contain any other answer."""
    if NUMBER.fullmatch(answer):
        return _matches_number(text, _parse_number(answer), exclusive)
    return _matches_words(text, answer, exclusive)


def _matches_number(text: str, expected: Fraction, exclusive: bool) -> bool:
    tolerance = 0 if expected.denominator == 1 else RELATIVE_TOLERANCE * abs(expected)
    is_close = [abs(number - expected) <= tolerance for number in _numbers(text)]
    if exclusive and not all(is_close):
        return False
    return any(is_close)


def _matches_words(text: str, answer: str, exclusive: bool) -> bool:
    text = _normalize(text)
    characters = "".join(_normalize(answer).split())
    pattern = r"\s*".join(map(re.escape, characters))  # Whitespace is ignored.
    if exclusive:
        return bool(re.fullmatch(pattern, text.strip()))
    return bool(re.search(rf"(?<![a-z\d]){pattern}(?![a-z\d])", text))


def _normalize(text: str) -> str:
    """Return the text in lowercase, without dollar signs, asterisks or a final period."""
    return re.sub(r"[$*]+|[.。]$", "", text.strip().casefold())


def _right_hand_side(text: str) -> str:
    """Return what follows the last equals sign, or all of the text if it has none."""
    return text.rpartition("=")[2]


def _sentences(text: str) -> list[str]:
    return re.split(r"\s*\n\s*|(?<=[.!?])\s+|(?<=[。！？])\s*(?=\S)", text.strip())


def _numbers(text: str) -> list[Fraction]:
    return [_parse_number(number) for number in NUMBER.findall(text)]


def _parse_number(number: str) -> Fraction:
    """Return the value of a match of NUMBER. A very long one is truncated first, possibly in mid-exponent."""
    plain = re.sub("[,$]", "", number[:MAX_NUMBER_CHARS]).replace("−", "-")
    numerator, _, denominator = plain.partition("/")
    return Fraction(numerator.rstrip("e+-")) / (int(denominator or 1) or 1)
