"""Write each reply beside the expected one, as CSV or as JSON Lines."""

import csv
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from ....base.errors import UserError
from ....base.files import atomic_write, temporary_path

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class ReplyRow(NamedTuple):
    model: str
    prompt: str
    expected: str
    reply: str
    match: bool


def check_replies_path(path: Path, inputs: Iterable[Path], overwrite: bool) -> None:
    """Raise an error now, and not after a long evaluation, if the replies cannot be written there."""
    if path.suffix.lower() not in (".csv", ".jsonl") or path.is_dir():
        raise UserError(f"--output {path} must name a .csv or a .jsonl file, such as replies.csv.")
    if path.exists():
        if any(map(path.samefile, inputs)):
            raise UserError(f"--output {path} is part of the data that is evaluated. Choose another file.")
        if not overwrite:
            raise UserError(f"{path} already exists. Choose another --output, or add --overwrite.")
    with temporary_path(path) as probe:
        probe.touch()


def write_replies(path: Path, rows: Sequence[ReplyRow]) -> None:
    is_csv = path.suffix.lower() == ".csv"
    encoding = "utf-8-sig" if is_csv else "utf-8"  # Excel takes a file without a byte order mark for a legacy one.
    with atomic_write(path) as draft, draft.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
        if is_csv:
            writer = csv.writer(file)
            writer.writerow(ReplyRow._fields)
            writer.writerows([_as_text_cell(str(cell)) for cell in row] for row in rows)
        else:
            file.writelines(json.dumps(row._asdict(), ensure_ascii=False) + "\n" for row in rows)


def _as_text_cell(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula. Some trim spaces before they look."""
    return f"'{text}" if text.startswith(FORMULA_STARTS) or text.lstrip().startswith(FORMULA_STARTS) else text
