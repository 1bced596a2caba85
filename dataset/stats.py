"""Counts of what a reader read and what it skipped."""

import logging
from collections import Counter
from dataclasses import dataclass, field

from ..base.wording import plural
from .files.paths import Files, format_paths

log = logging.getLogger(__name__)

MAX_EXAMPLES = 3


@dataclass
class ReadStats:
    """These counts are stored with the token cache, so every field must be JSON-serializable."""

    records: int = 0  # All that the files hold. In plain text, a record is a document.
    layouts: dict[str, int] = field(default_factory=Counter)  # The records that were read, by layout.
    fields: dict[str, bool] = field(default_factory=dict)  # Each field's name, and whether it was used.
    skipped: dict[str, int] = field(default_factory=Counter)  # The records that were skipped, by reason.
    kept: dict[str, int] = field(default_factory=Counter)  # The records that were read with a remark, by remark.
    examples: dict[str, list[str]] = field(default_factory=dict)  # Where the first few are, for each reason.
    features: dict[str, int] = field(default_factory=Counter)  # The records with "tools", and with "reasoning".
    tools: dict[str, int] = field(default_factory=Counter)  # The records that offer each tool.
    skipped_files: list[int] = field(default_factory=list)  # Indices into Files.found, which survive a move.
    unreadable: list[tuple[int, str]] = field(default_factory=list)  # Such an index for each bad document, and why.
    notes: dict[str, list[int]] = field(default_factory=dict)  # Each choice that was made, and for which files.
    split: str | None = None  # The split that was read, if the data has any.
    other_splits: list[str] = field(default_factory=list)  # Those that were passed over.

    @property
    def read(self) -> int:
        return self.records - sum(self.skipped.values())

    @property
    def findings(self) -> dict[str, int]:
        """The counts to report. Each key is the text that follows its count."""
        return {**self.skipped, **self.kept}

    def skip(self, reason: str, example: str) -> None:
        self.skipped[reason] += 1
        if self.skipped[reason] <= MAX_EXAMPLES:
            self.examples.setdefault(reason, []).append(example)

    def note(self, index: int, choice: str) -> None:
        if index not in (indices := self.notes.setdefault(choice, [])):
            indices.append(index)

    def log_choices(self, files: Files) -> None:
        """Log the encodings, headers and split that were chosen, and name each document that could not be read."""
        for index, cause in self.unreadable:
            log.warning(f"Not read: {files.found[index].path} {cause}.")
        for note, indices in self.notes.items():
            log.info(f"{format_paths([files.found[index].path for index in indices])}: {note}.")
        if self.split and self.other_splits:
            others = " or ".join(self.other_splits)
            log.info(f"The data comes in splits. Reading {self.split}, not {others}; --split chooses another.")

    def log_summary(self, files: Files, findings: dict[str, int]) -> None:
        """Log what was read, and warn of unread files and of each finding whose count is not zero."""
        log.info(f"Read {self}")
        if unread := files.unread(self.skipped_files):
            log.warning(f"Not read, because they are not data for this stage: {format_paths(unread)}.")
        if found := [f"{count:,} {what}" for what, count in findings.items() if count]:
            log.warning(f"In the data: {'; '.join(found)}. `kindling inspect` shows more.")

    def __str__(self) -> str:
        text = f"{self.read:,} of {plural(self.records, 'record')}, as {' and '.join(self.layouts)}"
        if used := ", ".join(name for name, is_used in self.fields.items() if is_used):
            text += f"; fields {used}"
        if unused := ", ".join(name for name, is_used in self.fields.items() if not is_used):
            text += f"; not used: {unused}"
        return text
