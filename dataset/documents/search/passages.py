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
AFTER_SENTENCE = r"""[^\sA-Z][.!?]["'”)]* (?![a-z\d(])|[。！？]"""  # Not as in "Fig. 3" or "et al. (2020)".
# Best first: between lines after a sentence, after a sentence, between lines, between words.
PROSE_BREAKS = [re.compile(pattern) for pattern in (r"[.!?。！？]\n", AFTER_SENTENCE, r"\n", r"\s")]
CODE_BREAKS = PROSE_BREAKS[2:]


class Passage(NamedTuple):
    file: str  # Its name, from the folder that the user gave.
    heading: str  # That of its section, or "".
    text: str
    page: int | None = None  # In a PDF, with the page that it ends on. In a presentation it is the slide.
    last_page: int | None = None
    line: int | None = None  # In a text file.
    row: int | None = None  # In a table of questions and answers, whose question is `heading` and answer `text`.
    sheet: str | None = None  # In a workbook that has several.

    @property
    def source(self) -> str:
        """Where a reader can find it, such as "manual.pdf, page 3"."""
        if self.page:
            unit = "slide" if suffix(Path(self.file)) == ".pptx" else "page"
            pages = f"{unit} {self.page}" if self.page == self.last_page else f"{unit}s {self.page}-{self.last_page}"
            return f"{self.file}, {pages}"
        if self.sheet:
            return f'{self.file}, sheet "{self.sheet}", row {self.row or self.line}'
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
            if suffix(path) == ".pptx":  # A slide's title is no heading for the next.
                for _, slide in groupby(paragraphs, lambda paragraph: paragraph.pages):
                    yield from split_passages(slide, name, is_code=False)
            else:
                yield from split_passages(paragraphs, name, is_code=False)
            return
        refuse_unsupported(path, start)
        with as_text_stream(file, path, None) as stream:
            if not is_unicode(stream.encoding):
                note(f"read as {stream.encoding}; if that is wrong, save it as UTF-8")
            yield from split_passages(
                text_paragraphs(stream, suffix(path)), name, is_code=suffix(path) in CODE_SUFFIXES
            )


def split_passages(paragraphs: Iterable[Paragraph], name: str, is_code: bool) -> Iterator[Passage]:
    """Split each section's long paragraphs and join its short ones. One that begins in a table is given its header."""
    for heading, section in _sections(paragraphs):
        current: Passage | None = None
        for paragraph in section:
            header = _table_header(paragraph)
            for piece in _split(paragraph, name, heading, MAX_PASSAGE_BYTES - len(header.encode()), is_code):
                if current and current.last_page == piece.page and _belong_together(current.text, piece.text, is_code):
                    current = current._replace(text=f"{current.text}\n{piece.text}", last_page=piece.last_page)
                    continue
                if current:
                    yield current
                current = piece._replace(text=header + piece.text)
        if current:
            yield current


def _sections(paragraphs: Iterable[Paragraph]) -> Iterator[tuple[str, Iterable[Paragraph]]]:
    """Yield each heading with its paragraphs. Headings in a row are one, and those with no text below are text."""
    heading: Paragraph | None = None
    for are_headings, run in groupby(paragraphs, lambda each: each.is_heading and len(each.text) <= MAX_HEADING_CHARS):
        if not are_headings:
            yield " ".join(heading.text.split()) if heading else "", run
            heading = None
            continue
        for paragraph in run:
            if heading and len(heading.text) + len(paragraph.text) > 2 * MAX_HEADING_CHARS:
                yield "", [heading]  # These are clauses that are only styled as headings.
                heading = None
            heading = paragraph._replace(text=f"{heading.text}: {paragraph.text}") if heading else paragraph
    if heading:
        yield "", [heading]


def _table_header(paragraph: Paragraph) -> str:
    header = paragraph.table_header.encode()
    if len(header) >= MAX_TABLE_HEADER_BYTES:
        return header[:MAX_TABLE_HEADER_BYTES].decode(errors="ignore") + "…\n"
    return f"{paragraph.table_header}\n" if header else ""


def _belong_together(first: str, second: str, is_code: bool) -> bool:
    sizes = [len(first.encode()), len(second.encode())]
    is_indented_code = is_code and second[0].isspace()  # It is the rest of a function or a class.
    return sum(sizes) < MAX_PASSAGE_BYTES and (is_indented_code or min(sizes) < MIN_PARAGRAPH_BYTES)


def _split(paragraph: Paragraph, name: str, heading: str, max_bytes: int, is_code: bool) -> Iterator[Passage]:
    """Split a paragraph into pieces of about equal length, at the most natural breaks."""
    text, line = paragraph.text, paragraph.line
    max_chars = max_bytes * len(text) // max(1, len(text.encode()))
    start = 0
    while start < len(text):
        end = _piece_end(text, start, max_chars, CODE_BREAKS if is_code else PROSE_BREAKS)
        if piece := text[start:end].rstrip():
            yield Passage(name, heading, piece, _page_at(paragraph, start), _page_at(paragraph, end - 1), line)
        if line:
            line += text.count("\n", start, end)
        start = end


def _piece_end(text: str, start: int, max_chars: int, breaks: list[re.Pattern[str]]) -> int:
    left = len(text) - start
    if left <= max_chars:
        return len(text)
    target = start + left // math.ceil(left / max_chars)
    for pattern in breaks:
        if places := [match.end() for match in pattern.finditer(text, (start + target) // 2, start + max_chars)]:
            return min(places, key=lambda place: abs(place - target))
    return target


def _page_at(paragraph: Paragraph, offset: int) -> int | None:
    return max((page for start, page in paragraph.pages if start <= offset), default=None)
