"""Turn a row of a JSON, CSV or Parquet file into records: apply --columns, detect the layout and check the limits."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ..base.errors import UserError
from ..text.messages import Message, with_default_system
from .files.passages import passages
from .layouts import ENVIRONMENT_ROW, check_columns, detect_layout, read_row
from .layouts.fields import BadField, as_fields, check_depth
from .layouts.problems import has_annotations, lacks_prompt, without_annotations
from .layouts.row import KNOWN_NAMES, Preview, Row, SkipRecord, WrongLayout, parse_columns, top_level_names
from .records import STAGES, Conversation, Dialogue, Passage, Problem, Record, messages_of
from .settings import DataSettings
from .stats import ReadStats

MAX_CONVERSATION_CHARS = 1_000_000  # A conversation is tokenized whole, and no sequence could hold more.
MAX_TURNS = 1000  # The chat template is run again for each turn.
MAX_FIELDS_LISTED = 30
MAX_LABEL_CHARS = 200
MAX_SPELLINGS = 10_000


class RowParser:
    """Parses rows one at a time, and notes their layouts and fields in `stats`.

    Unless `columns_required` is set, a file that lacks the fields of --columns is read by the usual field names.
    """

    def __init__(self, settings: DataSettings, stage: str | None, stats: ReadStats, columns_required: bool) -> None:
        self.prompt_is_optional = False  # An environment can make a prompt from any row.
        self.row: dict[str, Any] = {}  # The one that was parsed last.
        self._settings = settings
        self._stage = stage
        self._stats = stats
        self._columns = parse_columns(settings.columns)
        check_columns(self._columns, stage)
        if settings.system and stage in ("pretrain", "choice"):
            raise UserError(f"--system applies to conversations, and this reads {STAGES[stage]}. Leave it out.")
        self.given_names = top_level_names(self._columns)
        self.used_flags: set[str] = set()  # Those that have applied to some row so far.
        self._columns_required = columns_required
        self._spellings: dict[str, str] = {}  # The form in which each label is taught, by its NFC form.
        self.start_file([])

    def start_file(self, first_rows: list[Any]) -> None:
        self._preview = Preview(first_rows)
        for values in self._preview.columns.values():  # Of a label's forms, the composed one is what people type.
            short = (value.strip() for value in values if isinstance(value, str) and len(value) <= MAX_LABEL_CHARS)
            for text in short:
                if unicodedata.is_normalized("NFC", text):
                    self._spell(text)
        self._file_has_columns = self._columns_required
        self._expected_fields: list[str] = []  # Those that were used in this file's last valid row.

    def parse(self, value: Any, file_format: str) -> Iterable[Record]:
        """Return a row's record, or the passages of its text. Raise BadField or SkipRecord if it cannot be used."""
        if isinstance(value, BadField | SkipRecord):
            raise value
        check_depth(value, "the record")
        if isinstance(value, str):
            value = {"text": value}
        elif isinstance(value, list):
            value = {"messages": value}
        row, columns_error = self._apply_columns(value)
        self.row = value
        try:
            layout = (
                ENVIRONMENT_ROW if self.prompt_is_optional and lacks_prompt(row) else detect_layout(row, self._stage)
            )
        except WrongLayout:
            if columns_error:
                raise columns_error from None
            if missing := [name for name in self._expected_fields if name not in row.fields]:
                raise BadField(" and ".join(missing), "is missing") from None
            raise
        layout, record = read_row(row, layout, self._stage)
        if isinstance(record, Conversation):
            if has_annotations(record.messages[-1]["content"]):
                self.used_flags.add("calculator_calls")
                record = without_annotations(record, as_calls=self._settings.calculator_calls)
            record.messages[-1]["content"] = self._spell(record.messages[-1]["content"])
            if value.get("generated") is True and isinstance(value.get("rewords"), str):
                record = replace(record, rewords=value["rewords"])
                self._stats.features["rewordings"] += bool(record.rewords)
                self._stats.features["declines"] += value.get("answerable") is False
        elif isinstance(record, Problem):
            record.answers[:] = map(self._spell, record.answers)
        if isinstance(record, Dialogue):
            _check_length(record)
            self._add_system(record.messages if isinstance(record, Conversation) else record.prompt)
        if row.label_was_padded:
            self._stats.kept["with spaces around the label, which were removed"] += 1
        self._stats.layouts[f"{layout.name} in {file_format}"] += 1
        self._note_fields(row)
        return passages([record.text]) if isinstance(record, Passage) else [record]

    def is_metadata(self, value: Any) -> bool:
        """Return whether the only value in a file is an object with no field that a record could be read from."""
        return isinstance(value, dict) and (KNOWN_NAMES | self.given_names).isdisjoint(as_fields(value, ""))

    def _spell(self, reply: str) -> str:
        """Return a label, or a JSON array of labels, in the Unicode form in which each was first met."""
        if reply.isascii() or len(reply) > MAX_LABEL_CHARS:
            return reply
        look_up = self._spellings.setdefault if len(self._spellings) < MAX_SPELLINGS else self._spellings.get
        return re.sub(r'[^"]+', lambda label: look_up(unicodedata.normalize("NFC", label[0]), label[0]), reply)

    def _add_system(self, messages: list[Message]) -> None:
        """Begin the messages with --system, unless they have a system message of their own."""
        self.used_flags.add("system")
        if system := self._settings.system:
            messages[:] = with_default_system(messages, system)
            if next(message["content"] for message in messages if message["role"] == "system") != system:
                self._stats.kept["with a system prompt of their own, kept in place of --system"] += 1

    def _apply_columns(self, value: Any) -> tuple[Row, BadField | None]:
        """Return the row with --columns applied. If it lacks those fields, return it unmapped, with the reason."""
        if not self._columns:
            return Row(value, {}, self._preview), None
        try:
            row = Row(value, self._columns, self._preview)
        except BadField as error:
            if self._file_has_columns:
                raise
            return Row(value, {}, self._preview), error
        self._file_has_columns = True
        self.used_flags.add("columns")
        return row, None

    def _note_fields(self, row: Row) -> None:
        self._expected_fields = [*row.used, *row.mapped_names]
        for name in row.fields:
            if name in self._expected_fields:
                self._stats.fields[name] = True
            elif len(self._stats.fields) < MAX_FIELDS_LISTED:
                self._stats.fields.setdefault(name, False)


def _check_length(record: Dialogue) -> None:
    messages = messages_of(record)
    if len(messages) > MAX_TURNS or sum(len(message["content"]) for message in messages) > MAX_CONVERSATION_CHARS:
        limits = f"{MAX_TURNS:,} turns or {MAX_CONVERSATION_CHARS:,} characters"
        raise BadField("the conversation", f"is longer than the limit of {limits}", "Split it.")
