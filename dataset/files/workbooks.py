"""Read one sheet of an XLSX, ODS or XLS workbook, giving the rows that the same table has in CSV.

A cell gives the text that it shows, which neither openpyxl nor calamine tells. Only cells with something in them are
kept, so one in a sheet's far corner costs nothing.
"""

import io
import posixpath
import re
import struct
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from xml.etree.ElementTree import Element, fromstring, iterparse
from zipfile import ZipFile

from ...base.errors import UserError
from ...base.wording import plural
from ..layouts.row import SkipRecord
from .file_types import DAMAGED_ARCHIVE, DAMAGED_CONTENT, OFFICE_97_MAGIC
from .number_formats import BUILT_IN, format_number
from .tables import best_header, cells_by_name, checked_header, is_data_row

ODF_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
ODF_TEXT = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}"
ODF_STYLE = "{urn:oasis:names:tc:opendocument:xmlns:style:1.0}"
LOCAL_DATES = (14, 22)  # xlrd gives these formats as they are in the United States.
ESCAPED_CHARACTER = re.compile(r"_x(00[0-9A-Fa-f]{2})_")


@dataclass
class Sheet:
    """Rows and columns count from 1."""

    rows: dict[int, dict[int, str]] = field(default_factory=dict)
    hidden_rows: set[int] = field(default_factory=set)
    hidden_columns: set[int] = field(default_factory=set)
    merged: list[tuple[int, int, int]] = field(default_factory=list)  # The top row, the bottom row and the column.

    def put(self, row: int, column: int, text: str) -> None:
        if text.strip():
            self.rows.setdefault(row, {})[column] = text.replace("\r\n", "\n")


class Tab(NamedTuple):
    name: str
    visible: bool
    read: Callable[[], Sheet]


class SeveralSheets(UserError):
    def __init__(self, path: Path, names: list[str]) -> None:
        super().__init__(f"{path} has several sheets: {', '.join(names)}. Choose one, as in --sheet {names[0]!r}.")
        self.names = names


def workbook_rows(
    file: BinaryIO, path: Path, sheet_name: str | None, given: Collection[str], note: Callable[[str], None]
) -> Iterator[tuple[int, Any]]:
    """Yield each row below the header with its number: as a dict, or as the reason why it cannot be used."""
    sheet = _read_sheet(file, path, sheet_name)
    rows = _sheet_cells(sheet, note)
    if header := best_header(rows, given):
        names = checked_header(header, path, note).names
        for number, cells in rows:
            if number > header.line and is_data_row(cells, names):
                row = cells_by_name(cells, names, "Give each column a name.")
                yield number, SkipRecord("been hidden in the sheet") if number in sheet.hidden_rows else row


def _read_sheet(file: BinaryIO, path: Path, sheet_name: str | None) -> Sheet:
    """Return the named sheet, or the only visible one with cells in it."""
    try:
        tabs = _open_tabs(file)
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
        raise SeveralSheets(path, list(sheets))
    return next(iter(sheets.values()), Sheet())


def _sheet_cells(sheet: Sheet, note: Callable[[str], None]) -> list[tuple[int, list[str]]]:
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


def _open_tabs(file: BinaryIO) -> list[Tab]:
    """Return a workbook's sheets, unread. A damaged one raises whatever its parser does."""
    file.seek(0)
    if file.read(len(OFFICE_97_MAGIC)) == OFFICE_97_MAGIC:
        return list(_xls_tabs(file))
    archive = ZipFile(file)
    return list(_ods_tabs(archive) if "content.xml" in archive.namelist() else _xlsx_tabs(archive))


def _xlsx_tabs(archive: ZipFile) -> Iterator[Tab]:
    parts = {name.lower().replace("\\", "/"): name for name in archive.namelist()}

    def xml(name: str) -> Element:
        return fromstring(archive.read(parts[name])) if name in parts else Element("absent")

    book = fromstring(archive.read(parts["xl/workbook.xml"]))
    links = {link.get("Id"): link.attrib for link in xml("xl/_rels/workbook.xml.rels")}
    strings = [_rich_text(item) for item in xml("xl/sharedstrings.xml").iterfind("{*}si")]
    styles = xml("xl/styles.xml")
    own = {int(code.attrib["numFmtId"]): code.get("formatCode", "") for code in styles.iterfind("{*}numFmts/*")}
    codes = [(BUILT_IN | own).get(int(style.get("numFmtId", 0)), "") for style in styles.iterfind("{*}cellXfs/*")]
    from_1904 = any(_is_set(options, "date1904") for options in book.iterfind("{*}workbookPr"))

    def text_of(cell: Element) -> str:
        kind, value, style = cell.get("t", "n"), cell.findtext("{*}v", ""), int(cell.get("s", 0))
        if kind == "inlineStr":
            return "".join(map(_rich_text, cell.iterfind("{*}is")))
        if kind == "e" or not value:  # An error, such as #N/A, is no answer.
            return ""
        if kind == "n":
            return format_number(float(value), codes[style] if style < len(codes) else "", from_1904)
        return strings[int(value)] if kind == "s" else str(value != "0").upper() if kind == "b" else _unescaped(value)

    for entry in book.iterfind("{*}sheets/*"):
        link = links[next(value for key, value in entry.items() if key.endswith("}id"))]
        if link["Type"].endswith("/worksheet"):
            part = parts[posixpath.normpath(posixpath.join("/xl", link["Target"]))[1:].lower()]
            visible = entry.get("state", "visible") == "visible"
            yield Tab(entry.attrib["name"], visible, partial(_xlsx_sheet, archive, part, text_of))


def _xlsx_sheet(archive: ZipFile, part: str, text_of: Callable[[Element], str]) -> Sheet:
    sheet = Sheet()
    row = 0
    for _, element in iterparse(archive.open(part)):
        tag = element.tag.rpartition("}")[2]
        if tag == "row":
            row, column = int(element.get("r", row + 1)), 0
            for cell in element.iterfind("{*}c"):
                column = _position(cell.attrib["r"])[1] if "r" in cell.attrib else column + 1
                sheet.put(row, column, text_of(cell))
            if _is_set(element, "hidden"):
                sheet.hidden_rows.add(row)
            element.clear()
        elif tag == "col" and _is_set(element, "hidden"):
            sheet.hidden_columns.update(range(int(element.attrib["min"]), int(element.attrib["max"]) + 1))
        elif tag == "mergeCell":
            corners = [_position(corner) for corner in element.attrib["ref"].split(":")]
            sheet.merged.append((corners[0][0], corners[-1][0], corners[0][1]))
    return sheet


def _is_set(element: Element, name: str) -> bool:
    return element.get(name) in ("1", "true")


def _position(reference: str) -> tuple[int, int]:
    """Return the row and the column of a cell such as AB12."""
    letters = reference.rstrip("0123456789")
    column = sum((int(letter, 36) - 9) * 26**place for place, letter in enumerate(reversed(letters)))
    return int(reference[len(letters) :]), column


def _rich_text(item: Element) -> str:
    """Return a string's text, without the pronunciation that Japanese Excel stores with it."""
    return _unescaped("".join(run.text or "" for path in ("{*}t", "{*}r/{*}t") for run in item.iterfind(path)))


def _unescaped(text: str) -> str:
    return ESCAPED_CHARACTER.sub(lambda code: chr(int(code[1], 16)), text)


def _ods_tabs(archive: ZipFile) -> Iterator[Tab]:
    content = fromstring(archive.read("content.xml"))
    hiding = content.iterfind(f".//*[@{ODF_TABLE}display='false']/..")
    hidden_styles = {style.get(f"{ODF_STYLE}name") for style in hiding}
    for table in content.iterfind(f".//{{*}}spreadsheet/{ODF_TABLE}table"):
        visible = table.get(f"{ODF_TABLE}style-name", "") not in hidden_styles
        yield Tab(table.attrib[f"{ODF_TABLE}name"], visible, partial(_ods_sheet, table))


def _ods_sheet(table: Element) -> Sheet:
    sheet = Sheet()
    for columns, element in _repeated(table.iter(f"{ODF_TABLE}table-column"), "columns"):
        if element.get(f"{ODF_TABLE}visibility", "visible") != "visible":
            sheet.hidden_columns.update(columns)
    for rows, element in _repeated(table.iter(f"{ODF_TABLE}table-row"), "rows"):
        for columns, cell in _repeated(iter(element), "columns"):
            text = "\n".join(map(_ods_text, cell.iterfind(f"{ODF_TEXT}p")))
            kinds = {kind for key, kind in cell.items() if key.endswith("}value-type")}
            if not text.strip() or "error" in kinds:
                continue
            if kinds - {"string"}:  # A number may be padded to line up with others.
                text = " ".join(text.split())
            for row in rows:
                sheet.merged.append((row, row + int(cell.get(f"{ODF_TABLE}number-rows-spanned", 1)) - 1, columns[0]))
                for column in columns:
                    sheet.put(row, column, text)
        if element.get(f"{ODF_TABLE}visibility", "visible") != "visible":
            sheet.hidden_rows.update(rows)
    return sheet


def _repeated(elements: Iterator[Element], unit: str) -> Iterator[tuple[range, Element]]:
    """Yield each element with the rows or the columns that it stands for."""
    numbers = range(1, 1)
    for element in elements:
        numbers = range(numbers.stop, numbers.stop + int(element.get(f"{ODF_TABLE}number-{unit}-repeated", 1)))
        yield numbers, element


def _ods_text(element: Element) -> str:
    spaces = {"s": " " * int(element.get(f"{ODF_TEXT}c", 1)), "tab": "\t", "line-break": "\n"}
    inner = "".join(_ods_text(child) + (child.tail or "") for child in element)
    return spaces.get(element.tag.removeprefix(ODF_TEXT), element.text or "") + inner


def _xls_tabs(file: BinaryIO) -> Iterator[Tab]:
    import xlrd

    file.seek(0)
    try:
        book = xlrd.open_workbook(
            file_contents=file.read(), formatting_info=True, ragged_rows=True, logfile=io.StringIO()
        )
    except (xlrd.XLRDError, xlrd.compdoc.CompDocError) as error:
        raise ValueError(error) from None

    def read(source: Any) -> Sheet:
        sheet = Sheet(merged=[(top + 1, bottom, left + 1) for top, bottom, left, _ in source.merged_cells])
        sheet.hidden_rows = {index + 1 for index, row in source.rowinfo_map.items() if row.hidden}
        sheet.hidden_columns = {index + 1 for index, column in source.colinfo_map.items() if column.hidden}
        for row, cells in enumerate(source.get_rows(), start=1):
            for column, cell in enumerate(cells, start=1):
                if cell.ctype in (xlrd.XL_CELL_NUMBER, xlrd.XL_CELL_DATE):
                    key = book.xf_list[cell.xf_index].format_key
                    own = None if key in LOCAL_DATES else book.format_map[key].format_str
                    code = own or BUILT_IN.get(key, "")
                    sheet.put(row, column, format_number(cell.value, code, bool(book.datemode)))
                elif cell.ctype != xlrd.XL_CELL_ERROR:
                    is_flag = cell.ctype == xlrd.XL_CELL_BOOLEAN
                    sheet.put(row, column, str(bool(cell.value)).upper() if is_flag else cell.value)
        return sheet

    for source in book.sheets():
        yield Tab(source.name, not source.visibility, partial(read, source))
