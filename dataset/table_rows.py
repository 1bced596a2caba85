"""Read CSV and TSV as spreadsheets save them: any usual separator, a title above the header, empty rows."""

import csv
import io
from collections import Counter, deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple, TextIO

from .fields import LARGEST_RECORD, BadField, plain_name, too_large

DELIMITERS = ",\t;|"
HEADER_WITHIN = 30  # Rows from the top.


class Header(NamedTuple):
    names: list[str]
    known: int  # How many of them a layout or --columns uses.
    line: int
    delimiter: str
    spaced: bool  # Whether a space follows each separator.


def find_header(head: str, known: Collection[str]) -> Header | None:
    """The first row with the most known names. With none, the first that is as wide as most rows."""
    candidates = []
    for delimiter in DELIMITERS:
        reader, rows = csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True), []
        for cells in islice((cells for cells in reader if any(map(str.strip, cells))), HEADER_WITHIN):
            rows.append((reader.line_num, [cell.strip() for cell in cells]))
        widths = Counter(len(names) for _, names in rows)
        for line, names in rows:
            spaced = f"{delimiter} " in head.split("\n", line)[line - 1]
            header = Header(names, len(set(map(plain_name, names)).intersection(known)), line, delimiter, spaced)
            usual = widths[len(names)] * (len(names) > 1 and all(names[1:]))
            candidates.append(((header.known, 0 if header.known else usual, -line), header))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def table_rows(stream: TextIO, header: Header) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_RECORD + 1))
    names, lines = header.names, _Lines(stream, header.line)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)
    while True:
        line = lines.begin_record()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except BadField as error:
            lines.give_back()
            yield line, error
            continue
        except csv.Error:
            cells = lines.give_back().rstrip("\n").split("\t")  # Much TSV is written with no quoting at all.
            if header.delimiter != "\t" or len(cells) != len(names):
                yield line, BadField("a quoted cell", "does not end at its closing quote", 'Write each " in it as "".')
                continue
        if any(map(str.strip, cells)) and not _repeats(cells, names):
            yield line, _named(cells, names, header.delimiter)


def _repeats(cells: list[str], names: list[str]) -> bool:
    """Joined files keep their headers."""
    return len(cells) == len(names) and all(
        len(cell) < 200 and plain_name(cell) == plain_name(name) for cell, name in zip(cells, names, strict=True)
    )


def _named(cells: list[str], names: list[str], delimiter: str) -> dict[str, str] | BadField:
    width = max(place for place, name in enumerate(names, start=1) if name)
    if len(cells) < width:
        return BadField(names[len(cells)], f"is missing: the row has {len(cells)} of {width} cells")
    if any(map(str.strip, cells[width:])):
        return BadField(
            "the row",
            f"has {len(cells)} cells for {width} columns",
            f"Put quotes around a cell that holds {delimiter!r}.",
        )
    seen: dict[str, str] = {}
    for name, cell in zip(names, cells, strict=False):
        if name and seen.setdefault(plain_name(name), cell) != cell:
            return BadField(name, "heads two columns", "Rename one of them.")
    return {name: cell for name, cell in zip(names, cells, strict=False) if name}


class _Lines:
    """Those below the header. After a broken record, reading goes on from its second line."""

    def __init__(self, stream: TextIO, header_line: int) -> None:
        self._stream, self._before, self._size = stream, header_line, 0
        self._taken: list[str] = []
        self._returned: deque[str] = deque()
        with suppress(StopIteration):
            for _ in range(header_line):
                next(self)
        self._taken.clear()

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        line = self._returned.popleft() if self._returned else self._stream.readline(LARGEST_RECORD + 1)
        if not line:
            raise StopIteration
        self._taken.append(line)
        self._size += len(line)
        if self._size > LARGEST_RECORD:
            raise too_large()
        return line

    def begin_record(self) -> int:
        """Returns the number of its first line."""
        self._before += len(self._taken)
        self._taken, self._size = [], 0
        return self._before + 1

    def give_back(self) -> str:
        """All of the record's lines but the first, which is returned."""
        self._returned.extendleft(reversed(self._taken[1:]))
        del self._taken[1:]
        rest = self._taken[0]
        while len(rest) > LARGEST_RECORD and not rest.endswith("\n"):
            rest = self._stream.readline(LARGEST_RECORD + 1)
        return self._taken[0]
