"""Read PDF, Word, PowerPoint, EPUB, HTML and email files as paragraphs, which `search/` makes searchable.

Each format's library is imported when it is first needed.
"""

import gzip
import io
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from ..files.charsets import as_text_stream
from ..files.file_types import HTML_SUFFIXES, PDF_MAGIC, suffix
from .archives import open_archive
from .epub import epub_paragraphs
from .html_text import html_paragraphs
from .mail import mail_paragraphs
from .office.slides import SlideReader
from .office.word import WordReader
from .paragraph import Paragraph, Reading, UnreadableDocument
from .pdf import pdf_paragraphs


def read_document(file: BinaryIO, path: Path, encoding: str | None, note: Callable[[str], None]) -> list[Paragraph]:
    """Return a document's paragraphs, or raise UnreadableDocument. `note` is told of any part that is left unread."""
    reading = Reading(path)
    file.seek(0)
    if isinstance(file, gzip.GzipFile):  # These formats are read out of order, which a compressed stream cannot do.
        file = io.BytesIO(file.read(reading.bytes_left + 1))
        reading.check(len(file.getbuffer()))
    paragraphs = _read(file, path, reading, encoding)
    notices = list(dict.fromkeys(reading.notices))
    if not paragraphs:
        raise UnreadableDocument(path, "; ".join(["has no text in it", *notices]))
    for notice in notices:
        note(notice)
    return paragraphs


def _read(file: BinaryIO, path: Path, reading: Reading, encoding: str | None) -> list[Paragraph]:
    is_pdf = file.read(len(PDF_MAGIC)) == PDF_MAGIC or suffix(path) == ".pdf"
    file.seek(0)
    if is_pdf:
        return pdf_paragraphs(file, path, reading.note)
    if suffix(path) in HTML_SUFFIXES:
        with as_text_stream(file, path, encoding) as stream:
            return html_paragraphs(stream.read(), reading)
    if suffix(path) == ".eml":
        return mail_paragraphs(file, reading)
    with open_archive(file, reading) as archive:
        if suffix(path) == ".epub":
            return epub_paragraphs(archive)
        reader = SlideReader(archive) if suffix(path) == ".pptx" else WordReader(archive)
        return reader.paragraphs()
