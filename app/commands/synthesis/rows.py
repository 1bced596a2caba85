"""Turn a teacher's pairs into training rows, and drop those that would teach the wrong thing."""

import hashlib
import re
from collections import Counter
from collections.abc import Collection, Iterable
from random import Random

from ....chat.documents import DECLINE, Documents, passage_prompt
from ....dataset.documents.search.passages import Passage
from ....dataset.documents.search.terms import key_words, words
from ....eval.answers import contains_answer
from .output import Row
from .questions import MAX_ANSWER_CHARS, Pair

STEM_CHARS = 5  # Words that begin with this many of the same letters count as one, in any language.
MIN_SUPPORT = 0.5
SENTENCE_BREAK = re.compile(r"(?<=[^\sA-Z][.!?])\s+(?![a-z])|(?<=[。！？])")


def passage_key(passage: Passage) -> str:
    """Return a name for a passage that depends only on its text."""
    return hashlib.sha256(passage.text.encode()).hexdigest()[:16]


def passage_hash(passage: Passage) -> str:
    """Return a hash of all that a prompt shows of a passage. A row lists those of the passages that it rests on."""
    return hashlib.sha256(passage.with_heading.encode()).hexdigest()[:16]


def pair_of(row: Row) -> Pair:
    answer = row["messages"][-1].get("content") if row.get("messages") else row.get("answer")
    return Pair(str(row.get("asked") or row.get("question")), str(answer))


def stale_rows(rows: list[Row], documents: Documents, has_lost_passages: bool) -> list[Row]:
    """Return the generated rows that rest on a passage which has been changed or deleted."""
    current = set(map(passage_hash, documents.index.passages()))

    def is_stale(row: Row) -> bool:
        if "passage_hashes" in row:
            return not current.issuperset(row["passage_hashes"])
        # An earlier version listed no passages, so its rows stay while some passage supports them.
        pair = pair_of(row)
        is_suspect = has_lost_passages and pair.answer != DECLINE
        return is_suspect and all(fault(pair, each) for each in documents.index.search(pair.question, 10))

    generated = [row for row in rows if row.get("generated")]
    # A question's second row goes with its first, since both are written again.
    questions = {pair_of(row).question for row in generated if row.get("answerable", True) and is_stale(row)}
    return [row for row in generated if pair_of(row).question in questions or is_stale(row)]


def fault(pair: Pair, passage: Passage) -> str | None:
    """Return why a pair is of no use, if its words show that. No check of words can tell that it is right.

    The answer has to be in the passage, in a sentence that also has half of the question's words. The heading may
    supply some of those, since a sentence often calls its subject "he" or "it".
    """
    if len(pair.answer) >= MAX_ANSWER_CHARS:
        return "with too long an answer"
    if contains_answer(pair.question, pair.answer):
        return "with the answer in the question"
    asked = _stems(pair.question)
    for sentence in SENTENCE_BREAK.split(passage.text):
        shared = asked & _stems(f"{passage.heading} {sentence}")
        if contains_answer(sentence, pair.answer) and shared and len(shared) >= MIN_SUPPORT * len(asked):
            return None
    return "not supported by the passage"


def _stems(text: str) -> set[str]:
    return {word[:STEM_CHARS] for word in key_words(text)}


class RowMaker:
    """Makes the rows of each passage. One that is `held_out` gives test questions, and appears in no prompt."""

    def __init__(
        self, documents: Documents, teacher: str, unanswerable: float, held_out: Collection[str], earlier: Iterable[str]
    ) -> None:
        self._documents = documents
        self._teacher = teacher
        self._unanswerable = unanswerable
        self._held_out = held_out
        self._seen = {tuple(words(question)) for question in earlier}

    def __call__(self, passage: Passage, pairs: list[Pair]) -> tuple[list[Row], Counter[str]]:
        """Return the rows, and how many pairs were dropped for each reason."""
        rows = []
        dropped: Counter[str] = Counter()
        is_held_out = passage_key(passage) in self._held_out
        for pair in pairs:
            question = tuple(words(pair.question))
            found = self._documents.find(pair.question)
            reason = "repeated" if question in self._seen else fault(pair, passage)
            # A test question is kept whatever the search makes of it, since the search is part of what is tested.
            if reason or (not is_held_out and (reason := self._search_fault(passage, found))):
                dropped[reason] += 1
                continue
            self._seen.add(question)
            if is_held_out:
                rows.append(pair._asdict() | self._origin(passage, []))
                continue
            rows.append(_row(pair, found) | self._origin(passage, found))
            wants_second_row = Random(pair.question).random() < self._unanswerable
            if wants_second_row and (others := self._without_answer(pair, passage, len(found))):
                rows.append(_row(Pair(pair.question, DECLINE), others) | self._origin(passage, others))
        return rows, dropped

    def _origin(self, passage: Passage, in_prompt: list[Passage]) -> Row:
        hashes = sorted(set(map(passage_hash, [passage, *in_prompt])))
        return {"generated": True, "teacher": self._teacher, "source": passage.source, "passage_hashes": hashes}

    def _search_fault(self, passage: Passage, found: list[Passage]) -> str | None:
        keys = [passage_key(each) for each in found]
        if passage_key(passage) not in keys:
            return "too vague for the search to find the passage"
        return "leading to a held-out passage" if any(key in self._held_out for key in keys) else None

    def _without_answer(self, pair: Pair, passage: Passage, count: int) -> list[Passage]:
        """Return what the search would find if the documents did not have the answer."""
        nearest = self._documents.index.search(pair.question, count + 10)
        others = (each for each in nearest if each.text != passage.text and passage_key(each) not in self._held_out)
        return [each for each in others if not contains_answer(each.with_heading, pair.answer)][:count]


def _row(pair: Pair, passages: list[Passage]) -> Row:
    messages = [
        {"role": "user", "content": passage_prompt(pair.question, passages)},
        {"role": "assistant", "content": pair.answer},
    ]
    return {"messages": messages, "asked": pair.question, "answerable": pair.answer != DECLINE}
