"""Files to records, as a stream. Every error names the file and the line."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from ..device.errors import UserError
from .fields import BadField, as_fields
from .files import JSON_SUFFIXES, Files, open_text
from .json_rows import BLOCK, BadJson, json_values
from .layouts import read_row
from .passages import passages
from .records import Record


def read_records(files: Files, chats: bool, encoding: str | None = None) -> Iterator[tuple[str, Record]]:
    """Each record with its place. `chats` says whether the stage wants conversations or plain text."""
    empty = True
    for path in files.paths:
        with open_text(path, encoding) as stream:
            for place, record in _read_file(path, stream, chats):
                empty = False
                yield place, record
    if empty:
        raise UserError(
            f"{', '.join(map(str, files.paths[:3]))}: there is nothing to train on, since the data is empty."
        )


def _read_file(path: Path, stream: TextIO, chats: bool) -> Iterator[tuple[str, Record]]:
    looks_like_json = re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', stream.read(4096))
    stream.seek(0)
    if path.suffix.lower() not in JSON_SUFFIXES and not looks_like_json:
        for passage in passages(iter(lambda: stream.read(BLOCK), "")):
            yield str(path), passage
        return
    line = 1
    try:
        for line, value in json_values(stream):
            for record in read_row(as_fields(value, "the record"), chats):
                yield f"{path}, line {line}", record
    except BadJson as error:
        raise UserError(f"{path}, line {error.line}: {error}") from None
    except BadField as error:
        raise UserError(f"{path}, line {line}: {error}. Repair or remove the record.") from None
