"""Keep a sample of what a model was taught beside it. A later stage rehearses it, and an export is checked with it."""

import json
import logging
import random
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...base.errors import UserError
from ...base.files import atomic_write
from ...dataset.fingerprints import hash_text, plain_form, plain_prompt
from ...dataset.reader import Reader, detect_stage
from ...dataset.records import Choice, Conversation, Dialogue, Passage, text_size, tools_of
from ...dataset.settings import DataSettings
from ...eval.trained_on import run_folder, training_data
from ...formats.run import read_run
from ...text.messages import Message, excerpt

log = logging.getLogger(__name__)

SAMPLE_FILE = "data_sample.jsonl"
MAX_ROWS = 2000
MAX_BYTES = 4_000_000
MAX_READ_BYTES = 10_000_000  # The sample is drawn from this much of the data's beginning.
PROMPTS_TO_CHECK = 32


class Sample(NamedTuple):
    """Each list is in random order, but for the user's own rows, which stand before generated ones."""

    new: list[Conversation]  # Of the run's own data. A stage that learns from no replies has only prompts.
    earlier: list[Conversation]  # What the stages before it taught, and it does not teach anew.
    updated: list[Conversation]  # Rewordings of a question whose answer it changes, with the new answer.

    @property
    def taught(self) -> list[Conversation]:
        rows = [row for rows in self for row in rows if row.messages[-1]["role"] == "assistant"]
        return _limited(rows)

    def write(self, folder: Path) -> None:
        lines = (json.dumps(vars(row) | {"kind": kind}) + "\n" for kind, rows in self._asdict().items() for row in rows)
        with atomic_write(folder / SAMPLE_FILE) as temporary:
            temporary.write_text("".join(lines), "utf-8")


def record_type_of(settings: DataSettings, record_type: str | None) -> str:
    """Return the stage's type of record. Distillation has none: it takes text or conversations."""
    return record_type or (detect_stage(settings, ("sft", "pretrain")) if settings.data_path else "sft")


def dialogues(settings: DataSettings, record_type: str | None) -> Iterator[Dialogue]:
    """Read the training data quietly. Plain text has no dialogues."""
    record_type = record_type_of(settings, record_type)
    if record_type != "pretrain":
        for record, _, _ in Reader(settings.files(), settings, record_type, quiet=True):
            assert not isinstance(record, Passage | Choice)
            yield record


def draw_sample(
    settings: DataSettings, record_type: str | None, trained: np.ndarray, taught: list[Conversation]
) -> Sample:
    """Sample the records whose hash is among `trained`, and sort out what the starting model was `taught`."""
    rows = _conversations(settings, record_type)
    new = list(compress(rows, np.isin(list(map(_key, rows)), trained)))
    answers = {plain_form(row.question): row.messages[-1] for row in new if row.rewords is None}
    earlier, updated = [], []
    for row in compress(taught, ~np.isin(list(map(_key, taught)), trained)):
        answer = answers.get(plain_form(row.rewords)) if row.rewords else None
        if answer and answer["role"] == "assistant" and answer != row.messages[-1]:
            updated.append(replace(row, messages=[*row.messages[:-1], answer]))
        else:
            earlier.append(row)
    return Sample(_limited(new), earlier, updated)


def warn_of_conflicts(rows: list[Conversation]) -> None:
    """Name the questions that have several answers, of which a model can give back only one."""
    answers: dict[int, dict[str, str]] = defaultdict(dict)
    for row in rows:
        answers[_key(row)][row.messages[-1]["content"].strip()] = excerpt(row.question)
    if questions := [next(iter(each.values())) for each in answers.values() if len(each) > 1]:
        log.warning(f"Rows give different answers to {', '.join(questions[:5])}. Keep one for each.")


def read_sample(model_folder: Path) -> Sample:
    path = run_folder(model_folder) / SAMPLE_FILE
    sample = Sample([], [], [])
    try:
        for row in map(json.loads, path.read_bytes().splitlines() if path.is_file() else ()):
            getattr(sample, row.pop("kind")).append(Conversation(**row))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise UserError(f"{path} is damaged. Remove it, which loses only replay and a check of exports.") from None
    return sample


def read_taught(model_folder: Path) -> list[Conversation]:
    """Return rows that a model was taught. If its run kept no sample, they are read from its data."""
    run, data = read_run(model_folder), training_data(model_folder)
    if (run_folder(model_folder) / SAMPLE_FILE).is_file() or not (run and data and run.stage in ("sft", "lora")):
        return read_sample(model_folder).taught
    if not (rows := _conversations(data, "sft")):
        log.warning(f"What {model_folder} was taught cannot be rehearsed, since {data.data_path[0]} cannot be read.")
    return _limited(rows)


def prompts_to_check(model_folder: Path, system: str | None) -> list[list[Message]]:
    """Return some prompts of the model's own data as a client would send them, without its own system prompt."""
    prompts = {}
    for row in (row for rows in read_sample(model_folder) for row in rows if not row.tools):
        end = max(index + 1 for index, turn in enumerate(row.messages) if turn["role"] == "user")
        prompt = [Message(role=turn["role"], content=turn["content"]) for turn in row.messages[:end]]
        prompts[repr(prompt)] = prompt[prompt[0] == {"role": "system", "content": system} :]
    return list(prompts.values())[:PROMPTS_TO_CHECK]


def _conversations(settings: DataSettings, record_type: str | None) -> list[Conversation]:
    rows, size = [], 0
    with suppress(UserError):  # The run has accepted the data, but a reward may read it in another way than this.
        for record in dialogues(settings, record_type):
            row = record if isinstance(record, Conversation) else Conversation(record.prompt, tools_of(record))
            rows += [row] if row.question else []
            if (size := size + 100 + text_size(row)) > MAX_READ_BYTES:
                break
    return rows


def _key(row: Conversation) -> int:
    """Return the `text_hash` of the row's fingerprint, without the cost of its sketch."""
    has_reply = row.messages[-1]["role"] == "assistant"
    return hash_text(plain_prompt(row.messages[: -1 if has_reply else None]))


def _limited(rows: list[Conversation]) -> list[Conversation]:
    rows = sorted(random.Random(0).sample(rows, len(rows)), key=lambda row: row.rewords is not None)[:MAX_ROWS]
    return [row for row, total in zip(rows, accumulate(map(text_size, rows)), strict=True) if total <= MAX_BYTES]
