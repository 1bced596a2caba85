"""Widen a table of questions and answers, or of texts and labels. The teacher asks each question in other ways.

The answers are never reworded.
"""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from random import Random
from statistics import fmean
from typing import NamedTuple

from ....chat.documents import DECLINE
from ....dataset.fingerprints import plain_form
from ....dataset.starter import general_prompts
from ....model.inference.sampling import Sampling
from ...inference_settings import DocumentSettings
from .output import Output, Row
from .seeds import Seeds, is_held_out, short_hash
from .settings import SynthesizeSettings
from .teacher import LIST_LENGTH, LIST_TOKENS, REQUESTS, Teacher, in_batches, timed
from .topics import Rewording, Topics, as_words

log = logging.getLogger(__name__)

LISTS_AT_ONCE = (48, 96)  # With fewer, a CPU waits for the teacher's weights. More would overrun a time limit.
UNCOVERED_LISTS = 32
SPLICE_ATTEMPTS = 3  # For each rewording. About a third are kept.
OWN_SPLICE_ATTEMPTS, MAX_OWN_SPLICE_ATTEMPTS = 16, 8000  # For each of the user's labeled texts, and for all of them.
NOT_COVERED = ""  # It stands for the question of a row that is declined.


class Ask(NamedTuple):
    """One list to ask the teacher for."""

    key: str
    question: str
    number: int


class Widener:
    def __init__(self, settings: SynthesizeSettings, seeds: Seeds, output: Output) -> None:
        settings.refuse("examples", "labels")
        self.settings, self.seeds, self.output = settings, seeds, output
        self.decline = ("" if seeds.are_labels else DECLINE) if settings.decline is None else settings.decline
        self.answers = seeds.answers | ({NOT_COVERED: self.decline} if self.decline else {})
        embedder = settings.convert(DocumentSettings, decline=DECLINE).embedder(settings.hardware)
        if not embedder:
            log.warning("With no embedding model, a rewording that has drifted to another meaning is not noticed.")
        self.topics = Topics(seeds, embedder)
        self.teacher = Teacher(settings, len(self.topics.questions) * len(REQUESTS["registers"]) * LIST_TOKENS)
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

    def _follow(self) -> None:
        """A changed answer goes to its rewordings. Those of a deleted row, or that a new row covers, are set aside."""
        seeds, output = self.seeds, self.output
        known = {seeds.pair(row)[0] for rows in output.rows for row in rows if row.get("generated") is False}
        new_topics = {topic for topic, own in self.topics.questions.items() if known and known.isdisjoint(own)}
        own = set(map(plain_form, seeds.answers))
        texts = [seeds.pair(row)[0] for rows in output.rows for row in rows if new_topics]
        covered = {text for text, topic in self.topics.covering(texts).items() if topic in new_topics}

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
        self.topics.learn([Rewording(*each) for each in kept if not is_held_out(each[0])])
        self._vary([Rewording(question, question) for question in seeds.answers if question not in sources])

    def _vary(self, own: list[Rewording]) -> None:
        """Teach the user's rows also as they might be typed, so that none is lost among the generated ones."""
        rows = [self._row(_bare(text) + mark, source) for text, source in own for mark in ("", "?")]
        if self.seeds.are_labels:  # One question of an FAQ says too little about its topic to judge a splice.
            rows += self._spliced((own * OWN_SPLICE_ATTEMPTS)[:MAX_OWN_SPLICE_ATTEMPTS], str(self.settings.seed))
        self.output.add([], Counter(), rows)

    def _batches(self) -> list[Sequence[Ask]]:
        """Each batch is in one register and covers the topics evenly, so a run that is cut short has a fair sample."""
        num_lists, num_registers = math.ceil(self.settings.rewordings / LIST_LENGTH), len(REQUESTS["registers"])
        waiting: dict[int, list[Ask]] = defaultdict(list)
        for number in range(num_lists):
            for questions in self.topics.questions.values():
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
            about = f", about {as_words(self.topics.of(ask.question))}" if self.seeds.are_labels else ""
            items.append(f"Sent to: {setting}{about}\nMessage: {_one_line(ask.question)}")
        length = round(fmean(len(ask.question) for ask in batch))
        lists = self.teacher.lists(register, items, batch[0].number, length)
        written = [Rewording(text, ask.question) for ask, lines in zip(batch, lists, strict=True) for text in lines]
        dropped: Counter[str] = Counter()
        new = [each for each in written if self._is_new(each.text, dropped)]
        kept = self.topics.without_drift(new)
        dropped["drifted to another meaning"] = len(new) - len(kept)
        # After the first batch, a good teacher too may have little left to say.
        excused = len(written) - len(new) if self.topics.has_rewordings else 0
        self.teacher.require_usable(len(kept) + excused, LIST_LENGTH * len(batch))
        trained = [each for each in kept if not is_held_out(each.text)]
        self.topics.learn(trained)
        rows = [self._row(_restyled(text), source, teacher=self.teacher.name) for text, source in kept]
        rows += self._spliced(trained * SPLICE_ATTEMPTS, batch[0].key)
        self.output.add([ask.key for ask in batch], dropped, *self.seeds.sort(rows))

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
            covered = self.topics.covering(new)
            dropped["not to be declined, since a row may answer them"] += len(covered)
            uncovered = (_restyled(text) for text in new if text not in covered)
            rows += [self._row(text, NOT_COVERED, answerable=False, **marks) for text in uncovered]
        self.output.add([ask.key for ask in batch], dropped, *self.seeds.sort(rows))

    def _is_new(self, text: str, dropped: Counter[str]) -> bool:
        is_new = (form := plain_form(text)) not in self._seen
        self._seen.add(form)
        dropped["repeated"] += not is_new
        return is_new and bool(form)

    def _spliced(self, rewordings: list[Rewording], seed: str) -> list[Row]:
        return [
            self._row(_restyled(text), source, spliced=True)
            for text, source in self.topics.splices(rewordings, seed)
            if not is_held_out(text) and self._is_new(text, Counter())
        ]

    def _row(self, text: str, source: str, **marks: object) -> Row:
        answer = self.answers[source]
        held_out = plain_form(text) != plain_form(source) and is_held_out(text)
        return self.seeds.row(text, answer, held_out, rewords=source, source_hash=short_hash(source, answer), **marks)


def _one_line(text: str) -> str:
    return " ".join(text.split())


def _bare(text: str) -> str:
    return text.lower().rstrip("?.!？。！ ")


def _restyled(text: str) -> str:
    """Choose the letter case and the final mark at random, so that neither gives away where a text came from."""
    rng = Random(text)
    styled = text[0].upper() + text[1:].rstrip("?.!？。！ ") if rng.random() < 1 / 3 else _bare(text)
    return styled + (text[-1] if text[-1] in "?.!？。！" else "?") * (rng.random() < 1 / 3)
