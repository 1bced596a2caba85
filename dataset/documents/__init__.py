"""Read PDF, Word, PowerPoint, EPUB, HTML and email files as paragraphs, which `search/` makes searchable.

Each format's library is imported when it is first needed.
"""

import gzip
import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import BinaryIO

from ..files.charsets import as_text_stream
from ..files.file_types import HTML_SUFFIXES, PDF_MAGIC, suffix
from .archives import open_archive
from .epub import epub_paragraphs
from .html_text import html_paragraphs
from .mail import MailReader
from .office.slides import SlideReader
from .office.word import WordReader
from .paragraph import MAX_UNPACKED_BYTES, Budget, Paragraph, TooLarge, UnreadableDocument
from .pdf import pdf_paragraphs

TOO_LARGE = f"unpacks to more than the limit of {MAX_UNPACKED_BYTES // 10**6} MB. Split it, or save it as plain text"


def read_document(file: BinaryIO, path: Path, encoding: str | None, note: Callable[[str], None]) -> list[Paragraph]:
    """Return a document's paragraphs, or raise UnreadableDocument. `note` is told of any part that is left unread."""
    remarks: list[str] = []
    file.seek(0)
    try:
        if isinstance(file, gzip.GzipFile):  # These formats are read out of order, which a compressed stream cannot do.
            file = io.BytesIO(file.read(MAX_UNPACKED_BYTES + 1))
            Budget().spend(len(file.getbuffer()))
        paragraphs = _read(file, path, remarks.append, encoding, Budget())
    except TooLarge:
        raise UnreadableDocument(path, TOO_LARGE) from None
    remarks = list(dict.fromkeys(remarks))
    if not paragraphs:
        raise UnreadableDocument(path, "; ".join(["has no text in it", *remarks]))
    for remark in remarks:
        note(remark)
    return paragraphs


def _read(
    file: BinaryIO, path: Path, note: Callable[[str], None], encoding: str | None, budget: Budget
) -> list[Paragraph]:
    is_pdf = file.read(len(PDF_MAGIC)) == PDF_MAGIC or suffix(path) == ".pdf"
    file.seek(0)
    if is_pdf:
        return pdf_paragraphs(file, path, note)
    if suffix(path) in HTML_SUFFIXES:
        with as_text_stream(file, path, encoding) as stream:
            return html_paragraphs(stream.read(), budget)
    if suffix(path) == ".eml":
        return MailReader(partial(_read, encoding=encoding, budget=budget), note, budget).paragraphs(file, path)
    with open_archive(file, path, budget) as archive:
        if suffix(path) == ".epub":
            return epub_paragraphs(archive, path)
        return (SlideReader if suffix(path) == ".pptx" else WordReader)(archive, note).paragraphs()
