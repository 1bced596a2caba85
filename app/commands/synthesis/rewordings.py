"""Widen a table of questions and answers, or of texts and labels. Only the questions are reworded.

The teacher asks each question in other ways. An embedding model drops those that have drifted to another row's meaning.
It also labels splices of two questions, which show the student which words decide the answer (Tang et al. 2019).
"""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from random import Random
from statistics import fmean
from typing import NamedTuple

from ....chat.documents import DECLINE
from ....dataset.documents.search.centroids import Centroids
from ....dataset.documents.search.meanings import Meanings
from ....dataset.fingerprints import plain_form
from ....dataset.starter import general_prompts
from ....model.inference.sampling import Sampling
from ...inference_settings import DocumentSettings
from .output import Output, Row
from .seeds import Seeds, is_held_out, short_hash
from .settings import SynthesizeSettings
from .teacher import LIST_LENGTH, LIST_TOKENS, REQUESTS, Teacher, in_batches, timed

log = logging.getLogger(__name__)

LISTS_AT_ONCE = (48, 96)  # With fewer, a CPU waits for the teacher's weights. More would overrun a time limit.
UNCOVERED_LISTS = 32
SAME_MEANING = 0.5  # A text at least this like a row is about it, and one less like every row is not covered.
SPLICE_MARGIN = 0.08  # A splice has to be this much more like one row than like any other.
SPLICE_ATTEMPTS = 3  # For each rewording. About a third are kept.
NOT_COVERED = ""  # It stands for the question of a row that is declined.


class Ask(NamedTuple):
    """One list to ask the teacher for."""

    key: str
    question: str
    number: int


class Widener:
    """A topic is a label, or a row of an FAQ."""

    def __init__(self, settings: SynthesizeSettings, seeds: Seeds, output: Output) -> None:
        settings.refuse("examples", "labels")
        self.settings, self.seeds, self.output = settings, seeds, output
        self.decline = ("" if seeds.are_labels else DECLINE) if settings.decline is None else settings.decline
        self.answers = seeds.answers | ({NOT_COVERED: self.decline} if self.decline else {})
        self.topics: dict[str, list[str]] = defaultdict(list)  # The user's questions of each.
        for question in seeds.answers:
            self.topics[self._topic(question)].append(question)
        self.teacher = Teacher(settings, len(self.topics) * len(REQUESTS["registers"]) * LIST_TOKENS)
        embedder = settings.convert(DocumentSettings, decline=DECLINE).embedder(settings.hardware)
        self.centroids = Centroids(Meanings(embedder), self.topics) if embedder else None
        if not embedder:
            log.warning("With no embedding model, a rewording that has drifted to another meaning is not noticed.")
        self._pool: list[tuple[str, str]] = []  # The texts that splices are made of, each with the question it rewords.
        self._seen: set[str] = set()

    def run(self) -> None:
        self._follow()
        batches = self._batches()
        setting = self._setting() if batches else ""
        for batch in timed(batches, "list", self.settings.minutes, self.output):
            if batch[0].question == NOT_COVERED:
                self._ask_uncovered(batch, setting)
            else:
                self._ask_rewordings(batch, setting)

    def _topic(self, question: str) -> str:
        return self.seeds.answers[question] if self.seeds.are_labels else question

    def _follow(self) -> None:
        """A changed answer goes to its rewordings. Those of a deleted row, or that a new row covers, are set aside."""
        seeds, output = self.seeds, self.output
        known = {seeds.pair(row)[0] for rows in output.rows for row in rows if row.get("generated") is False}
        new_topics = {topic for topic, questions in self.topics.items() if known and known.isdisjoint(questions)}
        own = set(map(plain_form, seeds.answers))
        covered = set()
        if self.centroids and new_topics:
            texts = [seeds.pair(row)[0] for rows in output.rows for row in rows]
            found = zip(texts, self.centroids.nearest(texts), strict=True)
            covered = {text for text, (topic, score, _) in found if topic in new_topics and score >= SAME_MEANING}

        def revised(row: Row) -> Row | None:
            text, source = seeds.pair(row)[0], row.get("rewords", NOT_COVERED)
            is_taken = plain_form(text) != plain_form(source) and (text in covered or plain_form(text) in own)
            if source not in self.answers or is_taken:
                return None
            if row.get("source_hash") == (current := short_hash(source, self.answers[source])):
                return row  # If its answer is not its source's, the user has corrected it.
            return row | {seeds.columns[1]: self.answers[source], "source_hash": current}

        seeds.follow(output, revised)
        sources = {row.get("rewords") for rows in output.rows for row in rows}
        written_for = {short_hash(source) for source in sources if source is not None}
        output.forget([key for key in output.done if key.split()[0] not in written_for])
        self._seen = {plain_form(seeds.pair(row)[0]) for rows in output.rows for row in rows}
        pairs = [(*seeds.pair(row), row.get("rewords")) for row in output.rows[0] if row.get("teacher")]
        kept = [(text, source) for text, answer, source in pairs if source and answer == self.answers.get(source)]
        self._learn([each for each in kept if not is_held_out(each[0])])
        self._pool += [(question, question) for question in seeds.answers]
        # Each of the user's rows is also taught as it might be typed, so that none is lost among the generated ones.
        bare = [(question, _bare(question)) for question in seeds.answers if question not in sources]
        output.add({}, [self._row(text, question) for question, lower in bare for text in (lower, f"{lower}?")])

    def _batches(self) -> list[Sequence[Ask]]:
        """Each batch is in one register and covers the topics evenly, so a run that is cut short has a fair sample."""
        num_lists, num_registers = math.ceil(self.settings.rewordings / LIST_LENGTH), len(REQUESTS["registers"])
        waiting: dict[int, list[Ask]] = defaultdict(list)
        for number in range(num_lists):
            for questions in self.topics.values():
                question = questions[number % len(questions)]
                if (key := f"{short_hash(question)} {number}") not in self.output.done:
                    waiting[number].append(Ask(key, question, number))
        fewest, most = LISTS_AT_ONCE
        together = num_registers * math.ceil(fewest / max(map(len, waiting.values()), default=1))
        batches: list[Sequence[Ask]] = []
        for first in (number for number in range(num_lists) if number % together < num_registers):
            asks = [
                ask
                for number in range(first, first - first % together + together, num_registers)
                for ask in waiting[number]
            ]
            batches += in_batches(asks, math.ceil(len(asks) / math.ceil(len(asks) / most))) if asks else []
        if self.decline and f"{short_hash(NOT_COVERED)} 0" not in self.output.done:
            key = short_hash(NOT_COVERED)
            batches.insert(1, [Ask(f"{key} {number}", NOT_COVERED, number) for number in range(UNCOVERED_LISTS)])
        return batches

    def _setting(self) -> str:
        """Return whom the questions are put to. Without that, "my account" drifts to every kind of account."""
        questions = Random(0).sample(list(self.seeds.answers), min(12, len(self.seeds.answers)))
        shown = "\n".join(_one_line(question)[:100] for question in questions)
        (lines,) = self.teacher.ask(REQUESTS["setting"], [shown], Sampling(temperature=0, max_new_tokens=24))
        return lines[0][:60].rstrip(".") if lines else "a help desk"

    def _ask_rewordings(self, batch: Sequence[Ask], setting: str) -> None:
        register = REQUESTS["registers"][batch[0].number % len(REQUESTS["registers"])]
        items = []
        for ask in batch:
            about = f", about {self._topic(ask.question).replace('_', ' ')}" if self.seeds.are_labels else ""
            items.append(f"Sent to: {setting}{about}\nMessage: {_one_line(ask.question)}")
        length = round(fmean(len(ask.question) for ask in batch))
        lists = self.teacher.lists(register, items, batch[0].number, length)
        written = [(text, ask.question) for ask, lines in zip(batch, lists, strict=True) for text in lines]
        dropped: Counter[str] = Counter()
        new = [each for each in written if self._is_new(each[0], dropped)]
        kept = self._without_drift(new)
        dropped["drifted to another meaning"] = len(new) - len(kept)
        if len(self._pool) == len(self.seeds.answers):  # Later, a good teacher too may have little left to say.
            self.teacher.require_usable(len(kept), LIST_LENGTH * len(batch))
        else:
            self.teacher.require_usable(len(written) - dropped["drifted to another meaning"], LIST_LENGTH * len(batch))
        trained = [each for each in kept if not is_held_out(each[0])]
        self._learn(trained)
        rows = [self._row(_restyled(text), source, teacher=self.teacher.name) for text, source in kept]
        splices = [self._row(text, source, spliced=True) for text, source in self._splices(trained, batch[0].key)]
        self._add(batch, dropped, rows + splices)

    def _ask_uncovered(self, batch: Sequence[Ask], setting: str) -> None:
        """The teacher writes questions that are near the table's subject, and the general prompts are far from it."""
        questions = list(map(_one_line, self.seeds.answers))
        shown = (Random(ask.number).sample(questions, min(2, len(questions))) for ask in batch)
        items = ["\n".join([f"Sent to: {setting}", *some]) for some in shown]
        near = [text for lines in self.teacher.lists(REQUESTS["uncovered"], items, 0) for text in lines]
        dropped: Counter[str] = Counter()
        rows = []
        for texts, marks in ((near, {"teacher": self.teacher.name}), (general_prompts(), {})):
            new = [text for text in texts if self._is_new(text, dropped)]
            scores = [each.score for each in self.centroids.nearest(new)] if self.centroids else [0] * len(new)
            uncovered = [text for text, score in zip(new, scores, strict=True) if score < SAME_MEANING]
            dropped["not to be declined, since a row may answer them"] += len(new) - len(uncovered)
            rows += [self._row(_restyled(text), NOT_COVERED, answerable=False, **marks) for text in uncovered]
        self._add(batch, dropped, rows)

    def _is_new(self, text: str, dropped: Counter[str]) -> bool:
        is_new = (form := plain_form(text)) not in self._seen
        self._seen.add(form)
        dropped["repeated"] += not is_new
        return is_new and bool(form)

    def _without_drift(self, written: list[tuple[str, str]]) -> list[tuple[str, str]]:
        """Each is compared with all that has been written for each topic, itself excepted."""
        if not (self.centroids and written):
            return written
        texts, topics = [text for text, _ in written], [self._topic(source) for _, source in written]
        return [
            (text, source)
            for (text, source), nearest in zip(written, self.centroids.nearest(texts, topics), strict=True)
            if nearest.score >= SAME_MEANING and self.answers[self.topics[nearest.topic][0]] == self.answers[source]
        ]

    def _learn(self, rewordings: list[tuple[str, str]]) -> None:
        self._pool += rewordings
        if self.centroids:
            self.centroids.add([text for text, _ in rewordings], [self._topic(source) for _, source in rewordings])

    def _splices(self, new: list[tuple[str, str]], seed: str) -> list[tuple[str, str]]:
        """Join the start of one text to the end of another. Keep those that clearly still mean what one of them did."""
        rng, spliced = Random(seed), []
        for one in new * SPLICE_ATTEMPTS if self.centroids else ():
            (start, first), (end, second) = rng.sample([one, rng.choice(self._pool)], 2)
            if min(len(head := start.split()), len(tail := end.split())) > 3:
                words = head[: rng.randint(2, len(head))] + tail[rng.randint(1, len(tail) - 2) :][-6:]
                text = _restyled(" ".join(words))
                if (
                    len(words) <= 4 + max(len(head), len(tail))
                    and not is_held_out(text)
                    and self._is_new(text, Counter())
                ):
                    spliced.append((text, {self._topic(source): source for source in (first, second)}))
        found = self.centroids.nearest([text for text, _ in spliced]) if self.centroids else []
        return [
            (text, sources[nearest.topic])
            for (text, sources), nearest in zip(spliced, found, strict=True)
            if nearest.topic in sources and nearest.score >= SAME_MEANING and nearest.margin >= SPLICE_MARGIN
        ]

    def _row(self, text: str, source: str, **marks: object) -> Row:
        answer = self.answers[source]
        held_out = plain_form(text) != plain_form(source) and is_held_out(text)
        return self.seeds.row(text, answer, held_out, rewords=source, source_hash=short_hash(source, answer), **marks)

    def _add(self, batch: Sequence[Ask], dropped: Counter[str], rows: list[Row]) -> None:
        done = {ask.key: +dropped if ask is batch[0] else Counter[str]() for ask in batch}
        self.output.add(done, *self.seeds.sort(rows))


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _bare(text: str) -> str:
    return text.lower().rstrip("?.!？。！ ")


def _restyled(text: str) -> str:
    """Choose the letter case and the final mark at random, so that neither gives away where a text came from."""
    rng = Random(text)
    styled = text[0].upper() + text[1:].rstrip("?.!？。！ ") if rng.random() < 1 / 3 else _bare(text)
    return styled + (text[-1] if text[-1] in "?.!？。！" else "?") * (rng.random() < 1 / 3)
