"""Detect a file's format, by its content first and its extension second, and open it as rows or as plain text."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import BinaryIO, NamedTuple, TextIO

from ...base.errors import UserError
from ...base.wording import plural
from . import file_types
from .arrow_rows import ARROW_FILE_MAGIC, ARROW_STREAM_MAGIC, PARQUET_MAGIC, arrow_rows
from .charsets import BLOCK_SIZE, as_text_stream, is_unicode, open_bytes, read_text
from .file_types import START_BYTES, is_document, refuse_unsupported, suffix
from .json_rows import json_rows
from .json_shapes import NumberedRows
from .tables import checked_header, find_header, table_rows
from .workbooks import workbook_rows

WORKBOOK = "a workbook"
HEAD_CHARS = 1 << 16


class RowStream(NamedTuple):
    format: str
    values: NumberedRows  # Each row with its number. A row that cannot be parsed comes as a BadField.
    unit: str = "line"  # What those numbers count.


class PlainText(NamedTuple):
    blocks: Iterable[str]
    separated: bool = True  # Whether <|endoftext|> divides it into documents. In a PDF or in code, that is only text.


class Document(NamedTuple):
    """A file for `documents/` to parse, which a stage that passes it over need not wait for."""

    file: BinaryIO


Container = RowStream | PlainText | Document


@contextmanager
def open_container(
    path: Path, encoding: str | None, sheet: str | None, given: set[str], prefer_text: bool, note: Callable[[str], None]
) -> Iterator[Container]:
    """Open a data file. `note` is called with each choice that the user should hear of.

    A .txt file is read as a table if its header has usual names or those `given`, unless `prefer_text` is set.
    """
    with open_bytes(path) as file:
        start = file.read(START_BYTES)
        if start.startswith(PARQUET_MAGIC) or suffix(path) == ".parquet":
            yield RowStream("Parquet", arrow_rows(file, path, "Parquet"), "row")
        elif start.startswith((ARROW_FILE_MAGIC, ARROW_STREAM_MAGIC)) or suffix(path) in file_types.ARROW_SUFFIXES:
            yield RowStream("Arrow", arrow_rows(file, path, "Arrow"), "row")
        elif (
            start.startswith((file_types.ZIP_MAGIC, file_types.OFFICE_97_MAGIC))
            and suffix(path) in file_types.WORKBOOK_SUFFIXES
        ):
            yield RowStream(WORKBOOK, workbook_rows(file, path, sheet, given, note), "row")
        elif is_document(path, start):
            yield Document(file)
        else:
            refuse_unsupported(path, start)
            with as_text_stream(file, path, encoding) as stream:
                if not is_unicode(stream.encoding):
                    note(f"read as {stream.encoding}" + ("" if encoding else "; if that is wrong, give --encoding"))
                yield _open_text(stream, path, given, prefer_text, note)


def _open_text(
    stream: TextIO, path: Path, given: set[str], prefer_text: bool, note: Callable[[str], None]
) -> Container:
    blocks = iter(lambda: stream.read(BLOCK_SIZE), "")
    if suffix(path) in file_types.CODE_SUFFIXES:
        return PlainText(blocks, separated=False)
    head = stream.read(HEAD_CHARS)
    stream.seek(0)
    if suffix(path) == ".xml" or head.lstrip().startswith("<?xml"):
        raise UserError(f"{path} is XML, which Kindling does not read. Save its records as JSON or CSV.")
    if suffix(path) in file_types.JSON_SUFFIXES or re.match(r'\s*(\[\s*){0,2}\{\s*"[^"\n]*"\s*:', head):
        rows = json_rows(stream, head)
        labels = path.with_name(f"{path.stem}-labels.lst")
        return RowStream("JSON", _with_labels(rows, labels) if labels.is_file() else rows)
    is_table = suffix(path) in (*file_types.TABLE_SUFFIXES, *file_types.WORKBOOK_SUFFIXES)
    header = find_header(head, given) if is_table or not prefer_text else None
    if header and (is_table or (header.num_known > 1 and header.rival_line is None)):
        rows = table_rows(stream, checked_header(header, path, note))
        return RowStream("TSV" if header.delimiter == "\t" else "CSV", rows)
    return PlainText(blocks)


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
        yield line, {"label": label} | row if isinstance(row, dict) else row
