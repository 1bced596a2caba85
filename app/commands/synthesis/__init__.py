"""`kindling synthesize` has a teacher write questions and answers about documents, as rows to fine-tune on."""

import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from random import Random

from ....base.errors import UserError
from ....base.settings import Settings, setting
from ....base.wording import plural
from ....chat.documents import Documents
from ....dataset.documents.search.passages import Passage
from ....device.settings import DeviceSettings
from ....device.training import awake
from ....eval.client import is_url, open_teacher
from ....text.messages import excerpt
from ....trainer.run.locks import exclusive
from ...inference_settings import EMBEDDING_MODEL, DocumentSettings
from .output import Output
from .questions import ATTEMPTS, ask_about
from .rows import RowMaker, pair_of, passage_key

log = logging.getLogger(__name__)

HOLD_OUT_ONE_IN = 7
MIN_PASSAGE_BYTES = 20
MAX_FAILURES_IN_A_ROW = 8
# A stopped run can be continued only with the same values of these.
FIXED_SETTINGS = ("teacher", "test_output", "questions", "unanswerable", "passages")


@dataclass(frozen=True, kw_only=True)
class SynthesizeSettings(Settings):
    data_path: tuple[str, ...] = setting((), "the documents: files, folders or globs")
    teacher: str | None = setting(
        None, "the chat model that writes: a stage name, folder, Hub id or .gguf file, or http://HOST/v1#NAME"
    )
    output: str = setting("synthetic.jsonl", "the .jsonl file for the rows; a stopped run continues in it")
    test_output: str | None = setting(
        None, "a .jsonl file for the questions about a seventh of the passages, which then appear in no row"
    )
    overwrite: bool = setting(False, "begin again, and replace those files")
    questions: int = setting(3, "the number of questions to ask for, for each passage", least=1, most=10)
    unanswerable: float = setting(
        0.15, "the share of questions that get a second row, whose passages lack the answer", least=0, most=1
    )
    passages: int | None = setting(
        None, "the number of passages in a row's prompt; give what you will give with --documents", least=1, most=50
    )
    embedding_model: str = setting(EMBEDDING_MODEL, "the model that finds those passages by meaning, or none")
    limit: int | None = setting(None, "ask about only N passages, from all over the documents", least=1)
    minutes: float | None = setting(None, "begin no further batch of passages after this time", above=0)
    temperature: float = setting(0.3, "the teacher's sampling temperature", least=0)
    seed: int = setting(0, "the random seed of the teacher, and of the order of the passages", least=0)
    api_key: str | None = setting(None, "the API key for a teacher at a URL")
    timeout: float = setting(300.0, "the seconds to wait for each reply of a teacher at a URL", above=0)
    save_dir: str = setting("out", "the folder in which stage names are looked up, and the index is kept")
    hardware: DeviceSettings = DeviceSettings()

    def check_flags(self) -> None:
        if not self.data_path:
            raise UserError("There are no documents to ask about. Name them with --data_path.")
        if not self.teacher:
            raise UserError(
                "Name the model that writes the questions with --teacher, such as ibm-granite/granite-4.0-350m, "
                "or http://localhost:11434/v1#NAME for Ollama."
            )
        for_other_teacher = DeviceSettings.flags().keys() if is_url(self.teacher) else {"api_key", "timeout"}
        if ignored := self.given().keys() & for_other_teacher:
            raise UserError(f"--{min(ignored)} does not apply to the teacher {self.teacher}. Leave it out.")
        for path in self.files:
            if path.suffix.lower() != ".jsonl" or path.is_dir():
                raise UserError(f"{path} must name a .jsonl file, such as pairs.jsonl.")
        if len({path.resolve() for path in self.files}) < len(self.files):
            raise UserError("--output and --test_output are the same file. Name two.")

    @property
    def files(self) -> list[Path]:
        """The file of rows, and then that of test questions if there is one."""
        return [Path(name).expanduser() for name in (self.output, self.test_output) if name is not None]


def synthesize(settings: SynthesizeSettings) -> None:
    settings.check_flags()
    path = settings.files[0]
    with exclusive(path, f"Another run is writing {path}. Wait for it, or choose another --output."), awake():
        output = Output(settings.files, {name: getattr(settings, name) for name in FIXED_SETTINGS}, settings.overwrite)
        search = settings.convert(DocumentSettings, documents=settings.data_path)
        documents = search.open(settings.save_dir, settings.hardware)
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
    teacher = open_teacher(
        name, Path(settings.save_dir).expanduser(), settings.hardware, settings.api_key, settings.timeout
    )
    earlier = (pair_of(row).question for rows in output.rows for row in rows)
    make_rows = RowMaker(documents, name, settings.unanswerable, held_out, earlier)
    nonsense = []  # The last reply about each passage that got no pairs.
    failures_in_a_row = 0
    for batch in _timed_batches(waiting, teacher.batch_size, settings.minutes, output):
        for passage, pairs, reply in ask_about(teacher, batch, settings.questions, settings.temperature, settings.seed):
            if pairs:
                key = passage_key(passage)
                output.add(key, *make_rows(passage, pairs), key in held_out)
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
