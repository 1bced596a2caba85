"""Detect a file's format, by its content first and its extension second, and open it as rows or as plain text."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ...base.errors import UserError
from ...base.wording import plural
from ..settings import DataSettings
from .charsets import BLOCK_SIZE, as_text_stream, is_unicode, open_bytes, read_text
from .documents import is_document, read_document
from .documents.archives import OFFICE_97_MAGIC
from .formats.arrow_rows import ARROW_FILE_MAGIC, ARROW_STREAM_MAGIC, PARQUET_MAGIC, arrow_rows
from .formats.header import ColumnNames, Header, best_header
from .formats.json_rows import json_rows
from .formats.json_shapes import NumberedRows
from .formats.table_rows import find_header, table_rows
from .formats.workbook_rows import read_sheet, sheet_cells, sheet_rows
from .suffixes import ARROW_SUFFIXES, CODE_SUFFIXES, JSON_SUFFIXES, TABLE_SUFFIXES, WORKBOOK_SUFFIXES, suffix

ZIP_MAGIC = b"PK\x03\x04"
WORKBOOK = "a workbook"
START_BYTES = 262
HEAD_CHARS = 1 << 16
# The first bytes of each, and what to tell the user.
UNSUPPORTED_FORMATS = {
    ZIP_MAGIC: "a ZIP, Word or Excel file. Unpack it, or save it as .docx, .csv or .xlsx",
    OFFICE_97_MAGIC: "a Word or Excel file. Save it as .docx, .csv or .xlsx",
    b"{\\rtf": "rich text. Save it as plain text (in TextEdit: Format, Make Plain Text)",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it first",
    b"\xfd7zXZ": "compressed with xz. Unpack it first",
    b"BZh91AY": "compressed with bzip2. Unpack it first",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Fetch it with: git lfs pull",
}


class RowStream(NamedTuple):
    format: str
    values: NumberedRows  # Each row with its number. A row that cannot be parsed comes as a BadField.
    unit: str = "line"  # What those numbers count.


class PlainText(NamedTuple):
    blocks: Iterator[str]
    separated: bool = True  # Whether <|endoftext|> divides it into documents. In a PDF or in code, that is only text.


@contextmanager
def open_container(
    path: Path, settings: DataSettings, known: ColumnNames, prefer_text: bool, note: Callable[[str], None]
) -> Iterator[RowStream | PlainText]:
    """Open a data file. `note` is called with each choice that the user should hear of.

    A .txt file is read as a table if its header has `known` names, unless `prefer_text` is set.
    """
    with open_bytes(path) as file:
        start = file.read(START_BYTES)
        if start.startswith(PARQUET_MAGIC) or suffix(path) == ".parquet":
            yield RowStream("Parquet", arrow_rows(file, path, "Parquet"), "row")
            return
        if start.startswith((ARROW_FILE_MAGIC, ARROW_STREAM_MAGIC)) or suffix(path) in ARROW_SUFFIXES:
            yield RowStream("Arrow", arrow_rows(file, path, "Arrow"), "row")
            return
        if start.startswith((ZIP_MAGIC, OFFICE_97_MAGIC)) and suffix(path) in WORKBOOK_SUFFIXES:
            sheet = read_sheet(file, path, settings.sheet)
            cells = sheet_cells(sheet, note)
            header = best_header(cells, known)
            values = sheet_rows(cells, _checked(header, path, note), sheet.hidden_rows) if header else iter(())
            yield RowStream(WORKBOOK, values, "row")
            return
        if is_document(path, start):
            yield PlainText(_document_blocks(file, path, settings.encoding, note), separated=False)
            return
        refuse_unsupported(path, start)
        with as_text_stream(file, path, settings.encoding) as stream:
            if not is_unicode(stream.encoding):
                note(
                    f"read as {stream.encoding}" + ("" if settings.encoding else "; if that is wrong, give --encoding")
                )
            blocks = iter(lambda: stream.read(BLOCK_SIZE), "")
            if suffix(path) in CODE_SUFFIXES:
                yield PlainText(blocks, separated=False)
                return
            head = stream.read(HEAD_CHARS)
            stream.seek(0)
            if suffix(path) == ".xml" or head.lstrip().startswith("<?xml"):
                raise UserError(f"{path} is XML, which Kindling does not read. Save its records as JSON or CSV.")
            if suffix(path) in JSON_SUFFIXES or re.match(r'\s*(\[\s*){0,2}\{\s*"[^"\n]*"\s*:', head):
                rows = json_rows(stream, head)
                labels = path.with_name(f"{path.stem}-labels.lst")
                yield RowStream("JSON", _with_labels(rows, labels) if labels.is_file() else rows)
                return
            is_table = suffix(path) in (*TABLE_SUFFIXES, *WORKBOOK_SUFFIXES)
            header = find_header(head, known) if is_table or not prefer_text else None
            if header and (is_table or (header.num_known > 1 and header.rival_line is None)):
                rows = table_rows(stream, _checked(header, path, note))
                yield RowStream("TSV" if header.delimiter == "\t" else "CSV", rows)
            else:
                yield PlainText(blocks)


def refuse_unsupported(path: Path, start: bytes) -> None:
    """Raise if a file's first START_BYTES show a format that Kindling does not read."""
    for magic, description in UNSUPPORTED_FORMATS.items():
        if start.startswith(magic):
            raise UserError(f"{path} is {description}.")
    if start[257:] == b"ustar":
        raise UserError(f"{path} is a tar archive. Unpack it first.")


def _document_blocks(file: BinaryIO, path: Path, encoding: str | None, note: Callable[[str], None]) -> Iterator[str]:
    """Yield a document's text. It is parsed only on the first call, so a stage that passes it over pays nothing."""
    yield "\n\n".join(paragraph.text for paragraph in read_document(file, path, encoding, note))


def _checked(header: Header, path: Path, note: Callable[[str], None]) -> Header:
    """Return the header if no other row could be it, and note the rows above it."""
    if header.rival_line is not None:
        raise UserError(
            f"{path}: the header could be line {header.rival_line} or line {header.line} "
            f"({', '.join(header.names)[:200]}). Name the columns to read, as in --columns prompt=FIELD,response=FIELD"
        )
    if header.rows_above:
        note(f"the header is line {header.line}, and what is above it is not read")
    return header


def _with_labels(rows: NumberedRows, path: Path) -> NumberedRows:
    """Add to each row its label from `path`. PIQA and similar datasets keep their answers in such a file."""
    labels = read_text(path).split()
    for numbered_row, label in zip_longest(rows, labels):
        if numbered_row is None or label is None:
            raise UserError(
                f"{path} has {plural(len(labels), 'label')}, which is not the number of questions. "
                "Copy both files again."
            )
        line, row = numbered_row
        if isinstance(row, dict):
            row = {"label": label} | row
        yield line, row
