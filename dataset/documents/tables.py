"""Lay a table's cells out in their columns, and find the rows that are its header."""

import re
from typing import NamedTuple

from .paragraph import CELL_SEPARATOR, Paragraph, Reading

MAX_COLUMNS = 1000  # No cell spans past it.
MAX_COPY_CHARS = 200  # A merged cell's text is whole in its first place, and cut to this in the others.
MAX_HEADER_ROWS = 4
PLACE_BYTES = 50  # Each place that a span covers counts for so much, even if it is empty, since it takes time.
AMOUNT = re.compile(r"(?!(19|20)\d\d$)\W*\d[\d\W]*")  # A year may name a column.


class Cell(NamedTuple):
    text: str
    columns: int
    rows: int
    is_header: bool


class Table:
    """Takes a row's `cells`, and gives the row as text in which a merged cell is in each place that it covers."""

    def __init__(self, reading: Reading) -> None:
        self.cells: list[Cell] = []
        self.header: list[str] = []
        self.spans: dict[int, Cell] = {}  # For a column, the cell from above, with the rows that it has left.
        self.is_layout = False  # Whether the current row only places things on the page.
        self._reading = reading
        self._width = 0
        self._is_in_body = False

    def end_row(self) -> Paragraph:
        cells, self.cells = self.cells, []
        row = Paragraph(self._lay_out(cells), table_header="\n".join(self.header))
        if row.text and not self._is_in_body and self._names_columns(cells):
            self.header.append(row.text)
        elif row.text:
            self._is_in_body = True
        return row

    def _names_columns(self, cells: list[Cell]) -> bool:
        """Return whether a row is marked as a header, or is the first below any title and has no amounts."""
        if all(cell.is_header for cell in cells if cell.text):
            return len(self.header) < MAX_HEADER_ROWS
        is_first = len(self.header) <= 1 and CELL_SEPARATOR not in "".join(self.header)
        has_data = any(cell.is_header or AMOUNT.fullmatch(cell.text) for cell in cells)
        return is_first and not has_data and sum(cell.columns for cell in cells) > 1

    def _lay_out(self, cells: list[Cell]) -> str:
        row = {column: cell.text for column, cell in self.spans.items()}
        self.spans = {column: cell._replace(rows=cell.rows - 1) for column, cell in self.spans.items() if cell.rows > 1}
        column = 0
        for cell in cells:
            while column in row:
                column += 1
            # A span past the last column is a way to say "the rest of the row".
            edge = self._width if cell is cells[-1] and self._width > 1 else MAX_COLUMNS
            places = [column, *range(column + 1, min(column + cell.columns, edge))]
            copy = cell.text if len(cell.text) <= MAX_COPY_CHARS else cell.text[:MAX_COPY_CHARS] + "…"
            row |= dict.fromkeys(places, copy) | {column: cell.text}
            if cell.rows > 1:
                self.spans |= dict.fromkeys(places, cell._replace(text=copy, rows=cell.rows - 1))
        texts = [row.get(place, "") for place in range(max(row, default=-1) + 1)]
        self._reading.spend(PLACE_BYTES * (len(texts) - len(cells)))
        if len(cells) == 1 and len(row) <= cells[0].columns and texts[0] == cells[0].text:
            return cells[0].text  # It is a title across the table.
        self._reading.spend(sum(map(len, texts)) - sum(len(cell.text) for cell in cells))
        self._width = max(self._width, len(row))
        return " ".join(CELL_SEPARATOR.join(texts).split()) if any(cell.text for cell in cells) else ""
