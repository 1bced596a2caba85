"""Judge with an embedding model which of a table's topics a text is about. A topic is a label, or a row of an FAQ.

That finds the rewordings that have drifted to another meaning. It also labels splices of two texts, which cost far less
than a teacher's rewordings, and show the student which words decide the answer (Tang et al. 2019).
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from random import Random
from typing import NamedTuple

from ....dataset.documents.search.centroids import Centroids
from ....dataset.documents.search.meanings import Meanings
from ....model.embedder import Embedder
from .seeds import Seeds

SAME_MEANING = 0.5  # A text at least this like a topic is about it, and one less like every topic is not covered.
SPLICE_MARGIN = 0.08  # A splice has to be this much more like one topic than like any other.


class Rewording(NamedTuple):
    text: str
    source: str  # The user's question that it asks in other words.


class Topics:
    """With no embedding model, nothing counts as drifted or covered, and nothing is spliced."""

    def __init__(self, seeds: Seeds, embedder: Embedder | None) -> None:
        self._seeds = seeds
        self.questions: dict[str, list[str]] = defaultdict(list)  # The user's, by topic.
        for question in seeds.answers:
            self.questions[self.of(question)].append(question)
        texts = {topic: [*own, *[as_words(topic)] * seeds.are_labels] for topic, own in self.questions.items()}
        self._centroids = Centroids(Meanings(embedder), texts) if embedder else None
        self._pool = [Rewording(question, question) for question in seeds.answers]  # Splices are made of these.

    @property
    def has_rewordings(self) -> bool:
        return len(self._pool) > len(self._seeds.answers)

    def of(self, question: str) -> str:
        return self._seeds.answers[question] if self._seeds.are_labels else question

    def learn(self, rewordings: Sequence[Rewording]) -> None:
        self._pool += rewordings
        if self._centroids:
            self._centroids.add([text for text, _ in rewordings], [self.of(source) for _, source in rewordings])

    def covering(self, texts: Sequence[str]) -> dict[str, str]:
        """Return the topic of each text that is about one."""
        found = zip(texts, self._centroids.nearest(texts), strict=True) if self._centroids else ()
        return {text: nearest.topic for text, nearest in found if nearest.score >= SAME_MEANING}

    def without_drift(self, written: list[Rewording]) -> list[Rewording]:
        """Each is compared with all that has been written for each topic, itself excepted."""
        if not (self._centroids and written):
            return written
        answers = self._seeds.answers
        texts, sources = zip(*written, strict=True)
        found = self._centroids.nearest(texts, list(map(self.of, sources)))
        # The texts of a label such as "positive" have little in common, so being like the source is enough too.
        to_sources = self._centroids.similarities(texts, sources)
        return [
            each
            for each, nearest, to_source in zip(written, found, to_sources, strict=True)
            if max(nearest.score, to_source) >= SAME_MEANING
            and answers[self.questions[nearest.topic][0]] == answers[each.source]
        ]

    def splices(self, rewordings: Sequence[Rewording], seed: str) -> list[Rewording]:
        """Join each to another text. Keep the splices that clearly still mean what one of their two texts did."""
        if not self._centroids:
            return []
        joined = dict(self._join(rewordings, Random(seed)))
        return [
            Rewording(text, sources[nearest.topic])
            for (text, sources), nearest in zip(joined.items(), self._centroids.nearest(list(joined)), strict=True)
            if nearest.topic in sources and nearest.score >= SAME_MEANING and nearest.margin >= SPLICE_MARGIN
        ]

    def _join(self, rewordings: Sequence[Rewording], rng: Random) -> Iterator[tuple[str, dict[str, str]]]:
        """Yield the start of one text followed by the end of another, with the source of each by its topic."""
        for one in rewordings:
            pair = rng.sample([one, rng.choice(self._pool)], 2)
            head, tail = (each.text.split() for each in pair)
            if min(len(head), len(tail)) > 3:
                words = head[: rng.randint(2, len(head))] + tail[rng.randint(1, len(tail) - 2) :][-6:]
                if len(words) <= 4 + max(len(head), len(tail)):
                    yield " ".join(words), {self.of(source): source for _, source in pair}


def as_words(label: str) -> str:
    return label.replace("_", " ")
