"""From the paths that a user gives to open streams of text."""

import codecs
import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from ..device.errors import UserError

TEXT_SUFFIXES = {".txt", ".text", ".md", ".markdown", ".rst"}
JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}

# UTF-32's mark begins with UTF-16's, so it comes first.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


@dataclass(frozen=True)
class Files:
    paths: list[Path]
    unread: list[Path]  # In a folder that was given, but of a kind that is not read.

    def fingerprint(self) -> str:
        """Follows from the content alone, so it survives a move or a copy."""
        digest = hashlib.sha256()
        for path in self.paths:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:16]


def find_files(names: Sequence[str]) -> Files:
    found = Files([], [])
    for name in names:
        path = Path(name).expanduser()
        if not name or not path.exists():
            raise UserError(f"There is no file or folder {name!r}. Check the path; it is read from {Path.cwd()}.")
        if not path.is_dir():
            found.paths.append(path)
            continue
        inside = [file for file in sorted(path.rglob("*")) if file.is_file() and not _is_hidden(file.relative_to(path))]
        readable = {file for file in inside if file.suffix.lower() in TEXT_SUFFIXES | JSON_SUFFIXES}
        if not readable:
            raise UserError(
                f"{path} holds no file to train on. Kindling reads {', '.join(sorted(TEXT_SUFFIXES | JSON_SUFFIXES))}."
            )
        found.paths.extend(file for file in inside if file in readable)
        found.unread.extend(file for file in inside if file not in readable)
    return found


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """A byte-order mark decides the encoding, else `encoding`, else UTF-8. Every kind of line end reads as \\n."""
    with path.open("rb") as file:
        head = file.read(4096)
    encoding = next((name for mark, name in BYTE_ORDER_MARKS.items() if head.startswith(mark)), encoding)
    if encoding is None and b"\0" in head:
        raise UserError(
            f"{path} is not a text file, or is UTF-16 without a mark. Save it as UTF-8, or give --encoding."
        )
    try:
        "a".encode(encoding or "utf-8")
    except LookupError:
        raise UserError(
            f"Unknown --encoding {encoding!r}. Common ones are cp1252, latin-1, gb18030 and utf-16-le."
        ) from None
    try:
        with path.open(encoding=encoding or "utf-8") as stream:
            yield stream
    except UnicodeDecodeError as error:
        raise UserError(
            f"{path}, line {_first_undecodable_line(path, encoding or 'utf-8')}: "
            f"this is not {encoding or 'UTF-8'} text. "
            "Save it as UTF-8, or name its encoding, such as --encoding cp1252 (Western Windows) or gb18030 (Chinese)."
        ) from error


def _first_undecodable_line(path: Path, encoding: str) -> int:
    line = 1
    with path.open(encoding=encoding, errors="replace") as stream:
        while block := stream.read(1 << 20):
            before, replacement, _ = block.partition("\ufffd")
            line += before.count("\n")
            if replacement:
                break
    return line


def _is_hidden(path: Path) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in path.parts)
