"""Tell greetings and follow-ups from the questions that documents have to answer."""

import re
import tomllib
from functools import cache
from importlib.resources import files

from ..dataset.documents.search.meanings import Meanings, dot_products
from ..dataset.documents.search.terms import key_words, words

MIN_LIKENESS = 0.45
MAX_CHARS = 200
STEM_CHARS = 4
PRONOUNS = frozenset("he she it they him her them his its their that those one".split())
CONTINUATION = re.compile(r"\W*(and|but|also|so|then|or|what about|how about|what if)\b", re.IGNORECASE)
MAX_FOLLOW_UP_WORDS = 3


def likeness(text: str, kind: str, meanings: Meanings | None) -> float:
    """Return how like the examples of a kind a text is: 1 if it has only their words, and 0 if it is not like them."""
    if len(text) > MAX_CHARS:
        return 0
    if _vocabulary(kind).issuperset(words(text)):
        return 1
    if meanings is None:
        return 0
    nearest = float(dot_products(meanings.of_questions(*_examples(kind)), meanings.of_questions(text)[0]).max())
    return nearest if nearest >= MIN_LIKENESS else 0


def lacks_its_subject(question: str) -> bool:
    """Return whether a question, such as "When did he die?" or "And in winter?", may be about the one before it."""
    own = key_words(question[:1000])
    return len(own) <= MAX_FOLLOW_UP_WORDS and bool(PRONOUNS.intersection(own) or CONTINUATION.match(question))


def goes_on_about(question: str, text: str) -> bool:
    """Return whether such a question refers back, or asks about a word of the text. If not, it opens a new subject."""
    own = [word for word in key_words(question) if not CONTINUATION.fullmatch(word) and word not in ("about", "if")]
    beginnings = {word[:STEM_CHARS] for word in words(text)}
    return not own or any(word in PRONOUNS or word[:STEM_CHARS] in beginnings for word in own)


@cache
def _examples(kind: str) -> list[str]:
    return list(tomllib.loads(files(__package__).joinpath("small_talk.toml").read_text(encoding="utf-8"))[kind])


@cache
def _vocabulary(kind: str) -> frozenset[str]:
    return frozenset(word for example in _examples(kind) for word in words(example))
