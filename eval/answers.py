"""Check whether a reply gives the expected answer. A reply that hedges between several answers is wrong."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

from ..dataset.documents.paragraph import UNSPACED
from ..dataset.documents.search.terms import QUESTION_WORDS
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
LETTER = rf"(?:[^\W\d_{UNSPACED}]|[\u0300-\u036f\u0900-\u0963\u0970-\u0dff])"  # Python's \w has no vowel signs.
WORD = re.compile(
    r"(?:(?<![\w)%-])-)?(?:\d+|(?<![\w.])(?=\.\d))(?:[.,]\d+)*"  # A number with its sign and its decimals.
    rf"|[{UNSPACED}]"  # One character of a script that has no spaces.
    rf"|{LETTER}+(?:[+#]+(?![a-z]))?"  # A run of letters, or a name such as C++.
)
# An article comes before its noun, and is a capital A only at the start of a sentence. The A of "vitamin A" is none.
ARTICLE = re.compile(r"\b(?:(?i:the|an)|a|(?:^|(?<=[.!?] ))A) (?!(?:is|or|and)\b)(?=\S)")
ITEM_BREAK = re.compile(r",(?!\d)|(?<!\d),|[;/|\n，；、]|\band\b")
ALTERNATIVES = ("or", "或")
FILLER = QUESTION_WORDS | set("it that this sure answer according based provided given text passage context".split())
MAX_ADDED_WORDS = 8  # This is room for a sentence around the answer.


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


def contains_answer(text: str, answer: str) -> bool:
    """Return whether the answer's words occur in a text of any length, whole and in a row.

    Letter case, English articles and punctuation do not count, but a number's sign and the ending of "C++" do.
    """
    wanted = _answer_words(answer)
    if not wanted:
        return answer.strip() in text
    said = _answer_words(text) if len(wanted) == 1 else _words(text)
    return bool(re.search(" (?:(?:a|an|the) )?".join(map(re.escape, ["", *wanted])) + " ", f" {' '.join(said)} "))


def holds_answer(reply: str, answer: str, question: str = "") -> bool:
    """Return whether the reply gives the answer, with at most a sentence around it and no rival beside it.

    So neither listing candidates nor echoing a passage scores. What the reply repeats of the question is free.
    """
    wanted = _words(answer)
    known = {*wanted, *_words(question), *FILLER}
    said = _words(reply)
    added = [word for word in said if word not in known]
    # In a script without spaces, a word has about two characters.
    is_long = sum(0.5 if re.match(f"[{UNSPACED}]", word) else 1 for word in added) > MAX_ADDED_WORDS
    has_alternative = any(said.count(word) > wanted.count(word) + _words(question).count(word) for word in ALTERNATIVES)
    digits = {len(word) for word in wanted if word[-1].isdigit()}
    has_rival_number = any(word[-1].isdigit() and len(word) in digits for word in added)
    # One short item more is a detail, as in "Paris, France". Two make a list.
    items = (_answer_words(item) for item in ITEM_BREAK.split(reply) if not contains_answer(item, answer))
    is_list = sum(len(item) <= len(wanted) + 1 and not known.issuperset(item) for item in items) > 1
    return contains_answer(reply, answer) and not (is_long or has_alternative or has_rival_number or is_list)


def squad_exact_match(reply: str, answer: str) -> float:
    """Return SQuAD's exact match (Rajpurkar et al. 2016), which is 1 or 0."""
    return float(_squad_words(reply) == _squad_words(answer))


def squad_f1(reply: str, answer: str) -> float:
    """Return SQuAD's F1: the harmonic mean of the precision and the recall of the reply's words."""
    said, wanted = Counter(_squad_words(reply)), Counter(_squad_words(answer))
    total = said.total() + wanted.total()
    return 2 * (said & wanted).total() / total if total else 1.0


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


def _words(text: str) -> list[str]:
    return WORD.findall(unicodedata.normalize("NFC", text).casefold().replace("−", "-").replace("-$", "-"))


def _answer_words(text: str) -> list[str]:
    return _words(ARTICLE.sub("", text))


def _squad_words(text: str) -> list[str]:
    """Normalize as SQuAD's own script does, so that scores compare with published ones. It drops a minus sign too."""
    unpunctuated = text.lower().translate(str.maketrans("", "", string.punctuation))
    return re.sub(r"\b(?:a|an|the)\b", " ", unpunctuated).split()


def _matches(text: str, answer: str, exclusive: bool) -> bool:
    """Return whether `text` contains the answer. With `exclusive`, it must not contain any other answer."""
    if NUMBER.fullmatch(answer):
        expected = _parse_number(answer)
        tolerance = 0 if expected.denominator == 1 else RELATIVE_TOLERANCE * abs(expected)
        is_close = [abs(number - expected) <= tolerance for number in _numbers(text)]
        return any(is_close) and (all(is_close) or not exclusive)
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
