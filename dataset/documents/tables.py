"""Lay a table's cells out in their columns, and find the rows that are its header."""

import re
from typing import NamedTuple

from .paragraph import CELL_SEPARATOR, Budget, Paragraph

MAX_COLUMNS = 1000  # No cell spans past it.
MAX_COPY_CHARS = 200  # A merged cell's text is whole in its first place, and cut to this in the others.
MAX_HEADER_ROWS = 4
AMOUNT = re.compile(r"(?!(19|20)\d\d$)\W*\d[\d\W]*")  # A year may name a column.


class Cell(NamedTuple):
    text: str
    columns: int
    rows: int
    is_header: bool


class Table:
    """Takes a row's `cells`, and gives the row as text in which a merged cell is in each place that it covers."""

    def __init__(self, budget: Budget) -> None:
        self.cells: list[Cell] = []
        self.header: list[str] = []
        self.spans: dict[int, tuple[str, int]] = {}  # For a column, the text from above and the rows that it has left.
        self.is_layout = False  # Whether the current row only places things on the page.
        self._budget = budget
        self._width = 0
        self._is_past_header = False
        self._header_is_due = True

    def end_row(self) -> Paragraph:
        cells, self.cells = self.cells, []
        row = Paragraph(self._lay_out(cells), table_header="\n".join(self.header))
        if filled := [cell for cell in cells if cell.text]:
            # Few documents mark their header, so a first row with no amounts in it is taken for one.
            is_marked = all(cell.is_header for cell in filled)
            is_likely = self._header_is_due and not any(cell.is_header or AMOUNT.fullmatch(cell.text) for cell in cells)
            self._is_past_header |= not (is_marked or is_likely) or len(self.header) == MAX_HEADER_ROWS
            self._is_past_header |= not is_marked and len(cells) == 1 == cells[0].columns
            self.header += [] if self._is_past_header else [row.text]
            self._header_is_due = any(cell.columns > 1 for cell in cells) and (is_likely or len(cells) == 1)
        return row

    def _lay_out(self, cells: list[Cell]) -> str:
        row = {column: text for column, (text, _) in self.spans.items()}
        self.spans = {column: (text, left - 1) for column, (text, left) in self.spans.items() if left > 1}
        column = 0
        for cell in cells:
            while column in row:
                column += 1
            # A span past the last column is a way to say "the rest of the row".
            edge = self._width if cell is cells[-1] and self._width > 1 else MAX_COLUMNS
            copy = cell.text if len(cell.text) <= MAX_COPY_CHARS else cell.text[:MAX_COPY_CHARS] + "…"
            for place in range(column, max(column + 1, min(column + cell.columns, edge))):
                row[place] = cell.text if place == column else copy
                if cell.rows > 1:
                    self.spans[place] = copy, cell.rows - 1
        if len(cells) == 1 and len(row) <= cells[0].columns and row.get(0) == cells[0].text:
            return cells[0].text  # It is a title across the table.
        self._width = max(self._width, len(row))
        text = CELL_SEPARATOR.join(row.get(place, "") for place in range(max(row, default=-1) + 1))
        self._budget.spend(len(text) - sum(len(cell.text) for cell in cells))
        return " ".join(text.split()) if any(cell.text for cell in cells) else ""
