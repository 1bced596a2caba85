"""Stream records out of files, and stop at or skip the malformed ones. Every error names the file and the line."""

import logging
import time
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from ...base.errors import UserError
from ...base.wording import plural
from ..layouts.fields import BadField
from ..layouts.row import DoubtfulGuess, SkipRecord, WrongLayout
from ..records import STAGES, Record
from ..settings import DataSettings
from .charsets import check_encoding
from .containers import WORKBOOK, PlainText, RowStream, open_container
from .documents import UnreadableDocument
from .formats.json_rows import BadJson
from .formats.json_shapes import unwrap_rows
from .passages import passages
from .paths import File, Files
from .row_parser import RowParser
from .split_names import split_of_row
from .stats import ReadStats
from .suffixes import MARKUP_SUFFIXES, suffix

log = logging.getLogger(__name__)

PREVIEW_ROWS = 200
PROGRESS_SECONDS = 3


class LocatedRecord(NamedTuple):
    record: Record
    location: str  # The file and line, for messages.
    source: int  # Which --data_path it comes from.


class Reader:
    """An iterable over the records of some files. Iterate over it once; `stats` then says what was read.

    Rows are read as data for `stage`. If that is None, each row is read as whatever its fields suggest.

    Of data that comes in splits, the first of `splits` that it has is read, along with any data that has none. If
    validation or test is the only one given, nothing else is read. A `quiet` reader leaves `log_choices` to its caller.
    """

    def __init__(
        self,
        files: Files,
        settings: DataSettings,
        stage: str | None,
        held_out: bool = False,
        splits: tuple[str, ...] = (),
        quiet: bool = False,
    ) -> None:
        self.files = files
        self.settings = settings
        self.stage = stage
        self.splits = splits or settings.splits()
        self.stats = ReadStats()
        self._held_out = held_out
        self._quiet = quiet
        self._found_workbook = False
        # Among several training files, or in held-out ones, --columns applies only where its fields exist.
        columns_required = len(files.found) == 1 and not held_out
        self._parser = RowParser(settings, stage, self.stats, columns_required)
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

    def _read_split(self, split: str) -> Iterator[LocatedRecord]:
        self.stats.other_splits = []
        self.stats.skipped_files = []
        self.stats.unreadable = []
        files = list(enumerate(self.files.found))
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

    def _read_file(self, index: int, file: File, split: str) -> Iterator[tuple[Record, str]]:
        def note(choice: str) -> None:
            if index not in (indices := self.stats.notes.setdefault(choice, [])):
                indices.append(index)

        if file.documentation:
            self.stats.skipped_files.append(index)
            return
        prefer_text = self.stage == "pretrain" or (suffix(file.path) in MARKUP_SUFFIXES and not file.explicit)
        with open_container(file.path, self.settings, self._parser.known_names, prefer_text, note) as container:
            if isinstance(container, RowStream):
                self._found_workbook |= container.format == WORKBOOK
                try:
                    yield from self._read_rows(self._rows_in(container, index, split), file.path)
                except BadJson as error:
                    raise UserError(f"{file.path}, {error}") from None
            elif self.stage not in (None, "pretrain") and not file.explicit:  # Such as notes beside the data.
                self.stats.skipped_files.append(index)
            elif self._is_in(file.split, split):
                try:
                    yield from self._read_text(container, file.path)
                except UnreadableDocument as error:
                    if len(self.files.found) == 1:
                        raise
                    self.stats.unreadable.append((index, error.cause))

    def _rows_in(self, container: RowStream, index: int, split: str) -> RowStream:
        """Return the rows of a file that belong to `split`. A folder's metadata, such as state.json, has none."""
        file = self.files.found[index]
        rows = unwrap_rows(container.values)
        first = list(islice(rows, 2 if self.stage == "pretrain" else PREVIEW_ROWS))
        self._parser.start_file([split_of_row(row)[0] for _, row in first])
        may_be_metadata = not file.explicit and suffix(file.path) == ".json" and len(first) == 1
        if may_be_metadata and self._parser.is_metadata(first[0][1]):
            self.stats.skipped_files.append(index)
            first = []
        with_splits = ((number, *split_of_row(row)) for number, row in chain(first, rows))
        values = ((number, row) for number, row, own in with_splits if self._is_in(file.split or own, split))
        return container._replace(values=values)

    def _check_flags_were_used(self) -> None:
        self._parser.check_flags_were_used()
        if self.settings.sheet is not None and not self._found_workbook:
            raise UserError("--sheet has nothing to act on: no workbook is read. Leave it out.")
        if self.settings.split not in (None, "all") and not (self.stats.split or self.stats.other_splits):
            raise UserError("--split has nothing to act on: the data does not come in splits. Leave it out.")

    def reject_template_error(self, location: str, error: UserError) -> None:
        """Treat a record that the chat template refuses as malformed."""
        self._reject(location, BadField("the conversation", f"cannot be used ({str(error).rstrip('.')})"))

    def _reject(self, location: str, error: BadField) -> None:
        """Raise for a malformed record, or with --skip_bad_rows count it as skipped."""
        if not self.settings.skip_bad_rows:
            skipping_could_help = bool(self.stats.layouts) or not isinstance(error, WrongLayout)
            raise _malformed_error(location, error, suggest_skipping=skipping_could_help)
        self.stats.skip("skipped as malformed", f"{location}: {error}")

    def _read_text(self, text: PlainText, path: Path) -> Iterator[tuple[Record, str]]:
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

    def _read_rows(self, rows: RowStream, path: Path) -> Iterator[tuple[Record, str]]:
        """Yield each record with its location.

        A file in which every row fails raises even with --skip_bad_rows: its layout is wrong, not a few of its rows.
        """
        first_error: UserError | None = None
        has_valid_row = False
        for number, value in rows.values:
            location = f"{path}, {rows.unit} {number}"
            self.stats.records += 1
            try:
                for record in self._parser.parse(value, rows.format):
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
