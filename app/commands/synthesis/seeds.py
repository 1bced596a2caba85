"""Read the user's own rows, and keep the rows that are made from them in step with them."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from ....base.errors import UserError
from ....dataset.files.file_types import ROW_SUFFIXES, suffix
from ....dataset.files.paths import Files
from ....dataset.fingerprints import hash_text, plain_form
from ....dataset.layouts.labels import LABEL_LAYOUT
from ....dataset.reader import Reader
from ....dataset.records import Conversation, Passage, Problem
from ....dataset.settings import SplitSettings
from ....text.messages import excerpt
from .output import Output, Row
from .settings import HOLD_OUT_ONE_IN, SynthesizeSettings

log = logging.getLogger(__name__)

MAX_SEEDS = 20_000
MAX_NAMED = 5


@dataclass
class Seeds:
    """What a dataset is grown from."""

    system: str | None
    has_test_file: bool
    answers: dict[str, str] = field(default_factory=dict)  # By question.
    unlabeled: list[str] = field(default_factory=list)
    are_labels: bool = False

    @property
    def columns(self) -> tuple[str, str]:
        return ("text", "label") if self.are_labels else ("question", "answer")

    def pair(self, row: Row) -> tuple[str, str]:
        question, answer = self.columns
        return str(row.get(question, "")), str(row.get(answer, ""))

    def row(self, question: str, answer: str, is_held_out: bool = False, **marks: Any) -> Row:
        """Without --test_output, held-out rows are the validation split of the one file."""
        row: Row = {"system": self.system} if self.system else {}
        row |= dict(zip(self.columns, (question, answer), strict=True)) | {"generated": bool(marks)} | marks
        return row if self.has_test_file else row | {"split": "validation" if is_held_out else "train"}

    def sort(self, rows: list[Row]) -> list[list[Row]]:
        """Return the rows of each output file."""
        if not self.has_test_file:
            return [rows]
        return [[row for row in rows if is_held_out(self.pair(row)[0]) == side] for side in (False, True)]

    def follow(self, output: Output, revised: Callable[[Row], Row | None]) -> None:
        """Copy the user's rows into the output, and revise the generated ones. Rows that a user added stay."""
        own = [self.row(question, answer) for question, answer in self.answers.items()]
        pairs = set(self.answers.items())

        def revise(row: Row) -> Row | None:
            if row.get("generated") is False:
                return row if self.pair(row) in pairs else None
            return revised(row) if row.get("generated") else row

        output.revise(revise, "whose source is changed or gone")
        present = {self.pair(row) for row in output.rows[0] if row.get("generated") is False}
        output.add([], Counter(), [row for row in own if self.pair(row) not in present])


def is_held_out(text: str) -> bool:
    return hash_text(plain_form(text)) % HOLD_OUT_ONE_IN == 0


def short_hash(*texts: str) -> str:
    return f"{hash_text(repr(texts)) % 16**12:012x}"


def read_seeds(settings: SynthesizeSettings) -> Seeds:
    """Read each file as questions with answers, or else as texts that have none yet."""
    seeds = Seeds(settings.data.system or None, settings.test_output is not None, are_labels=bool(settings.labels))
    places: dict[str, dict[str, str]] = defaultdict(dict)  # Where each answer to each question first stands.
    files = settings.data.files()
    for file in files.found:
        reader = _reader(settings, replace(files, found=[file]))
        for record, location, _ in reader:
            if isinstance(record, Conversation):
                *system, question, answer = _exchange(record, location)
                if system and (seeds.answers and system[0] != seeds.system):
                    raise UserError(f"{location} has another system prompt than the rows before it. Give them one.")
                seeds.system = system[0] if system else seeds.system
                seeds.answers[question] = answer
                places[plain_form(question)].setdefault(answer, f"{excerpt(question)} at {location}")
            else:
                assert isinstance(record, Problem | Passage)
                text = record.question if isinstance(record, Problem) else record.text
                texts = [text] if suffix(file.path) in ROW_SUFFIXES else text.splitlines()
                seeds.unlabeled += filter(None, map(str.strip, texts))
            if len(seeds.answers) + len(seeds.unlabeled) > MAX_SEEDS:
                raise UserError(f"The data has more than {MAX_SEEDS:,} rows. Give fewer, or train on it as it is.")
        reader.stats.log_summary(reader.files, reader.stats.findings)
        seeds.are_labels |= any(layout.startswith(LABEL_LAYOUT) for layout in reader.stats.layouts)
    if conflicts := [" and ".join(each.values()) for each in places.values() if len(each) > 1]:
        listed = "".join(f"\n  {conflict}" for conflict in conflicts[:MAX_NAMED])
        raise UserError(f"The same question has different answers. Keep one, or make the questions differ:{listed}")
    return seeds


def _reader(settings: SynthesizeSettings, files: Files) -> Reader:
    """Return a reader for the kind of record that the file begins with."""
    errors = []
    data = settings.data.convert(SplitSettings, system=None)
    may_be_unlabeled = settings.write != "rewordings" and (settings.data.system or settings.labels)
    for stage in ("sft", "grpo", "pretrain") if may_be_unlabeled else ("sft",):
        try:
            next(iter(Reader(files, data, stage, quiet=True)))
            return Reader(files, data, stage)
        except UserError as error:
            errors.append(error)
    remedy = "" if may_be_unlabeled else " To have a teacher label texts, give --labels or --system."
    raise UserError(f"{errors[0]}{remedy}")


def _exchange(record: Conversation, location: str) -> list[str]:
    roles = [message["role"] for message in record.messages]
    if roles not in (["user", "assistant"], ["system", "user", "assistant"]) or record.tools:
        raise UserError(f"{location} is more than a question and its answer, so it cannot be widened. Remove it.")
    return [message["content"] for message in record.messages]
