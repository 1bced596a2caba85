"""Read a PDF's lines with PDFium, in reading order. `pdf_layout.py` joins them into paragraphs."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from ctypes import c_double
from itertools import pairwise
from pathlib import Path
from statistics import fmean, median
from threading import Lock
from typing import Any, BinaryIO

from ...base.wording import plural
from .paragraph import CELL_SEPARATOR, Paragraph, UnreadableDocument
from .pdf_layout import SENTENCE_END, Line, join_lines

# PDFium ends a line with CRLF, or with U+FFFE in place of a hyphen.
LINE = re.compile(r"\S(?:[^\r\n\ufffe]*[^\s\ufffe])?\ufffe?")
NOT_A_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f\ue000-\uf8ff\ufffd]")
USE_OCR = "Recognize its text first, with a tool such as OCRmyPDF"
MAX_LETTER_WIDTH = 0.65  # In font sizes, on average. A wider line has gaps in it.
MIN_COLUMN_LINES = 4
MIN_COLUMN_CHARS = 20  # A column with shorter lines belongs to a table.
PDFIUM_LOCK = Lock()  # PDFium is not thread-safe, even for separate documents.


def pdf_paragraphs(file: BinaryIO, path: Path, note: Callable[[str], None]) -> list[Paragraph]:
    import pypdfium2 as pdfium

    pages = []
    scanned = 0
    try:
        with PDFIUM_LOCK, closing(pdfium.PdfDocument(file)) as document:
            for index in range(len(document)):
                with closing(document[index]) as page:
                    pages.append(_PageReader(page, index + 1).lines())
                    scanned += not pages[-1] and any(page.get_objects([pdfium.raw.FPDF_PAGEOBJ_IMAGE]))
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            raise UnreadableDocument(path, "is locked with a password. Save a copy without one") from None
        raise UnreadableDocument(path, "is damaged, or is no PDF. Save or download it again") from None
    text = "".join(line.text for lines in pages for line in lines)
    if scanned and not text:
        raise UnreadableDocument(path, f"is scanned: its pages are pictures, with no text. {USE_OCR}")
    if len(NOT_A_CHARACTER.findall(text)) > len(text) / 4:
        raise UnreadableDocument(path, f"has fonts that do not say which letters they draw. {USE_OCR}")
    if scanned:
        note(f"not read: {plural(scanned, 'page')} of {len(pages):,}, with pictures and no text")
    return join_lines(pages)


class _PageReader:
    def __init__(self, page: Any, number: int) -> None:
        import pypdfium2

        self._pdfium = pypdfium2.raw
        self._number = number
        self._bounds = page.get_bbox()
        self._text_page = page.get_textpage()

    def lines(self) -> list[Line]:
        """Return the lines that are on the page. A PDF nearly always draws them in the order that they are read in."""
        text = self._text_page.get_text_range(errors="replace")
        rows: list[list[Line]] = []
        end = offset = 0
        for match in LINE.finditer(text):
            offset += _utf16_length(text[end : match.start()])
            end = match.start()
            if self._is_on_page(offset):
                _add_pieces(rows, self._pieces(match[0], offset))
        if gutters := _gutters(rows):
            return _by_column(rows, gutters)
        return [_joined(pieces) for pieces in rows]

    def _is_on_page(self, offset: int) -> bool:
        left, bottom, right, top = self._box(offset)
        page_left, page_bottom, page_right, page_top = self._bounds
        return bool(right >= page_left and left <= page_right and top >= page_bottom and bottom <= page_top)

    def _pieces(self, text: str, offset: int) -> list[Line]:
        """Split a line wherever a gap is wider than its letters are high, as it is between two columns."""
        line = self._measure(text, offset)
        is_sparse = line.right - line.left > MAX_LETTER_WIDTH * line.size * len(text)
        is_drawn_at_once = self._text_page.count_rects(self._char_index(offset), len(text)) == 1
        if (is_drawn_at_once and not is_sparse) or _utf16_length(text) != len(text):
            return [line]  # Measuring every word of every line would take most of the time.
        cuts = [0]
        for space in re.finditer(r"\s+", text):
            gap = self._box(offset + space.end())[0] - self._box(offset + space.start() - 1)[2]
            if gap > line.size:
                cuts.append(space.end())
        cuts.append(len(text))
        return [self._measure(text[start:end].rstrip(), offset + start) for start, end in pairwise(cuts)]

    def _measure(self, text: str, offset: int) -> Line:
        """Return a line's place, turned so that it runs from left to right. A point is the complex number x + yj."""
        pdfium = self._pdfium
        last = offset + _utf16_length(text) - 1
        # Its first character may be a bullet or a footnote's number, of another size than the rest.
        typical = self._char_index(offset + len(text[: len(text) // 2 + 1].rstrip()) - 1)
        matrix = pdfium.FS_MATRIX()
        pdfium.FPDFText_GetMatrix(self._text_page, typical, matrix)
        scale = complex(matrix.a, matrix.b) or 1
        direction = scale / abs(scale)
        x, y = c_double(), c_double()
        pdfium.FPDFText_GetCharOrigin(self._text_page, typical, x, y)
        baseline = (complex(x.value, y.value) / direction).imag
        boxes = [self._box(place) for place in (offset, last)]
        edges = [(complex(*corner) / direction).real for box in boxes for corner in (box[:2], box[2:])]
        size = abs(pdfium.FPDFText_GetFontSize(self._text_page, typical) * scale) or 1
        return Line(NOT_A_CHARACTER.sub("\ufffd", text), self._number, min(edges), max(edges), baseline, size)

    def _box(self, offset: int) -> Any:
        """Return a character's left, bottom, right and top."""
        return self._text_page.get_charbox(self._char_index(offset))

    def _char_index(self, offset: int) -> int:
        """Return the index of the character at an offset in the page's text, which leaves some characters out."""
        return max(0, int(self._pdfium.FPDFText_GetCharIndexFromTextIndex(self._text_page, offset)))


def _add_pieces(rows: list[list[Line]], pieces: list[Line]) -> None:
    """Add a line as a new row, or to the last one if PDFium only gave it apart, as it does after a superscript."""
    first = pieces[0]
    last = rows[-1][-1] if rows else None
    if not last or abs(last.baseline - first.baseline) > 0.6 * last.size or first.left < last.right - last.size:
        rows.append(pieces)
    elif first.left - last.right > last.size:
        rows[-1] += pieces
    else:
        is_apart = first.left - last.right > 0.2 * last.size or (last.text[-1] + first.text[0]).isdigit()
        text = last.text + (" " if is_apart else "") + first.text
        rows[-1][-1:] = [_joined([last, first])._replace(text=text), *pieces[1:]]


def _gutters(rows: list[list[Line]]) -> list[float]:
    """Return where the later columns begin, if the page draws its columns of prose across, one row at a time."""
    neighbors = defaultdict(list)
    for pieces in rows:
        for before, after in pairwise(pieces):
            neighbors[round(after.left / after.size)].append((before, after))
    gutters = []
    for pairs in neighbors.values():
        sides = list(zip(*pairs, strict=True))
        has_long_lines = all(median(len(line.text) for line in side) >= MIN_COLUMN_CHARS for side in sides)
        # A table's cells begin with capitals or end with stops. The lines of a paragraph seldom do.
        runs_on = fmean(not (line.text[0].isupper() or SENTENCE_END.search(line.text)) for line in sides[0]) >= 0.4
        if len(pairs) >= MIN_COLUMN_LINES and has_long_lines and runs_on:
            gutters.append(min(line.left - line.size for line in sides[1]))
    return sorted(gutters)


def _by_column(rows: list[list[Line]], gutters: list[float]) -> list[Line]:
    """Return the lines column by column. One that crosses a gutter, such as a title, ends the columns above it."""
    lines: list[Line] = []
    band: list[Line] = []

    def end_band() -> None:
        lines.extend(sorted(band, key=lambda line: bisect_left(gutters, line.left)))
        band.clear()

    for pieces in rows:
        if any(piece.left < gutter < piece.right - piece.size for piece in pieces for gutter in gutters):
            end_band()
            lines.append(_joined(pieces))
        else:
            band.extend(pieces)
    end_band()
    return lines


def _joined(pieces: list[Line]) -> Line:
    longest = max(pieces, key=lambda piece: len(piece.text))
    is_table_row = len(pieces) > 2 and not pieces[0].text[0].islower()
    text = (CELL_SEPARATOR if is_table_row else " ").join(piece.text for piece in pieces)
    return longest._replace(text=text, left=pieces[0].left, right=pieces[-1].right, is_table_row=is_table_row)


def _utf16_length(text: str) -> int:
    return len(text.encode("utf-16-le")) // 2
