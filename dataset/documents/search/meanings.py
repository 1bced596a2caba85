"""Measure how alike two texts are in meaning, on a scale that depends little on the embedding model.

Models crowd their vectors into a cone: two unrelated texts have a cosine of 0.1 in one model, and of 0.7 in another. So
vectors are centered (Mu and Viswanath 2018), on the mean of some generated texts that have nothing in common.
"""

from collections.abc import Sequence
from functools import lru_cache
from importlib.resources import files

import numpy as np
from numpy.typing import NDArray

from ....model.embedder import Embedder, Vectors
from .passages import Passage

MAX_QUESTION_CHARS = 2000  # Of a longer one, only the end is embedded.


class Meanings:
    """The dot product of two of its vectors is about 0 for unrelated texts, and 1 for the same."""

    def __init__(self, embedder: Embedder) -> None:
        self.embedder = embedder
        unrelated = files(__package__).joinpath("unrelated.txt").read_text(encoding="utf-8").splitlines()
        self._center = embedder.queries(unrelated).mean(axis=0)
        self.of_questions = lru_cache(maxsize=256)(self._of_questions)  # A conversation's are searched at each turn.

    def of_passages(self, passages: Sequence[Passage]) -> Vectors:
        """A table's row is the mean of its question's vector and of the vector of its question and answer."""
        vectors = self.embedder.documents([passage.with_heading for passage in passages])
        rows = [index for index, passage in enumerate(passages) if passage.row]
        vectors[rows] += self.embedder.queries([passages[index].heading for index in rows])
        return unit(unit(vectors) - self._center)

    def _of_questions(self, *questions: str) -> Vectors:
        return unit(self.embedder.queries([text[-MAX_QUESTION_CHARS:] for text in questions]) - self._center)


def dot_products(vectors: Vectors, vector: Vectors) -> NDArray[np.float32]:
    """Unlike `@`, this wakes none of BLAS's threads, which would go on spinning and slow torch down."""
    products: NDArray[np.float32] = np.einsum("ij,j->i", vectors, vector)
    return products


def unit(vectors: Vectors) -> Vectors:
    scaled: Vectors = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-6)
    return scaled
