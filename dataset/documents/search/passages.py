"""Split a file into the passages that are searched: about a paragraph each, with the place that it comes from."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from ...files.charsets import as_text_stream, is_unicode, open_bytes
from ...files.file_types import CODE_SUFFIXES, START_BYTES, is_document, refuse_unsupported, suffix
from .. import read_document
from ..paragraph import Paragraph
from ..plain_text import text_paragraphs

# Lengths are in bytes of UTF-8, which follow the number of tokens in any script better than characters do.
MAX_PASSAGE_BYTES = 1200
MIN_PARAGRAPH_BYTES = 200  # A shorter paragraph, such as a list's item, is joined to its neighbors.
MAX_HEADING_CHARS = 100
MAX_TABLE_HEADER_BYTES = MAX_PASSAGE_BYTES // 2
# Best first: between lines after a sentence, after a sentence, between lines, between words.
PROSE_BREAKS = [
    re.compile(pattern) for pattern in (r"[.!?。！？]\n", r"""[^\sA-Z][.!?]["'”)]* (?![a-z])|[。！？]""", r"\n", r"\s")
]
CODE_BREAKS = PROSE_BREAKS[2:]


class Passage(NamedTuple):
    file: str  # Its name, from the folder that the user gave.
    heading: str  # That of its section, or "".
    text: str
    page: int | None = None  # In a PDF, with the page that it ends on. In a presentation it is the slide.
    last_page: int | None = None
    line: int | None = None  # In a text file.
    row: int | None = None  # In a table of questions and answers, whose question is `heading` and answer `text`.

    @property
    def source(self) -> str:
        """Where a reader can find it, such as "manual.pdf, page 3"."""
        if self.page:
            unit = "slide" if suffix(Path(self.file)) == ".pptx" else "page"
            pages = f"{unit} {self.page}" if self.page == self.last_page else f"{unit}s {self.page}-{self.last_page}"
            return f"{self.file}, {pages}"
        if self.row:
            return f"{self.file}, row {self.row}"
        if self.line:
            return f"{self.file}, line {self.line}"
        return f'{self.file}, under "{self.heading}"' if self.heading else self.file

    @property
    def with_heading(self) -> str:
        return f"{self.heading}\n{self.text}" if self.heading else self.text


def read_passages(path: Path, name: str, note: Callable[[str], None]) -> Iterator[Passage]:
    """Yield a file's passages, with `name` as their file. Text is streamed, and so may be of any size."""
    with open_bytes(path) as file:
        start = file.read(START_BYTES)
        if is_document(path, start):
            paragraphs = read_document(file, path, None, note)
            for _, part in groupby(paragraphs, lambda paragraph: suffix(path) == ".pptx" and paragraph.pages):
                yield from _passages(part, name, is_code=False)  # A slide's title is no heading for the next.
            return
        refuse_unsupported(path, start)
        with as_text_stream(file, path, None) as stream:
            if not is_unicode(stream.encoding):
                note(f"read as {stream.encoding}; if that is wrong, save it as UTF-8")
            yield from _passages(text_paragraphs(stream, suffix(path)), name, is_code=suffix(path) in CODE_SUFFIXES)


def _passages(paragraphs: Iterable[Paragraph], name: str, is_code: bool) -> Iterator[Passage]:
    """Split the long paragraphs and join the short ones. No passage goes on past a heading.

    One that begins in the middle of a table is given the table's header.
    """
    current: Passage | None = None
    for piece, header, begins_section in _pieces(paragraphs, name, CODE_BREAKS if is_code else PROSE_BREAKS):
        is_near = current and not begins_section and current.last_page == piece.page
        if current and is_near and _belong_together(current.text, piece.text, is_code):
            current = current._replace(text=f"{current.text}\n{piece.text}", last_page=piece.last_page)
            continue
        if current:
            yield current
        current = piece._replace(text=header + piece.text)
    if current:
        yield current


def _belong_together(first: str, second: str, is_code: bool) -> bool:
    sizes = [len(first.encode()), len(second.encode())]
    is_indented_code = is_code and second[0].isspace()  # It is the rest of a function or a class.
    return sum(sizes) < MAX_PASSAGE_BYTES and (is_indented_code or min(sizes) < MIN_PARAGRAPH_BYTES)


def _pieces(
    paragraphs: Iterable[Paragraph], name: str, breaks: list[re.Pattern[str]]
) -> Iterator[tuple[Passage, str, bool]]:
    """Yield each paragraph in pieces that fit a passage, with its table's header and whether each begins a section."""
    heading = ""
    unused: list[Paragraph] = []  # The last heading, until something follows it.
    for paragraph in paragraphs:
        if paragraph.is_heading and len(paragraph.text) <= MAX_HEADING_CHARS:
            if unused and len(heading) + len(paragraph.text) > 2 * MAX_HEADING_CHARS:  # Clauses styled as headings.
                yield from (
                    (piece, "", True) for piece in _split(unused.pop()._replace(text=heading), name, "", breaks)
                )
            # A heading right above another has no text of its own, so the two are kept together.
            heading = f"{heading}: {paragraph.text}" if unused else paragraph.text
            unused = [paragraph]
            continue
        header = paragraph.table_header and paragraph.table_header + "\n"
        if len(header.encode()) > MAX_TABLE_HEADER_BYTES:
            header = header.encode()[:MAX_TABLE_HEADER_BYTES].decode(errors="ignore") + "…\n"
        for piece in _split(paragraph, name, " ".join(heading.split()), breaks, len(header.encode())):
            yield piece, header, bool(unused)
            unused = []
    for paragraph in unused:
        yield from ((piece, "", True) for piece in _split(paragraph._replace(text=heading), name, "", breaks))


def _split(
    paragraph: Paragraph, name: str, heading: str, breaks: list[re.Pattern[str]], reserved: int = 0
) -> Iterator[Passage]:
    """Split a paragraph into pieces of about equal length, at the most natural breaks. Each leaves `reserved` bytes."""
    text = paragraph.text
    max_chars = (MAX_PASSAGE_BYTES - reserved) * len(text) // max(1, len(text.encode()))
    line = paragraph.line
    start = 0
    while start < len(text):
        left = len(text) - start
        target = start + left // math.ceil(left / max_chars)
        end = (
            target if left <= max_chars else _break_near(text, (start + target) // 2, target, start + max_chars, breaks)
        )
        pages = [_page_at(paragraph, offset) for offset in (start, end - 1)]
        if piece := text[start:end].rstrip():
            yield Passage(name, heading, piece, pages[0], pages[1], line)
        line = line and line + text.count("\n", start, end)
        start = end


def _break_near(text: str, earliest: int, target: int, latest: int, breaks: list[re.Pattern[str]]) -> int:
    for pattern in breaks:
        if places := [match.end() for match in pattern.finditer(text, earliest, latest)]:
            return min(places, key=lambda place: abs(place - target))
    return target


def _page_at(paragraph: Paragraph, offset: int) -> int | None:
    return max((page for start, page in paragraph.pages if start <= offset), default=None)
