"""Read one sheet of an Excel or OpenDocument workbook, giving the rows that the same table has in CSV."""

import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from ....base.errors import UserError
from ....base.wording import plural
from ...layouts.row import SkipRecord
from ..documents.archives import DAMAGED_ARCHIVE, DAMAGED_CONTENT
from .header import Header, cells_by_name, is_data_row
from .workbooks import Sheet, open_tabs

NumberedCells = list[tuple[int, list[str]]]


def read_sheet(file: BinaryIO, path: Path, sheet_name: str | None) -> Sheet:
    """Return the named sheet, or the only visible one with cells in it."""
    try:
        tabs = open_tabs(file)
        if sheet_name is None:
            chosen = [tab for tab in tabs if tab.visible]
        else:
            chosen = [tab for tab in tabs if tab.name.casefold() == sheet_name.casefold()]
        sheets = {tab.name: sheet for tab in chosen if (sheet := tab.read()).rows}
    except (*DAMAGED_ARCHIVE, *DAMAGED_CONTENT, struct.error) as error:
        raise UserError(
            f"{path} is a damaged or password-protected Excel file ({error}). Save it again, without a password."
        ) from None
    if sheet_name is not None and not chosen:
        listed = ", ".join(tab.name for tab in tabs)
        raise UserError(f"{path} has no sheet {sheet_name!r}. Give --sheet one of: {listed}.")
    if len(sheets) > 1:
        raise UserError(
            f"{path} has several sheets: {', '.join(sheets)}. Choose one, as in --sheet {next(iter(sheets))!r}."
        )
    return next(iter(sheets.values()), Sheet())


def sheet_cells(sheet: Sheet, note: Callable[[str], None]) -> NumberedCells:
    """Return the rows with their numbers, without empty or hidden columns. One empty row stands for each gap."""
    rows = sheet.rows
    last_row = max(rows, default=0)
    for top, bottom, column in sheet.merged:  # A cell that is merged down several rows belongs to each of them.
        for number in range(top + 1, min(bottom, last_row) + 1):
            sheet.put(number, column, rows.get(top, {}).get(column, ""))
    filled = set().union(*rows.values())
    if hidden := filled & sheet.hidden_columns:
        note(f"left out {plural(len(hidden), 'hidden column')}")
    columns = sorted(filled - hidden)
    numbers = sorted({*rows, *(number + 1 for number in rows)})
    return [(number, [rows.get(number, {}).get(column, "") for column in columns]) for number in numbers]


def sheet_rows(rows: NumberedCells, header: Header, hidden: set[int]) -> Iterator[tuple[int, Any]]:
    """Yield each row below the header with its number: as a dict, or as the reason why it cannot be used."""
    for number, cells in rows:
        if number > header.line and is_data_row(cells, header.names):
            row = cells_by_name(cells, header.names, "Give each column a name.")
            yield number, SkipRecord("been hidden in the sheet") if number in hidden else row
