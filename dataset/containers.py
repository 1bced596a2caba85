"""Tell what kind of file this is, by its content first and its extension second, and open it as rows or as text."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ..device.errors import UserError
from .decoding import BLOCK, as_text_stream, open_bytes
from .files import JSON_SUFFIXES, TABLE_SUFFIXES, suffix
from .json_rows import json_rows
from .table_rows import find_header, table_rows

HEAD = 1 << 16
NOT_READ = {
    b"%PDF-": "a PDF. Save its text as .txt",
    b"PK\x03\x04": "a ZIP, Word or Excel file. Unpack it, or save it as .txt or .csv",
    b"\xd0\xcf\x11\xe0": "a Word or Excel file. Save it as .txt or .csv",
    b"{\\rtf": "rich text. Save it as plain text (in TextEdit: Format, Make Plain Text)",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it first",
    b"\xfd7zXZ": "compressed with xz. Unpack it first",
    b"BZh91AY": "compressed with bzip2. Unpack it first",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Fetch it with: git lfs pull",
}


class Rows(NamedTuple):
    kind: str
    values: Iterator[tuple[int, Any]]  # Each with its line. A row that cannot be read comes as a BadField.
    unit: str = "line"


class Prose(NamedTuple):
    blocks: Iterator[str]


@contextmanager
def open_container(path: Path, encoding: str | None, names: Collection[str], prose: bool) -> Iterator[Rows | Prose]:
    """`names` are those to expect in a table's header. Unless `prose` is wanted, a .txt file may be a table too."""
    with open_bytes(path) as file:
        start = file.read(262)
        if start.startswith(b"PAR1") or suffix(path) == ".parquet":
            yield Rows("Parquet", _parquet_rows(file, path), "row")
            return
        foreign = next((what for magic, what in NOT_READ.items() if start.startswith(magic)), None)
        if foreign or start[257:] == b"ustar":
            raise UserError(f"{path} is {foreign or 'a tar archive. Unpack it first'}.")
        with as_text_stream(file, path, encoding) as stream:
            head = stream.read(HEAD)
            stream.seek(0)
            if suffix(path) == ".xml" or head.lstrip().startswith("<?xml"):
                raise UserError(f"{path} is XML, which Kindling does not read. Save its records as JSON or CSV.")
            if suffix(path) in JSON_SUFFIXES or re.match(r'\s*(\[\s*){0,2}\{\s*"[^"\n]*"\s*:', head):
                rows, labels = json_rows(stream, head), path.with_name(f"{path.stem}-labels.lst")
                yield Rows("JSON", _with_labels(rows, labels) if labels.is_file() else rows)
                return
            is_table = suffix(path) in TABLE_SUFFIXES
            header = find_header(head, names) if is_table or not prose else None
            if header and (is_table or header.known > 1):
                yield Rows("TSV" if header.delimiter == "\t" else "CSV", table_rows(stream, header))
            else:
                yield Prose(iter(lambda: stream.read(BLOCK), ""))


def _with_labels(rows: Iterator[tuple[int, Any]], path: Path) -> Iterator[tuple[int, Any]]:
    """PIQA and its kin keep the answers in a file of their own, one to a line."""
    with open_bytes(path) as file, as_text_stream(file, path, None) as stream:
        labels = stream.read().split()
    for found, label in zip_longest(rows, labels):
        if found is None or label is None:
            raise UserError(
                f"{path} has {len(labels):,} labels, and its questions are another number. Copy both again."
            )
        yield found[0], {"label": label} | found[1] if isinstance(found[1], dict) else found[1]


def _parquet_rows(file: BinaryIO, path: Path) -> Iterator[tuple[int, Any]]:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(file, buffer_size=BLOCK, pre_buffer=False).iter_batches(
            256, use_threads=False
        )
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
            yield number, {name: _without_nulls(value) for name, value in row.items()}
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is a damaged or cut-off Parquet file ({error}). Copy or download it again.") from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object of a column the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {name: _without_nulls(inner) for name, inner in value.items() if inner is not None or name == "content"}
    return [_without_nulls(inner) for inner in value] if isinstance(value, list) else value
