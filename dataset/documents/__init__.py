"""Read PDF, Word, EPUB and HTML documents as paragraphs, which `index.py` makes searchable.

Each format's library is imported when it is first needed.
"""

import gzip
import io
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from ..files.charsets import as_text_stream
from ..files.file_types import HTML_SUFFIXES, PDF_MAGIC, suffix
from .archives import MAX_UNPACKED_BYTES, TOO_LARGE, docx_paragraphs, epub_paragraphs
from .html_text import html_paragraphs
from .paragraph import Paragraph, UnreadableDocument
from .pdf import pdf_paragraphs


def read_document(file: BinaryIO, path: Path, encoding: str | None, note: Callable[[str], None]) -> list[Paragraph]:
    """Return a document's paragraphs, or raise UnreadableDocument. `note` is told of any part that is left unread."""
    file.seek(0)
    if isinstance(file, gzip.GzipFile):  # These formats are read out of order, which a compressed stream cannot do.
        file = io.BytesIO(file.read(MAX_UNPACKED_BYTES + 1))
        if len(file.getbuffer()) > MAX_UNPACKED_BYTES:
            raise UnreadableDocument(path, TOO_LARGE)
    is_pdf = file.read(len(PDF_MAGIC)) == PDF_MAGIC or suffix(path) == ".pdf"
    file.seek(0)
    if is_pdf:
        paragraphs = pdf_paragraphs(file, path, note)
    elif suffix(path) in HTML_SUFFIXES:
        with as_text_stream(file, path, encoding) as stream:
            paragraphs = html_paragraphs(stream.read())
    elif suffix(path) == ".epub":
        paragraphs = epub_paragraphs(file, path)
    else:
        paragraphs = docx_paragraphs(file, path)
    if not paragraphs:
        raise UnreadableDocument(path, "has no text in it")
    return paragraphs
