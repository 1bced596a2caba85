"""Stream records out of files, and stop at or skip the malformed ones. Every error names the file and the line."""

import logging
import random
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain, islice
from typing import NamedTuple, TypeVar

from ..base.errors import UserError
from ..base.wording import plural
from ..text.template import CHATML, ChatTemplate
from ..text.vocabulary import CONTROL_TOKENS, TAGS
from .documents import read_document
from .documents.paragraph import UnreadableDocument
from .files.charsets import check_encoding
from .files.containers import WORKBOOK, Container, Document, PlainText, RowStream, open_container
from .files.file_types import MARKUP_SUFFIXES, PROSE_SUFFIXES, suffix
from .files.json_rows import BadJson
from .files.json_shapes import unwrap_rows
from .files.passages import passages
from .files.paths import File, Files
from .files.split_names import split_of_row
from .layouts.fields import BadField
from .layouts.row import DoubtfulGuess, SkipRecord, WrongLayout
from .records import STAGES, Choice, Conversation, Pair, Passage, Problem, Record, Solution, messages_of, tools_of
from .row_parser import RowParser
from .settings import DataSettings, SplitSettings
from .stats import ReadStats

log = logging.getLogger(__name__)

T = TypeVar("T")

PREVIEW_ROWS = 200
PROGRESS_SECONDS = 3
MAX_SAMPLE_CHARS = 20_000_000  # A tokenizer gains nothing from more text than this.
STAGE_OF = {Passage: "pretrain", Conversation: "sft", Pair: "dpo", Solution: "prm", Problem: "grpo", Choice: "choice"}


class LocatedRecord(NamedTuple):
    record: Record
    location: str  # The file and line, for messages.
    source: int  # Which --data_path it comes from.


class Reader:
    """An iterable over the records of some files. Iterate over it once; `stats` then says what was read.

    Rows are read as data for `stage`. If that is None, each row is read as whatever its fields suggest.

    Of data that comes in splits, the first of `splits` that it has is read, along with any data that has none. If
    validation or test is the only one given, nothing else is read. A reader of held-out data is given its splits as
    `held_out`. A `quiet` reader leaves `log_choices` to its caller.
    """

    def __init__(
        self, files: Files, settings: DataSettings, stage: str | None, quiet: bool = False, held_out: Sequence[str] = ()
    ) -> None:
        self.files = files
        self.settings = settings
        self.stage = stage
        self.splits = tuple(held_out) or ((settings.split,) if settings.split else settings.DEFAULT_SPLITS)
        self.stats = ReadStats()
        self._held_out = held_out
        self._quiet = quiet
        # Among several training files, or in held-out ones, --columns applies only where its fields exist.
        self.parser = RowParser(settings, stage, self.stats, columns_required=len(files.found) == 1 and not held_out)
        check_encoding(settings.encoding)

    def __iter__(self) -> Iterator[LocatedRecord]:
        try:
            yield from self._read_split(self.splits[0])
            others = [split for split in self.splits if split in self.stats.other_splits]
            if others and not self.stats.records:
                yield from self._read_split(others[0])
        finally:  # A caller may stop early.
            if not self._quiet:
                self.stats.log_choices(self.files)
        if not self.stats.read:
            raise self._no_records_error()
        if not self._held_out:
            self._check_flags_were_used()

    def map(self, convert: Callable[[Record, int], T]) -> Iterator[T]:
        """Yield what `convert` makes of each record and its source.

        It may raise SkipRecord. If it raises UserError, as a chat template does, the record counts as malformed.
        """
        for record, location, source in self:
            try:
                yield convert(record, source)
            except SkipRecord as reason:
                self.stats.skip(f"skipped for having {reason}", location)
            except UserError as error:
                self._reject(location, BadField("the conversation", f"cannot be used ({str(error).rstrip('.')})"))

    def _read_split(self, split: str) -> Iterator[LocatedRecord]:
        self.stats.other_splits = []
        self.stats.skipped_files = []
        self.stats.unreadable = []
        files = enumerate(self.files.found)
        last_line_time = time.monotonic()
        for index, file in [(index, file) for index, file in files if not file.split or self._is_in(file.split, split)]:
            for record, location in self._read_file(index, file, split):
                yield LocatedRecord(record, location, file.source)
                if time.monotonic() - last_line_time >= PROGRESS_SECONDS:
                    last_line_time = time.monotonic()
                    log.info(f"Reading {file.path}: {plural(self.stats.records, 'record')} so far")

    def _is_in(self, own_split: str | None, split: str) -> bool:
        """Return whether a file or a row belongs to `split`, and note the splits that are met."""
        if own_split is None:
            return len(self.splits) > 1 or split in ("train", "all")
        if split in (own_split, "all"):
            self.stats.split = split
            return True
        if own_split not in self.stats.other_splits:
            self.stats.other_splits.append(own_split)
        return False

    def open(self, index: int) -> AbstractContextManager[Container]:
        """Open one of the files."""
        file, settings, given = self.files.found[index], self.settings, self.parser.given_names
        prefer_text = self.stage == "pretrain" or (suffix(file.path) in MARKUP_SUFFIXES and not file.explicit)
        note = partial(self.stats.note, index)
        return open_container(file.path, settings.encoding, settings.sheet, given, prefer_text, note)

    def _read_file(self, index: int, file: File, split: str) -> Iterator[tuple[Record, str]]:
        if file.documentation:
            self.stats.skipped_files.append(index)
            return
        with self.open(index) as container:
            if isinstance(container, RowStream):
                try:
                    yield from self._read_rows(container, index, split)
                except BadJson as error:
                    raise UserError(f"{file.path}, {error}") from None
            elif self.stage not in (None, "pretrain") and not file.explicit:  # Such as notes beside the data.
                self.stats.skipped_files.append(index)
            elif self._is_in(file.split, split):
                try:
                    yield from self._read_text(container, index)
                except UnreadableDocument as error:
                    if len(self.files.found) == 1:
                        raise
                    self.stats.unreadable.append((index, error.cause))

    def _check_flags_were_used(self) -> None:
        """Raise if a flag applied to nothing. Files may differ in layout, so it need not apply to all of them."""
        fields = ", ".join(self.stats.fields) or "none"
        reasons = {
            "columns": f"no file has all of those fields. The fields found are: {fields}.",
            "system": "the data holds no conversations. Leave it out.",
            "calculator_calls": "no reply to learn from has annotations such as <<6*7=42>>. Leave it out.",
            "sheet": "no workbook is read. Leave it out.",
        }
        if self.settings.split != "all" and not (self.stats.split or self.stats.other_splits):
            reasons["split"] = "the data does not come in splits. Leave it out."
        for flag, reason in reasons.items():
            if getattr(self.settings, flag) and flag not in self.parser.used_flags:
                raise UserError(f"--{flag} has nothing to act on: {reason}")

    def _reject(self, location: str, error: BadField) -> None:
        """Raise for a malformed record, or with --skip_bad_rows count it as skipped."""
        if not self.settings.skip_bad_rows:
            skipping_could_help = bool(self.stats.layouts) or not isinstance(error, WrongLayout)
            raise _malformed_error(location, error, suggest_skipping=skipping_could_help)
        self.stats.skip("skipped as malformed", f"{location}: {error}")

    def _read_text(self, text: PlainText | Document, index: int) -> Iterator[tuple[Record, str]]:
        path = self.files.found[index].path
        if isinstance(text, Document):
            paragraphs = read_document(text.file, path, self.settings.encoding, partial(self.stats.note, index))
            text = PlainText(["\n\n".join(paragraph.text for paragraph in paragraphs)], separated=False)
        for passage in passages(text.blocks, separated=text.separated):
            if self.stage not in (None, "pretrain"):
                raise UserError(
                    f"{path} holds plain text, and this stage learns from {STAGES[str(self.stage)]}. "
                    "Use it for pretrain, or give a JSON or CSV file."
                )
            if passage.first:
                self.stats.records += 1
                self.stats.layouts["plain text"] += 1
            yield passage, str(path)

    def _read_rows(self, stream: RowStream, index: int, split: str) -> Iterator[tuple[Record, str]]:
        """Yield each record of a file that belongs to `split`, with its location.

        A file in which every row fails raises even with --skip_bad_rows: its layout is wrong, not a few of its rows.
        """
        file = self.files.found[index]
        if stream.format == WORKBOOK:
            self.parser.used_flags.add("sheet")
        rows = unwrap_rows(stream.values)
        first = list(islice(rows, 2 if self.stage == "pretrain" else PREVIEW_ROWS))
        may_be_metadata = not file.explicit and suffix(file.path) == ".json" and len(first) == 1  # As state.json is.
        if may_be_metadata and self.parser.is_metadata(first[0][1]):
            self.stats.skipped_files.append(index)
            return
        self.parser.start_file([split_of_row(row)[0] for _, row in first])
        first_error: UserError | None = None
        has_valid_row = False
        for number, row in chain(first, rows):
            value, own_split = split_of_row(row)
            if not self._is_in(file.split or own_split, split):
                continue
            location = f"{file.path}, {stream.unit} {number}"
            self.stats.records += 1
            try:
                for record in self.parser.parse(value, stream.format):
                    yield record, location
                has_valid_row = True
            except SkipRecord as reason:
                self.stats.skip(f"skipped for having {reason}", location)
                has_valid_row = True
            except DoubtfulGuess as error:
                raise _malformed_error(location, error, suggest_skipping=False) from None
            except BadField as error:
                first_error = first_error or _malformed_error(location, error, suggest_skipping=False)
                self._reject(location, error)
        if first_error and not has_valid_row:
            raise first_error

    def _no_records_error(self) -> UserError:
        stats = self.stats
        if stats.skipped:
            cause = "; ".join(f"{count:,} {why} ({stats.examples[why][0]})" for why, count in stats.skipped.items())
        elif stats.unreadable:
            cause = "; ".join(f"{self.files.found[index].path} {why}" for index, why in stats.unreadable[:3])
        elif stats.other_splits or self.splits in (("validation",), ("test",)):
            cause = f"it has no rows in a {self.splits[0]} split"
        elif stats.skipped_files:
            cause = f"it holds no {STAGES[self.stage] if self.stage else 'records'}"
        else:
            cause = "it is empty"
        return UserError(f"{', '.join(self.files.sources[:3])} has no trainable token: {cause}. Check the data.")


def _malformed_error(location: str, error: BadField, suggest_skipping: bool) -> UserError:
    hint = " --skip_bad_rows skips such records." if suggest_skipping else ""
    return UserError(f"{location}: {error}. {error.remedy}{hint}")


def detect_stage(settings: DataSettings, among: Sequence[str] = tuple(STAGES)) -> str:
    """Return the stage that the first record suits.

    If that is not `among` the given stages, return the first of them, whose reader will then say what is wrong.
    """
    files = settings.files()
    files.found.sort(key=lambda file: suffix(file.path) in PROSE_SUFFIXES)  # A README may lie beside the data.
    first = next(iter(Reader(files, settings, None, quiet=True)))
    stage = STAGE_OF[type(first.record)]
    return stage if stage in among else among[0]


def text_sample(settings: DataSettings, stage: str | None = None, quiet: bool = False) -> list[str]:
    """Return the text to train a tokenizer on, without special tokens: all of it, or a uniform sample of much.

    Each record draws a random number and is kept if that is below a threshold, which falls as the sample fills up.
    It logs which files it leaves out, unless it is `quiet` because the data will be read again for training.
    """
    template = ChatTemplate(CHATML, {})
    rng = random.Random(0)
    threshold = 1.0
    size = 0
    kept: list[tuple[float, str]] = []
    for record, _, _ in Reader(settings.files(), settings.convert(SplitSettings), stage, quiet):
        draw = rng.random()
        if draw >= threshold:
            continue
        if isinstance(record, Passage):
            text = record.text
        elif isinstance(record, Choice):
            text = " ".join([record.prompt, *record.choices])
        else:
            text = template.render(messages=messages_of(record), tools=tools_of(record))
        kept.append((draw, text))
        size += len(text)
        if size > MAX_SAMPLE_CHARS:
            threshold *= 0.8
            kept = [(draw, text) for draw, text in kept if draw < threshold]
            size = sum(len(text) for _, text in kept)
    special_tokens = re.compile("|".join(map(re.escape, CONTROL_TOKENS + TAGS)))
    return [piece for _, text in kept for piece in special_tokens.split(text)]
