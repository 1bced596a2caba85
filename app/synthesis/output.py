"""The files that `kindling synthesize` appends to, and the hidden journal from which a stopped run continues."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...device.errors import UserError
from ...model.io.lineage import FORMAT_VERSION
from .rows import Outcome, Row


def journal_path(output: Path) -> Path:
    return output.with_name(f".{output.name}.progress")


class Output:
    """The journal's first line has the settings. Each later one names a passage whose rows have been written.

    Nothing is replaced until there is something to write, so a teacher that cannot be reached loses no old rows.
    """

    def __init__(self, files: Sequence[Path], settings: dict[str, Any], overwrite: bool) -> None:
        self._files = files
        self._journal = journal_path(files[0])
        self._header = {"format_version": FORMAT_VERSION, **settings}
        self.done: set[str] = set()
        self.dropped: Counter[str] = Counter()
        self.num_rows = [0 for _ in files]
        self.num_unanswerable = 0
        self.earlier_questions: list[str] = []
        existing = [path for path in files if path.exists()]
        self._is_started = bool(existing) and not overwrite
        if self._is_started:
            self._resume(existing)

    def _resume(self, existing: list[Path]) -> None:
        if not self._journal.exists() or len(existing) < len(self._files):
            raise UserError(f"{existing[0]} already exists. Choose another file, or add --overwrite.")
        header, *entries = _read_lines(self._journal) or [{}]
        if changed := [name for name, value in self._header.items() if header.get(name) != value]:
            raise UserError(
                f"{existing[0]} was begun with another --{changed[0]}: {header.get(changed[0])}. "
                "Give that to continue it, choose another --output, or add --overwrite."
            )
        for entry in entries:
            self.done.add(entry["passage"])
            self.dropped.update(entry["dropped"])
        for index, path in enumerate(self._files):
            rows = _read_lines(path)
            self._count(rows, index)
            self.earlier_questions += [str(row.get("asked") or row.get("question")) for row in rows]

    def add(self, key: str, outcome: Outcome, is_held_out: bool) -> None:
        """Write a passage's rows, and then note it as done. If only the rows get written, they are not repeated."""
        if not self._is_started:
            for path in (*self._files, self._journal):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(b"")
            _append(self._journal, [self._header])
            self._is_started = True
        _append(self._files[is_held_out], outcome.rows)
        _append(self._journal, [{"passage": key, "dropped": outcome.dropped}])
        self.done.add(key)
        self.dropped += outcome.dropped
        self._count(outcome.rows, is_held_out)

    def _count(self, rows: list[Row], file_index: int) -> None:
        self.num_rows[file_index] += len(rows)
        self.num_unanswerable += sum(row.get("answerable") is False for row in rows)


def _append(path: Path, rows: list[Row]) -> None:
    with path.open("ab") as file:
        file.write(
            "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode(errors="backslashreplace")
        )
        file.flush()
        os.fsync(file.fileno())


def _read_lines(path: Path) -> list[Row]:
    """Return a file's rows, and leave it ending in a newline. A last line that a kill cut off is removed."""
    rows = []
    with path.open("r+b") as file:
        for number, line in enumerate(file.readlines(), start=1):
            is_complete = line.endswith(b"\n")
            try:
                rows += [dict(json.loads(line))] if line.strip() else []
            except (ValueError, TypeError):
                if is_complete:
                    raise UserError(f"{path} is damaged at line {number}. Mend or remove that line.") from None
                file.truncate(file.tell() - len(line))
            else:
                file.write(b"" if is_complete else b"\n")
    return rows
