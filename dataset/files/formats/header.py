"""Find a table's header, which may have a title above it, and name the cells of the rows below."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import takewhile
from typing import NamedTuple

from ....base.wording import plural
from ...layouts.fields import BadField, normalize_name

MAX_HEADER_ROW = 30
COLUMN_NAME = re.compile(r"[^\W\d][\w-]*")
MARKDOWN_RULE = re.compile(r"\s*(:?-{3,}:?)?\s*")


class ColumnNames(NamedTuple):
    """The names by which a header is recognized."""

    usual: Collection[str]
    given: Collection[str]  # Those that --columns names.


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


def best_header(rows: Sequence[tuple[int, list[str]]], known: ColumnNames) -> Header | None:
    """Return the first row with the most known names. If no row has any, it is the first with the commonest width.

    `rows` are the first rows of a table with their line numbers, including the empty ones.
    """
    filled = [index for index, (_, cells) in enumerate(rows) if any(map(str.strip, cells))][:MAX_HEADER_ROW]
    widths = Counter(len(_trimmed(rows[index][1])) for index in filled)
    candidates = []
    for rows_above, index in enumerate(filled):
        line, cells = rows[index]
        names = [cell.strip() for cell in cells]
        normalized = set(map(normalize_name, names))
        num_given = len(normalized.intersection(known.given))
        num_known = sum(name in known.usual or name in known.given for name in normalized)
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
    has_words_only = width > 1 and all(COLUMN_NAME.fullmatch(cell) for cell in cells if cell)
    return line if len(full) > 1 or has_words_only else None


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
