"""Decode a file's bytes into text. chardet tells the character encoding."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO, cast

from ...base.errors import UserError

BLOCK_SIZE = 1 << 20
SAMPLE_BYTES = 200_000
SAMPLE_BLOCK_BYTES = 4096
# What editors and spreadsheets save. Left to choose among all, chardet takes some short Windows files for DOS ones.
ENCODINGS = """ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1250 cp1251 cp1252 cp1253 cp1254 cp1255 cp1256
    cp1257 cp874 iso8859-2 mac-roman koi8-r gb18030 big5 cp932 euc-jp cp949""".split()


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """Open a file for reading, and decompress it if its content is gzip, whatever its name."""
    with path.open("rb") as file:
        try:
            yield cast(BinaryIO, gzip.GzipFile(fileobj=file)) if file.peek(2).startswith(b"\x1f\x8b") else file
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UserError(f"{path} is a damaged or cut-off gzip file ({error}). Copy or download it again.") from None


@contextmanager
def as_text_stream(file: BinaryIO, path: Path, override: str | None) -> Iterator[TextIO]:
    """Wrap a binary file as text. `override` is the encoding to use if the file is not Unicode."""
    import chardet

    sample = _sample(file)
    found = chardet.detect(sample, max_bytes=SAMPLE_BYTES, include_encodings=ENCODINGS, compat_names=False)["encoding"]
    # chardet finds nothing in a text with many control characters, such as a terminal's color codes.
    encoding = found if found and is_unicode(found) else override or found or "utf-8"
    if not (found or override) and b"\0" in sample:
        raise UserError(f"{path} is not a text file. Save it as one in UTF-8, or give its --encoding.")
    if not override and not is_unicode(encoding) and _is_mostly_utf8(sample):
        encoding = "UTF-8"  # Its stray bytes are then reported. In any other encoding, every accent would be garbled.
    file.seek(0)
    stream = io.TextIOWrapper(file, encoding)
    try:
        yield stream
    except UnicodeError:
        raise _decoding_error(file, path, encoding) from None
    finally:
        stream.detach()


def read_text(path: Path) -> str:
    """Return all the text of a small file."""
    with open_bytes(path) as file, as_text_stream(file, path, None) as stream:
        return stream.read()


def bounded_lines(stream: TextIO, max_chars: int) -> Iterator[str]:
    """Yield each line. Of one that is longer than `max_chars`, yield just enough to show that."""
    while line := stream.readline(max_chars + 1):
        yield line
        while len(line) > max_chars and not line.endswith("\n"):
            line = stream.readline(max_chars + 1)


def is_unicode(encoding: str) -> bool:
    return codecs.lookup(encoding).name.startswith(("utf", "ascii"))


def check_encoding(name: str | None) -> None:
    try:
        "a".encode(name or "utf-8")
    except LookupError:
        raise UserError(f"Unknown --encoding {name!r}. Common ones are cp1252, mac-roman and gb18030.") from None


def _sample(file: BinaryIO) -> bytes:
    """Return a file's start and its blocks that are not ASCII, since its first accent may come anywhere."""
    file.seek(0)
    sample = bytearray(file.read(SAMPLE_BLOCK_BYTES))
    while len(sample) <= SAMPLE_BYTES and (block := file.read(SAMPLE_BLOCK_BYTES)):
        if not block.isascii() or not sample[-1:].isascii():  # A character's bytes may lie in two blocks.
            sample += block
    return bytes(sample)


def _is_mostly_utf8(sample: bytes) -> bool:
    text = sample.decode("utf-8", "replace")
    invalid = text.count("\ufffd")
    valid = len(text) - len(text.encode("ascii", "ignore")) - invalid
    return valid > 2 * invalid


def _decoding_error(file: BinaryIO, path: Path, encoding: str) -> UserError:
    """Return an error that names the first line that is not valid in this encoding."""
    line = 1
    decoder = codecs.getincrementaldecoder(encoding)("replace")
    file.seek(0)
    while block := file.read(BLOCK_SIZE):
        before, replacement, _ = decoder.decode(block).partition("\ufffd")
        line += before.count("\n")
        if replacement:
            break
    return UserError(
        f"{path}, line {line}: this is not {encoding} text. "
        "Save it as UTF-8, or name its encoding, such as --encoding cp1252 (Western Windows) or gb18030 (Chinese)."
    )
