"""The files that `kindling synthesize` appends to, and the hidden journal from which a stopped run continues.

As in training, it replaces only what it wrote, and only once the replacement is whole.
"""

import json
import logging
import os
import re
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from ....base.errors import UserError
from ....base.files import atomic_write
from ....base.wording import plural
from ....formats.replacement import staging_folder
from ....formats.run import FORMAT_VERSION

log = logging.getLogger(__name__)

OWN_LINE = re.compile(rb'.*"generated": ?(true|false).*\n?|\s*|\{".*[^}\s]')  # The last is a row that a kill cut off.

Row = dict[str, Any]


class Output:
    """The journal's first line has the settings. Each later one names a passage or a request that is done.

    A run that replaces older files writes beside them, until `commit`.
    """

    def __init__(self, files: Sequence[Path], settings: dict[str, Any], overwrite: bool) -> None:
        self._targets = [*files, files[0].with_name(f".{files[0].name}.progress")]
        staged = list(map(staging_folder, self._targets))
        self._is_staged = staged[0].exists() or (overwrite and any(path.exists() for path in files))
        *self.files, self._journal = staged if self._is_staged else self._targets
        self._header = {"format_version": FORMAT_VERSION, **settings}
        self.done: dict[str, Counter[str]] = {}  # What was asked about, with what was dropped of it, by reason.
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

    def forget(self, keys: Collection[str]) -> None:
        """Note that these have to be asked about again."""
        if keys:
            self.done = {key: dropped for key, dropped in self.done.items() if key not in keys}
            _rewrite(self._journal, [self._header, *_entries(self.done)])

    def revise(self, revised: Callable[[Row], Row | None], why_stale: str) -> None:
        """Replace each row by what `revised` makes of it. A row that it drops is set aside, and never lost."""
        for path, target, rows in zip(self.files, self._targets, self.rows, strict=False):
            results = list(map(revised, rows))
            if removed := [row for row, result in zip(rows, results, strict=True) if result is None]:
                aside = target.with_name(f"{target.name}.stale")
                _append(aside, removed)
                log.warning(f"Moved to {aside}: {plural(len(removed), 'row')} {why_stale}.")
            if results != rows:
                rows[:] = filter(None, results)
                _rewrite(path, rows)

    def add(self, keys: Sequence[str], dropped: Counter[str], *rows_by_file: list[Row]) -> None:
        """Write some rows, and then note the keys as done. If only the rows get written, they are not repeated."""
        done = {key: Counter[str]() if index else +dropped for index, key in enumerate(keys)}
        if not self._is_started:
            _rewrite(self._journal, [self._header])
            for path in self.files:
                _rewrite(path, [])
            self._is_started = True
        for path, rows, added in zip(self.files, self.rows, rows_by_file, strict=False):
            _append(path, added)
            rows += added
        _append(self._journal, _entries(done))
        self.done |= done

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


def _entries(done: Mapping[str, Counter[str]]) -> list[Row]:
    return [{"passage": key, "dropped": dropped} for key, dropped in done.items()]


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
