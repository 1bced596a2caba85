"""The files that `kindling synthesize` appends to, and the hidden journal from which a stopped run continues.

As in training, it replaces only what it wrote, and only once the replacement is whole.
"""

import json
import logging
import os
import re
import shutil
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from ....base.errors import UserError
from ....base.files import atomic_write
from ....base.wording import plural
from ....chat.documents import Documents
from ....formats.replacement import staging_folder
from ....formats.run import FORMAT_VERSION
from .rows import Row, fault, pair_of, passage_key, stale_rows

log = logging.getLogger(__name__)

OWN_LINE = re.compile(rb'.*"generated": ?true.*\n?|\s*|\{".*[^}\s]')  # The last is a row that a kill cut off.


class Output:
    """The journal's first line has the settings. Each later one names a passage whose rows have been written.

    A run that replaces older files writes beside them, until `commit`.
    """

    def __init__(self, files: Sequence[Path], settings: dict[str, Any], overwrite: bool) -> None:
        self._targets = [*files, files[0].with_name(f".{files[0].name}.progress")]
        staged = list(map(staging_folder, self._targets))
        self._is_staged = staged[0].exists() or (overwrite and any(path.exists() for path in files))
        *self.files, self._journal = staged if self._is_staged else self._targets
        self._header = {"format_version": FORMAT_VERSION, **settings}
        self.done: dict[str, Counter[str]] = {}  # Each passage that was asked about, with its dropped pairs by reason.
        self.rows: list[list[Row]] = [[] for _ in files]
        if self._is_staged:
            _check_own(files, self._targets[-1])
        existing = [path for path in self.files if path.exists()]
        self._is_started = bool(existing) and not overwrite
        if self._is_started:
            self._resume(existing)

    @property
    def dropped(self) -> Counter[str]:
        return sum(self.done.values(), Counter())

    @property
    def is_replacing(self) -> bool:
        return self._is_staged and self._targets[0].exists()

    def _resume(self, existing: list[Path]) -> None:
        if not self._journal.exists() or len(existing) < len(self.files):
            _check_own(self.files, self._journal)
            raise UserError(f"{existing[0]} already exists. Choose another file, or add --overwrite.")
        header, *entries = _read_lines(self._journal) or [{}]
        if changed := [name for name, value in self._header.items() if header.get(name) != value]:
            raise UserError(
                f"{existing[0]} was begun with another --{changed[0]}: {header.get(changed[0])}. "
                "Give that to continue it, choose another --output, or add --overwrite."
            )
        self.done = {entry["passage"]: Counter(entry["dropped"]) for entry in entries}
        self.rows = [_read_lines(path) for path in self.files]

    def follow(self, documents: Documents, keys: Collection[str]) -> None:
        """Set aside the rows whose passages have changed, and forget the passages that have to be asked about again.

        `keys` names the passages that there are now. The rows go last, so that a crash in between loses nothing.
        """
        again = self.done.keys() - keys
        stale = [stale_rows(rows, documents, has_lost_passages=bool(again)) for rows in self.rows if self.done]
        for pair in (pair_of(row) for rows in stale for row in rows if row.get("answerable", True)):
            for passage in documents.find(pair.question):
                # The row was this passage's, or may have made a question of this passage count as repeated.
                if not fault(pair, passage) or "repeated" in self.done.get(passage_key(passage), ()):
                    again.add(passage_key(passage))
        if again:
            self.done = {key: dropped for key, dropped in self.done.items() if key not in again}
            entries = ({"passage": key, "dropped": dropped} for key, dropped in self.done.items())
            _rewrite(self._journal, [self._header, *entries])
        for path, target, rows, removed in zip(self.files, self._targets, self.rows, stale, strict=False):
            if removed:
                aside = target.with_name(f"{target.name}.stale")
                _append(aside, removed)
                gone = set(map(id, removed))
                rows[:] = [row for row in rows if id(row) not in gone]
                _rewrite(path, rows)
                log.warning(f"Moved to {aside}: {plural(len(removed), 'row')} whose passages are changed or gone.")

    def add(self, key: str, rows: list[Row], dropped: Counter[str], is_held_out: bool) -> None:
        """Write a passage's rows, and then note it as done. If only the rows get written, they are not repeated."""
        if not self._is_started:
            _rewrite(self._journal, [self._header])
            for path in self.files:
                _rewrite(path, [])
            self._is_started = True
        _append(self.files[is_held_out], rows)
        _append(self._journal, [{"passage": key, "dropped": dropped}])
        self.done[key] = dropped
        self.rows[is_held_out] += rows

    def commit(self) -> None:
        """Put the new files in place of the old ones. They are copied, so that after a crash it can be done again."""
        staged = [*self.files, self._journal] if self._is_staged else []
        for path, target in reversed(list(zip(staged, self._targets, strict=False))):
            with atomic_write(target.resolve()) as temporary:
                shutil.copyfile(path, temporary)
        for path in staged:
            path.unlink()


def _check_own(files: Sequence[Path], journal: Path) -> None:
    """Raise `UserError` unless the journal is that of these files, and they have only generated rows."""
    header = next(iter(_read_lines(journal)), {}) if journal.exists() else {}
    for index, path in enumerate(files):
        is_named = header and (not index or Path(header["test_output"] or "").expanduser().resolve() == path.resolve())
        lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        if lines and not (is_named and all(map(OWN_LINE.fullmatch, lines))):
            raise UserError(
                f"{path} already exists, and has rows that `kindling synthesize` did not write there, so it is never "
                "replaced. Move it, or choose another file."
            )


def _append(path: Path, rows: list[Row]) -> None:
    with path.open("a", encoding="utf-8", errors="backslashreplace", newline="") as file:
        file.write("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
        file.flush()
        os.fsync(file.fileno())


def _rewrite(path: Path, rows: list[Row]) -> None:
    with atomic_write(path.resolve()) as temporary:
        _append(temporary, rows)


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
