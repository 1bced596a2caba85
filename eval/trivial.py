"""Score methods that need no model. Each function returns every method's result for each record, by its name."""

import bz2
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..dataset.documents.search.terms import words
from ..dataset.records import Problem
from ..dataset.tokenizing import NEGATIVE, TRAINED, TokenizedRecord
from .statistics import wins

COMMONEST = "the commonest answer"
NEAREST = "the nearest training row"
COIN = "a coin toss"
CONSTANT = "one score for every step"
# These do not read the prompt, so a model that is no better has learned nothing from it.
BLIND = (COMMONEST, COIN, CONSTANT)
MAX_TRAINING_ROWS = 20_000
MAX_CHARACTERS = 2000  # From the end of a prompt.

Trivial = dict[str, list[float]]


class Row(NamedTuple):
    prompt: str
    answer: str


def problem_row(problem: Problem) -> Row:
    return Row(problem.question, "\n".join(problem.answers))


def by_answers(train: Sequence[Row], test: Sequence[Row], is_right: Callable[[str, str], bool]) -> Trivial:
    """Answer as the training rows do. Without them, give the test rows' own commonest answer.

    `is_right` takes the expected answer and the reply.
    """
    ((commonest, _),) = Counter(row.answer for row in train or test).most_common(1)
    replies = {COMMONEST: [commonest] * len(test)}
    if train:
        nearest = nearest_texts([row.prompt for row in train], [row.prompt for row in test])
        replies[NEAREST] = [train[index].answer for index in nearest]
    return {
        name: [float(is_right(row.answer, reply)) for row, reply in zip(test, its_replies, strict=True)]
        for name, its_replies in replies.items()
    }


def by_length(pairs: Sequence[TokenizedRecord]) -> Trivial:
    """Choose between the replies of preference pairs without reading them."""
    longer = np.array([pair.loss_mask.count(TRAINED) - pair.loss_mask.count(TRAINED | NEGATIVE) for pair in pairs])
    return {COIN: [0.5] * len(longer), "the longer reply": wins(longer), "the shorter reply": wins(-longer)}


def by_compression(texts: Sequence[bytes], num_bytes: Sequence[float]) -> Trivial:
    """Return the bits that bzip2 takes for all the texts together, shared out by the bytes that are scored of each."""
    joined = b"".join(texts)
    bits_per_byte = 8 * len(bz2.compress(joined)) / max(1, len(joined))
    return {"bzip2": [bits_per_byte * count for count in num_bytes]}


def nearest_texts(texts: Sequence[str], queries: Sequence[str]) -> list[int]:
    """Return the index of the text that shares most words with each query, by the cosine of their IDF vectors."""
    holders: dict[str, list[int]] = defaultdict(list)
    for index, text in enumerate(texts):
        for word in set(words(text[-MAX_CHARACTERS:])):
            holders[word].append(index)
    postings = {word: (np.array(found), math.log(len(texts) / len(found)) ** 2) for word, found in holders.items()}

    def overlaps(some_words: set[str]) -> np.ndarray:
        totals = np.zeros(len(texts))
        for word in sorted(some_words & postings.keys()):
            found, weight = postings[word]
            totals[found] += weight
        return totals

    norms = np.sqrt(overlaps(set(postings))).clip(min=1e-9)
    return [int((overlaps(set(words(query[-MAX_CHARACTERS:]))) / norms).argmax()) for query in queries]
