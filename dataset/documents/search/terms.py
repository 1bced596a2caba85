"""Prepare text for SQLite's tokenizer, which finds words only between spaces and punctuation."""

import re
import unicodedata
from itertools import pairwise

from ..paragraph import UNSPACED

# It stems English, ignores case and accents, and keeps the vowel signs of Indian scripts inside their words.
TOKENIZER = "porter unicode61 remove_diacritics 2 categories 'L* N* M*'"
# Korean has spaces, but joins its particles to the words.
UNSPACED_RUN = re.compile(f"[{UNSPACED}\uac00-\ud7af]+")
CAMEL_CASE = re.compile(r"\b[A-Za-z][a-z0-9]+(?:[A-Z]+[a-z0-9]*)++")
SUBSCRIPT = re.compile(r"(?<=[A-Z])_(?=\d)")  # Documents are read with CO_2, and people type CO2.
MAX_QUERY_TERMS = 64
MAX_NAME_WORDS = 2
# These are rare in documents and common in questions, so BM25 would take them for the most telling words.
QUESTION_WORDS = frozenset(
    """a an the of in on at to for by with from as and or is are was were be been do does did has have had can could
    would what which who whom whose when where why how many much i me my you your we s please tell hi hello thanks thank
    什么 怎么 为什 如何 哪里 哪个 多少 是什 是谁 请问""".split()
)


def indexed_text(text: str) -> str:
    """Return the text with camelCase split, and with a script that has no spaces as overlapping character pairs."""
    text = CAMEL_CASE.sub(_with_parts, SUBSCRIPT.sub("", unicodedata.normalize("NFKC", text)))
    return text if text.isascii() else UNSPACED_RUN.sub(_as_pairs, text)


def words(text: str) -> list[str]:
    """Return a text's words in lower case, divided as the index divides them."""
    in_words = (char if unicodedata.category(char)[0] in "LNM" else " " for char in indexed_text(text))
    return "".join(in_words).lower().split()


def key_words(text: str) -> list[str]:
    """Return the distinct words that say what a text is about."""
    return [word for word in dict.fromkeys(words(text)) if word not in QUESTION_WORDS]


def is_bare_name(question: str, text: str) -> bool:
    """Return whether a question is nothing but a name or a number, such as "INV-2291", which the text has."""
    asked = words(question[:1000])
    is_bare = 0 < len(asked) <= MAX_NAME_WORDS and QUESTION_WORDS.isdisjoint(asked)
    return is_bare and set(asked) <= set(words(text))


def query_terms(question: str) -> list[str]:
    """Return the terms to search for, each quoted so that nothing in a question is read as FTS5's own syntax."""
    found = key_words(question[-100 * MAX_QUERY_TERMS :])[-MAX_QUERY_TERMS:]
    # A word of one character is indexed as the start of a pair.
    return [f'"{word}"*' if len(word) == 1 and UNSPACED_RUN.match(word) else f'"{word}"' for word in found]


def _as_pairs(run: re.Match[str]) -> str:
    pairs = [first + second for first, second in pairwise(run[0])]
    return f" {' '.join(pairs or [run[0]])} "


def _with_parts(name: re.Match[str]) -> str:
    return " ".join([name[0], *re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z0-9]+", name[0])])
