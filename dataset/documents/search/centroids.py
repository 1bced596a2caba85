"""Tell which of some topics a text is about, by the mean vector of each topic's texts (Rocchio 1971)."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ....model.embedder import Vectors
from .meanings import Meanings, unit

OWN_WEIGHT = 4  # One of the user's texts counts as much as this many that are added later.


class Nearest(NamedTuple):
    topic: str
    score: float
    margin: float  # Over the next topic.


class Centroids:
    def __init__(self, meanings: Meanings, topics: Mapping[str, Sequence[str]]) -> None:
        self._meanings = meanings
        self._known: dict[str, Vectors] = {}  # Most texts are judged first, and added later.
        self._numbers = {topic: number for number, topic in enumerate(topics)}
        self._sums = np.zeros((len(topics), meanings.embedder.width), np.float32)
        texts = [text for each in topics.values() for text in each]
        self.add(texts, [topic for topic, each in topics.items() for _ in each])
        self._sums *= OWN_WEIGHT

    def add(self, texts: Sequence[str], topics: Sequence[str]) -> None:
        np.add.at(self._sums, self._rows(topics), self._vectors(texts))

    def nearest(self, texts: Sequence[str], topics: Sequence[str] = ()) -> list[Nearest]:
        """Return each text's nearest topic. If they claim `topics`, each is judged with the others added there."""
        vectors, sums, rows = self._vectors(texts), self._sums.copy(), self._rows(topics)
        np.add.at(sums, rows, vectors[: len(rows)])
        scores = np.einsum("tw,cw->tc", vectors, unit(sums))
        if topics:
            scores[np.arange(len(rows)), rows] = (vectors * unit(sums[rows] - vectors)).sum(axis=1)
        ranked = np.sort(np.pad(scores, ((0, 0), (1, 0))), axis=1)  # A lone topic's rival has the score 0.
        names, best = list(self._numbers), scores.max(axis=1)
        return list(map(Nearest, (names[row] for row in scores.argmax(axis=1)), best, best - ranked[:, -2]))

    def similarities(self, texts: Sequence[str], others: Sequence[str]) -> list[float]:
        return list((self._vectors(texts) * self._vectors(others)).sum(axis=1))

    def _rows(self, topics: Sequence[str]) -> np.ndarray:
        return np.array([self._numbers[topic] for topic in topics], int)

    def _vectors(self, texts: Sequence[str]) -> Vectors:
        if new := [text for text in dict.fromkeys(texts) if text not in self._known]:
            self._known.update(zip(new, self._meanings.of_questions(*new), strict=True))
        return np.array([self._known[text] for text in texts], np.float32).reshape(-1, self._sums.shape[1])
