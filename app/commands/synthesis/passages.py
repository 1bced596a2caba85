"""Have the teacher ask about each passage of some documents, and keep the rows in step with the documents."""

import logging
from collections.abc import Collection
from random import Random

from ....base.errors import UserError
from ....base.wording import plural
from ....chat.documents import DECLINE, Documents
from ....text.messages import excerpt
from ...inference_settings import DocumentSettings
from .output import Output
from .questions import ATTEMPTS, ask_about
from .rows import RowMaker, fault, pair_of, passage_key, stale_rows
from .settings import HOLD_OUT_ONE_IN, SynthesizeSettings
from .teacher import Teacher, in_batches, timed

log = logging.getLogger(__name__)

MIN_PASSAGE_BYTES = 20
MAX_FAILURES_IN_A_ROW = 8
TOKENS_PER_PASSAGE = 400


def ask_about_passages(settings: SynthesizeSettings, output: Output) -> None:
    paths = settings.data.data_path
    documents = settings.convert(DocumentSettings, documents=paths, decline=DECLINE).open(
        settings.save_dir, settings.hardware
    )
    assert documents
    documents.index.wait_for_vectors()
    passages = {
        passage_key(passage): passage
        for passage in documents.index.passages()
        if len(passage.text.encode()) >= MIN_PASSAGE_BYTES
    }
    if not passages:
        raise UserError(f"{', '.join(paths)} has no passage long enough to ask about. Give more text.")
    _follow(output, documents, passages)
    held_out = _held_out(sorted(passages)) if settings.test_output else set()
    order = sorted(passages, key=lambda key: Random(f"{settings.seed} {key}").random())[: settings.limit]
    waiting = [passages[key] for key in order if key not in output.done]
    if output.done:
        log.info(f"Done before: {len(order) - len(waiting):,} of {plural(len(order), 'passage')}")
    if not waiting:
        return
    teacher = Teacher(settings, TOKENS_PER_PASSAGE * len(waiting))
    name, client = teacher.name, teacher.client
    temperature = 0.3 if settings.temperature is None else settings.temperature
    earlier = (pair_of(row).question for rows in output.rows for row in rows)
    make_rows = RowMaker(documents, name, settings.unanswerable, held_out, earlier)
    nonsense = []  # The last reply about each passage that got no pairs.
    failures_in_a_row = 0
    for batch in timed(in_batches(waiting, client.batch_size), "passage", settings.minutes, output):
        for passage, pairs, reply in ask_about(client, batch, settings.questions, temperature, settings.seed):
            if pairs:
                key = passage_key(passage)
                rows, dropped = make_rows(passage, pairs)
                output.add([key], dropped, *([], rows) if key in held_out else (rows,))
            else:
                nonsense.append(reply)
            failures_in_a_row = 0 if pairs else failures_in_a_row + 1
        if failures_in_a_row >= min(MAX_FAILURES_IN_A_ROW, len(order)):
            raise UserError(
                f"{name} wrote no questions for {plural(failures_in_a_row, 'passage')} in a row, in {ATTEMPTS} "
                f"attempts each. Its last reply was {excerpt(nonsense[-1])}. Check it, or choose another."
            )
    failure = f"The teacher wrote nonsense for {plural(len(nonsense), 'passage')}, in {ATTEMPTS} attempts each."
    if nonsense and output.is_replacing:
        raise UserError(f"{failure} Retry with another --seed, or move the old file away to do without them.")
    if nonsense:
        log.warning(f"{failure} Run the command again with another --seed to retry.")


def _held_out(keys: list[str]) -> set[str]:
    """Choose by the text alone, so that no passage changes sides when documents are added. Few passages give one."""
    chosen = {key for key in keys if int(key, 16) % HOLD_OUT_ONE_IN == 0}
    return chosen if 0 < len(chosen) < len(keys) else set(keys[1:2])


def _follow(output: Output, documents: Documents, keys: Collection[str]) -> None:
    """Set aside the rows whose passages have changed, and forget the passages that have to be asked about again.

    `keys` names the passages that there are now. The rows go last, so that a crash in between loses nothing.
    """
    again = output.done.keys() - keys
    stale = [row for rows in output.rows if output.done for row in stale_rows(rows, documents, bool(again))]
    for pair in (pair_of(row) for row in stale if row.get("answerable", True)):
        for passage in documents.find(pair.question):
            # The row was this passage's, or may have made a question of this passage count as repeated.
            if not fault(pair, passage) or "repeated" in output.done.get(passage_key(passage), ()):
                again.add(passage_key(passage))
    output.forget(again)
    gone = set(map(id, stale))
    output.revise(lambda row: None if id(row) in gone else row, "whose passages are changed or gone")
