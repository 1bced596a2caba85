"""Read CSV and TSV as spreadsheets save them: with any common delimiter, a title above the header, or empty rows."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from ...base.errors import UserError
from ...base.wording import plural
from ..layouts.fields import MAX_RECORD_CHARS, BadField, normalize_name, too_large_error
from ..layouts.labels import COLUMN_NAMES
from .charsets import bounded_lines

DELIMITERS = ",\t;|"
MAX_HEADER_ROW = 30
SINGLE_WORD = re.compile(r"[^\W\d][\w-]*")
MARKDOWN_RULE = re.compile(r"\s*(:?-{3,}:?)?\s*")


class Header(NamedTuple):
    names: list[str]
    line: int
    score: tuple[int, int, int, int]  # The best of several readings of a file has the highest.
    rows_above: int = 0  # The rows with something in them, which are not read.
    rival_line: int | None = None  # An earlier row that could be the header too.
    delimiter: str = ""
    space_after_delimiter: bool = False

    @property
    def num_known(self) -> int:
        """How many of the names a layout or --columns uses."""
        return self.score[1]


def find_header(head: str, given: Collection[str]) -> Header | None:
    """Find the header and the delimiter in the start of a file."""
    candidates = []
    for delimiter in DELIMITERS:
        reader = csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True)
        if header := best_header([(reader.line_num, cells) for cells in reader], given):
            has_space = f"{delimiter} " in head.split("\n", header.line)[header.line - 1]
            candidates.append(header._replace(delimiter=delimiter, space_after_delimiter=has_space))
    return max(candidates, key=lambda header: header.score, default=None)


def best_header(rows: Sequence[tuple[int, list[str]]], given: Collection[str]) -> Header | None:
    """Return the first row with the most known names. If no row has any, it is the first with the commonest width.

    `rows` are the first rows of a table with their line numbers, including the empty ones. `given` are the names
    in --columns, which count before the usual ones.
    """
    filled = [index for index, (_, cells) in enumerate(rows) if any(map(str.strip, cells))][:MAX_HEADER_ROW]
    widths = Counter(len(_trimmed(rows[index][1])) for index in filled)
    candidates = []
    for rows_above, index in enumerate(filled):
        line, cells = rows[index]
        names = [cell.strip() for cell in cells]
        normalized = set(map(normalize_name, names))
        num_given = len(normalized.intersection(given))
        num_known = sum(name in COLUMN_NAMES or name in given for name in normalized)
        trimmed = _trimmed(names)
        plausible = len(trimmed) > 1 and all(trimmed[1:])  # The first name is empty above a pandas index.
        rows_as_wide = widths[len(trimmed)] if plausible and not num_known else 0
        rival_line = _rival_line(rows, index) if num_known and not num_given else None
        candidates.append(Header(names, line, (num_given, num_known, rows_as_wide, -line), rows_above, rival_line))
    return max(candidates, key=lambda header: header.score, default=None)


def _rival_line(rows: Sequence[tuple[int, list[str]]], index: int) -> int | None:
    """Return the line at which the table begins, if the row at `index` may be data that has the names of columns.

    That is so when full rows lead down to it: several, or one that has single words only. A title is neither.
    """
    width = _num_filled(rows[index][1])
    above = takewhile(lambda row: _num_filled(row[1]), reversed(rows[:index]))
    full = [(line, cells) for line, cells in above if _num_filled(cells) >= width]
    if not full:
        return None
    line, cells = full[-1]
    has_words_only = width > 1 and all(SINGLE_WORD.fullmatch(cell) for cell in cells if cell)
    return line if len(full) > 1 or has_words_only else None


def checked_header(header: Header, path: Path, note: Callable[[str], None]) -> Header:
    """Return the header if no other row could be it, and note the rows above it."""
    if header.rival_line is not None:
        raise UserError(
            f"{path}: the header could be line {header.rival_line} or line {header.line} "
            f"({', '.join(header.names)[:200]}). Name the columns to read, as in --columns prompt=FIELD,response=FIELD"
        )
    if header.rows_above:
        note(f"the header is line {header.line}, and what is above it is not read")
    return header


def table_rows(stream: TextIO, header: Header) -> Iterator[tuple[int, Any]]:
    """Yield each row below the header with its line number: as a dict, or as a BadField if it is malformed."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARS + 1))
    dialect: dict[str, Any] = {"delimiter": header.delimiter, "skipinitialspace": header.space_after_delimiter}
    unread = islice(enumerate(bounded_lines(stream, MAX_RECORD_CHARS), start=1), header.line, None)
    put_back: deque[tuple[int, str]] = deque()  # After a broken record, reading resumes at its second line.
    taken: list[tuple[int, str]] = []  # The lines of the current record.

    def record_lines() -> Iterator[str]:
        taken.clear()
        size = 0
        while numbered := put_back.popleft() if put_back else next(unread, None):
            taken.append(numbered)
            if (size := size + len(numbered[1])) > MAX_RECORD_CHARS:
                raise too_large_error()
            yield numbered[1]

    while True:
        try:
            cells = next(csv.reader(record_lines(), strict=True, **dialect))
        except StopIteration:
            return
        except (BadField, csv.Error) as error:
            put_back.extendleft(reversed(taken[1:]))
            cells = taken[0][1].rstrip("\n").split("\t")  # Much TSV is written with no quoting at all.
            if isinstance(error, BadField) or header.delimiter != "\t" or len(cells) != len(header.names):
                unclosed = BadField("a quoted cell", "does not end at its closing quote", 'Write each " in it as "".')
                yield taken[0][0], error if isinstance(error, BadField) else unclosed
                continue
        if is_data_row(cells, header.names):
            remedy = f"Put quotes around a cell that holds {header.delimiter!r}."
            yield taken[0][0], cells_by_name(cells, header.names, remedy)


def is_data_row(cells: list[str], names: list[str]) -> bool:
    """Return whether a row is not empty, a rule of dashes, or the header again, as it is in concatenated files."""
    repeats_header = len(cells) == len(names) and all(
        len(cell) < 200 and normalize_name(cell) == normalize_name(name)
        for cell, name in zip(cells, names, strict=True)
    )
    return not repeats_header and not all(map(MARKDOWN_RULE.fullmatch, cells))


def cells_by_name(cells: list[str], names: list[str], remedy_if_wide: str) -> dict[str, str] | BadField:
    width = len(_trimmed(names))
    if len(cells) < width:
        return BadField(names[len(cells)], f"is missing: the row has {len(cells)} of {width} cells")
    if any(map(str.strip, cells[width:])):
        return BadField("the row", f"has {len(cells)} cells for {plural(width, 'column')}", remedy_if_wide)
    seen: dict[str, str] = {}
    for name, cell in zip(names, cells, strict=False):
        if name and seen.setdefault(normalize_name(name), cell) != cell:
            return BadField(name, "is the name of two columns", "Rename one of them.")
    return {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _num_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _trimmed(cells: list[str]) -> list[str]:
    """Return the cells up to the last one that is not empty."""
    return cells[: max((column for column, cell in enumerate(cells, start=1) if cell.strip()), default=0)]
