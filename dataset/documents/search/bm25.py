"""Score passages by the words that they share with a question: BM25 (Robertson and Zaragoza 2009), in SQLite's FTS5."""

import math
import re
import sqlite3
from collections import defaultdict

from .terms import query_terms

MAX_MATCHES = 15_000  # Scoring takes time for each match, so the commonest words of a question are left out past this.
UNSEEN_PASSAGES = 20  # These are imagined to exist, or in a tiny collection every word would look like a common one.
REFERENCE = re.compile(
    r"(?P<label>(?:\b(?:clause|section|article|paragraph|rule|invoice|order|ticket|case|item|no\.)|[§#])\s*#?)?"
    r"\b(?P<number>(?:[a-z]{1,5}-?)?(?:\d+(?:[.-]\d+)+|\d{3,}))\b",
    re.IGNORECASE | re.ASCII,
)


def word_scores(connection: sqlite3.Connection, question: str) -> dict[int, float]:
    """Return the score of each passage that has any of the words, by its id.

    Scores are divided by the question's whole weight. So a passage of usual length that has each word once gets 1, and
    one that has only the commonest of them gets nearly 0.
    """
    (num_passages,) = connection.execute("SELECT count(*) FROM passages").fetchone()
    count = "SELECT count(*) FROM (SELECT 1 FROM terms WHERE terms MATCH ? LIMIT ?)"
    counts = {term: connection.execute(count, (term, MAX_MATCHES)).fetchone()[0] for term in query_terms(question)}
    scores: dict[int, float] = defaultdict(float)
    whole_weight = scored = 0.0
    for term in sorted(counts, key=counts.__getitem__):
        if scored and scored + counts[term] > MAX_MATCHES:
            break
        matches = connection.execute("SELECT rowid, -rank FROM terms WHERE terms MATCH ?", (term,)).fetchall()
        scored += len(matches)
        weight = math.log1p(_odds_against(len(matches), num_passages + UNSEEN_PASSAGES))
        whole_weight += weight
        # FTS5's own weight is taken out of its rank, since that is next to nothing for a word in half of the passages.
        own_weight = max(math.log(_odds_against(len(matches), num_passages)), 1e-6)
        for id_, rank in matches:
            scores[id_] += weight * rank / own_weight
    return {id_: score / whole_weight for id_, score in scores.items()}


def with_reference(connection: sqlite3.Connection, question: str) -> list[int] | None:
    """Return the passages that have the number in "clause 3.2" or "invoice 1009", or None if nothing is referred to.

    Neither words nor meanings tell 3.2 from 2.3. A number with no label before it may be only an amount or a version.
    """
    references = (found for found in REFERENCE.finditer(question[:1000]) if found["label"] or "." in found["number"])
    if not (reference := next(references, None)):
        return None
    number = re.compile(rf"(?<![\d.]){re.escape(reference['number'])}(?!\.?\d)", re.IGNORECASE)
    query = """SELECT id, file || ' ' || heading || ' ' || passages.text FROM terms JOIN passages ON id = terms.rowid
        WHERE terms MATCH ? LIMIT ?"""
    candidates = connection.execute(query, (f'"{reference["number"]}"', MAX_MATCHES))
    ids = [id_ for id_, text in candidates if number.search(text)]
    return ids if ids or reference["label"] else None


def _odds_against(matches: int, total: int) -> float:
    return (total - matches + 0.5) / (matches + 0.5)
