"""Read a PDF with PDFium, and say what could not be read.

`page.py` finds a page's text, `lines.py` joins it into lines, and `layout.py` joins those into paragraphs.
"""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from threading import Lock
from typing import BinaryIO

from ..paragraph import Paragraph, UnreadableDocument
from .layout import join_lines
from .lines import page_lines

USE_OCR = "Recognize its text first, with a tool such as OCRmyPDF"
MAX_NAMED_PAGES = 10
MIN_DRAWING_PARTS = 20  # So many shapes may be the outlines of letters.
PDFIUM_LOCK = Lock()  # PDFium is not thread-safe, even for separate documents.


def pdf_paragraphs(file: BinaryIO, path: Path, note: Callable[[str], None]) -> list[Paragraph]:
    import pypdfium2 as pdfium

    from .annotations import form_of, read_annotations, with_entries
    from .page import PageText
    from .visibility import hide_unseen_text

    pages, scanned, garbled, stamped = [], [], [], []
    try:
        with PDFIUM_LOCK, closing(pdfium.PdfDocument(file)) as document, form_of(document) as form:
            is_xfa = document.get_formtype() == pdfium.raw.FORMTYPE_XFA_FULL
            for number in range(1, len(document) + 1):
                with closing(document[number - 1]) as page:
                    hide_unseen_text(page)
                    page_text = PageText(page, number)
                    pieces = page_text.pieces()
                    is_drawing = pdfium.raw.FPDFPage_CountObjects(page) >= MIN_DRAWING_PARTS
                    if not pieces and (is_drawing or any(page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE]))):
                        scanned.append(number)
                    entries, has_unread = read_annotations(page, number, form)
                    if has_unread:
                        stamped.append(number)
                    pieces = with_entries(pieces, entries)
                    if page_text.has_guesses or any("\ufffd" in piece.text for piece in pieces):
                        garbled.append(number)
                    pages.append(page_lines(pieces))
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            raise UnreadableDocument(path, "is locked with a password. Save a copy without one") from None
        raise UnreadableDocument(path, "is damaged, or is no PDF. Save or download it again") from None
    text = "".join(line.text for lines in pages for line in lines)
    if scanned and not text:
        raise UnreadableDocument(path, f"is scanned: its pages are pictures, with no text. {USE_OCR}")
    if text.count("\ufffd") > len(text) / 4:
        raise UnreadableDocument(path, f"has fonts that do not say which letters they draw. {USE_OCR}")
    if is_xfa:
        note("not read: its XFA form. Open it in Adobe Reader, and print it to a new PDF")
    if scanned:
        note(f"not read: {_named(scanned)} of {len(pages):,}, with pictures and no text")
    if stamped:
        note(f"not read: the stamps, signatures or comments on {_named(stamped)}")
    if garbled:
        note(f"letters may be missing or wrong on {_named(garbled)}, where a font does not say which ones it draws")
    return join_lines(pages)


def _named(pages: list[int]) -> str:
    more = f" and {len(pages) - MAX_NAMED_PAGES:,} more" if len(pages) > MAX_NAMED_PAGES else ""
    return f"{'pages' if len(pages) > 1 else 'page'} {', '.join(map(str, pages[:MAX_NAMED_PAGES]))}{more}"
