"""`kindling synthesize` has a teacher write questions and answers about documents, as rows to fine-tune on."""

import logging
import math
import time
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from random import Random

from ....base.errors import UserError
from ....base.wording import plural
from ....chat.documents import Documents
from ....dataset.search.passages import Passage
from ....device.training import awake
from ....eval.remote import is_url
from ....text.messages import excerpt
from ....trainer.run.locks import exclusive
from .output import Output
from .rows import RowMaker, pair_of, passage_key
from .settings import SynthesizeSettings
from .teacher import ATTEMPTS, Teacher

__all__ = ["SynthesizeSettings", "synthesize"]

log = logging.getLogger(__name__)

HOLD_OUT_ONE_IN = 7
MIN_PASSAGE_BYTES = 20
MAX_FAILURES_IN_A_ROW = 8
# A stopped run can be continued only with the same values of these.
FIXED_SETTINGS = ("teacher", "test_output", "questions", "unanswerable", "passages")


def synthesize(settings: SynthesizeSettings) -> None:
    settings.check_flags()
    path = settings.files[0]
    with exclusive(path, f"Another run is writing {path}. Wait for it, or choose another --output."), awake():
        output = Output(settings.files, {name: getattr(settings, name) for name in FIXED_SETTINGS}, settings.overwrite)
        documents = settings.search.open(settings.save_dir)
        assert documents
        try:
            _ask_about_passages(settings, documents, output)
        except (UserError, KeyboardInterrupt) as stop:
            if output.done:
                again = "the same command without --overwrite" if settings.overwrite else "the same command again"
                kept = f"{plural(len(output.rows[0]), 'row')} so far in {output.files[0]}. Run {again} to continue."
                untouched = f" {path} is as it was." if output.is_replacing else ""
                stop.args = (f"{str(stop) or 'Stopped.'}{untouched} Kept: {kept}",)
            raise
        if output.dropped:
            reasons = "; ".join(f"{count:,} {reason}" for reason, count in output.dropped.most_common())
            log.info(f"Dropped {plural(output.dropped.total(), 'pair')}: {reasons}.")
        if not output.rows[0]:
            raise UserError("None of the teacher's pairs could be kept. Choose a larger teacher, or more documents.")
        output.commit()
    _report(settings.files, output)


def _ask_about_passages(settings: SynthesizeSettings, documents: Documents, output: Output) -> None:
    passages = {
        passage_key(passage): passage
        for passage in documents.index.passages()
        if len(passage.text.encode()) >= MIN_PASSAGE_BYTES
    }
    if not passages:
        raise UserError(f"{', '.join(settings.data_path)} has no passage long enough to ask about. Give more text.")
    output.follow(documents, passages)
    held_out = _held_out(sorted(passages)) if settings.test_output else set()
    order = sorted(passages, key=lambda key: Random(f"{settings.seed} {key}").random())[: settings.limit]
    waiting = [passages[key] for key in order if key not in output.done]
    if output.done:
        log.info(f"Done before: {len(order) - len(waiting):,} of {plural(len(order), 'passage')}")
    if not waiting:
        return
    name = str(settings.teacher)
    log.info(f"{'Sending' if is_url(name) else 'Giving'} {plural(len(waiting), 'passage')} to {name}")
    teacher = Teacher(settings)
    earlier = (pair_of(row).question for rows in output.rows for row in rows)
    make_rows = RowMaker(documents, name, settings.unanswerable, held_out, earlier)
    failures = failures_in_a_row = 0
    for batch in _timed_batches(waiting, teacher.batch_size, settings.minutes, output):
        for passage, pairs in teacher.ask(batch):
            if pairs:
                key = passage_key(passage)
                output.add(key, make_rows(passage, pairs), key in held_out)
            failures += not pairs
            failures_in_a_row = 0 if pairs else failures_in_a_row + 1
        if failures_in_a_row >= min(MAX_FAILURES_IN_A_ROW, len(order)):
            raise UserError(
                f"{name} wrote no questions for {plural(failures_in_a_row, 'passage')} in a row, in {ATTEMPTS} "
                f"attempts each. Its last reply was {excerpt(teacher.last_nonsense)}. Check it, or choose another."
            )
    nonsense = f"The teacher wrote nonsense for {plural(failures, 'passage')}, in {ATTEMPTS} attempts each."
    if failures and output.is_replacing:
        raise UserError(f"{nonsense} Retry with another --seed, or move the old file away to do without them.")
    if failures:
        log.warning(f"{nonsense} Run the command again with another --seed to retry.")


def _held_out(keys: list[str]) -> set[str]:
    """Choose by the text alone, so that no passage changes sides when documents are added. Few passages give one."""
    chosen = {key for key in keys if int(key, 16) % HOLD_OUT_ONE_IN == 0}
    return chosen if 0 < len(chosen) < len(keys) else set(keys[1:2])


def _timed_batches(
    passages: list[Passage], size: int, minutes: float | None, output: Output
) -> Iterator[list[Passage]]:
    """Yield batches until the time is up, and show the progress after each."""
    start = time.monotonic()
    allowed = 60 * minutes if minutes else math.inf
    for first in range(0, len(passages), size):
        yield passages[first : first + size]
        done = min(first + size, len(passages))
        elapsed = time.monotonic() - start
        left = max(0, min(elapsed * (len(passages) - done) / done, allowed - elapsed))
        log.info(
            f"{done:,} of {plural(len(passages), 'passage')}  {sum(map(len, output.rows)):,} written  "
            f"{output.dropped.total():,} dropped  {timedelta(seconds=round(left))} left"
        )
        if elapsed >= allowed and done < len(passages):
            log.info(f"The time is up, with {plural(len(passages) - done, 'passage')} not asked about.")
            return


def _report(files: list[Path], output: Output) -> None:
    unanswerable = sum(row.get("answerable") is False for row in output.rows[0])
    log.info(f"{files[0]} has {plural(len(output.rows[0]), 'generated row')}, {unanswerable:,} with no answer.")
    for path, rows in zip(files[1:], output.rows[1:], strict=True):
        log.log(logging.INFO if rows else logging.WARNING, f"{path} has {plural(len(rows), 'held-out question')}.")
    log.info("Read a few before you train: a teacher's answer can be in the passage and still be wrong.")
