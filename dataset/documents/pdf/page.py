"""Find a PDF page's text, in pieces that each have one baseline and no wide gap."""

import re
import unicodedata
from collections.abc import Iterator
from ctypes import c_double, create_string_buffer
from itertools import pairwise

import pypdfium2.raw as pdfium
from pypdfium2 import PdfPage

from .lines import MIN_GAP, Line

# PDFium ends a line with CRLF, or with U+FFFE in place of a hyphen.
LINE = re.compile(r"\S(?:[^\r\n\ufffe]*[^\s\ufffe])?\ufffe?")
NOT_A_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ue000-\uf8ff]")
SYMBOL_BULLET = re.compile(r"(?m)^[\uf076\uf0a7\uf0b7\uf0d8\uf0fc]")  # Word draws these from Symbol and Wingdings.
NOT_MID_WORD = re.compile(r"(?<![A-Za-z])[^ ]|[^ a-z]|[a-z](?![a-z])")  # Measuring the rest too would be slow.
BLANK_END = re.compile(r"___ *(?=[^_ ])")  # A form's next label begins here.
MAX_LETTER_WIDTH = 0.65  # In font sizes, on average. A wider line has gaps in it.
# Fonts draw a ligature or a radical with the glyph of the letters that a reader would type, and often name the former.
# U+2E80 to U+2EF3 have no normal form, so these are their values of Unicode's Equivalent_Unified_Ideograph.
RADICALS = (
    "⺀厂乛乚乙亻冂𠘨刀刂卜㔾小小兀尣尢𡯂巳幺彑彐忄心扌攵⺚旡日月歺母民氵氺灬爫爫丬"
    "牛犭王𤴔目示礻𥫗糹纟罓罒㓁冗𦉫羊𦍌𦍋耂肀聿肉𦥑艹艹艹虎衤覀西见角𧢲讠贝𧾷车辶辶"
    "辶邑钅長镸长门𨸏阝雨青韦页风飞食𩙿飠饣𩠐马骨鬼鱼鸟卤麦黄黾斉齐歯齿竜龙龜亀龟"
)
AS_TYPED = dict(enumerate(RADICALS, start=0x2E80)) | {
    code: unicodedata.normalize("NFKC", chr(code)) for code in (*range(0x2F00, 0x2FD6), *range(0xF900, 0xFB07))
}


class PageText:
    """A point is the complex number x + yj here, so that multiplying it by another one turns it."""

    def __init__(self, page: PdfPage, number: int) -> None:
        self._number = number
        self._bounds = page.get_bbox()
        self._text_page = page.get_textpage()
        self._raw = self._text_page.raw
        self._x, self._y, self._rect, self._matrix = c_double(), c_double(), pdfium.FS_RECTF(), pdfium.FS_MATRIX()
        text = self._text_page.get_text_range(errors="replace")
        count = self._text_page.count_chars()
        if len(text) != count:  # PDFium has left out control characters, which are glyphs all the same.
            text = "".join(map(self._char, range(count)))
        # Asking about every character is slow, so each distinct one is asked about once.
        guesses = "".join(char for char in set(text) if not char.isspace() and self._is_guess(text.index(char)))
        self.has_guesses = bool(guesses)
        text = re.sub(f"(?![ -~])[\ufffe{re.escape(guesses)}]", lambda match: self._char(match.start()), text)
        self._text = NOT_A_CHARACTER.sub("\ufffd", SYMBOL_BULLET.sub("•", text))  # It is indexed as PDFium's is.

    def pieces(self) -> list[Line]:
        """Return the pieces that are on the page, in the order that they are drawn in."""
        lines = (line.span() for line in LINE.finditer(self._text) if self._is_on_page(*line.span()))
        return [piece for start, end in lines for piece in self._split(start, end)]

    def _is_guess(self, index: int) -> bool:
        """Return whether a font gives a glyph no character, so that PDFium gives the glyph's own number."""
        return bool(pdfium.FPDFText_HasUnicodeMapError(self._raw, index) == 1)

    def _char(self, index: int) -> str:
        if pdfium.FPDFText_IsHyphen(self._raw, index) == 1:
            return "\ufffe"
        code = pdfium.FPDFText_GetUnicode(self._raw, index)
        is_known = 32 <= code < 127 or (0 < code < 0x110000 and code != 0xFFFE and not self._is_guess(index))
        return chr(code) if is_known else "\ufffd"

    def _is_on_page(self, start: int, end: int) -> bool:
        left, bottom, right, top = self._bounds
        corners = (corner for index in (start, (start + end) // 2, end - 1) for corner in self._corners(index))
        return any(left <= corner.real <= right and bottom <= corner.imag <= top for corner in corners)

    def _split(self, start: int, end: int) -> list[Line]:
        """Split a line where its baseline moves, and at wide gaps, as between columns."""
        line = self._measure(start, end)
        cuts = {start, end, *(blank.end() for blank in BLANK_END.finditer(self._text, start, end))}
        is_sparse = line.right - line.left > MAX_LETTER_WIDTH * line.size * (end - start)
        if is_sparse or pdfium.FPDFText_CountRects(self._raw, start, end - start) > 1:  # Most lines are drawn at once.
            cuts.update(self._breaks(start, end, line.size))
        spans = ((first, first + len(self._text[first:last].rstrip())) for first, last in pairwise(sorted(cuts)))
        return [self._measure(first, last) for first, last in spans if last > first] if len(cuts) > 2 else [line]

    def _breaks(self, start: int, end: int, size: float) -> Iterator[int]:
        """Yield where the baseline moves, and where a wide gap ends."""
        turn = self._turn(start)
        gap, rise = MIN_GAP * size, 0.1 * size
        last, before = start, self._origin(start) * turn
        for match in NOT_MID_WORD.finditer(self._text, start + 1, end):
            index = match.start()
            after = self._origin(index) * turn
            is_far = after.real - before.real > 1.2 * gap and not self._text[last + 1 : index].strip()
            if abs(after.imag - before.imag) > rise:
                skipped = (each for each in range(last + 1, index) if self._text[each] != " ")
                yield next((each for each in skipped if abs((self._origin(each) * turn - before).imag) > rise), index)
            elif is_far and after.real - max(self._edges(last, turn)) > gap:
                yield index
            last, before = index, after

    def _measure(self, start: int, end: int) -> Line:
        """Return a piece with its place, turned so that it runs from left to right."""
        typical = self._typical(start, end)
        turn = self._turn(typical)
        edges = self._edges(start, turn) + self._edges(end - 1, turn)
        text = self._text[start:end]
        if not text.isascii():  # PDFium may give a character as two halves of UTF-16.
            text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace").translate(AS_TYPED)
        baseline = (self._origin(typical) * turn).imag
        font = self._font(start) if self._font(start) == self._font(end - 1) else b""
        return Line(text, self._number, min(edges), max(edges), baseline, self._size(typical), font)

    def _typical(self, start: int, end: int) -> int:
        """Return the largest of three inner characters. The first may be a bullet, and some may be small capitals."""
        inner = (self._text[start : start + (end - start) * quarter // 4 + 1].rstrip() for quarter in (2, 1, 3))
        return max((start + len(text) - 1 for text in inner), key=self._size)

    def _font(self, index: int) -> bytes:
        pdfium.FPDFText_GetFontInfo(self._raw, index, name := create_string_buffer(128), len(name), None)
        return name.value

    def _size(self, index: int) -> float:
        return float(abs(pdfium.FPDFText_GetFontSize(self._raw, index) * self._scale(index))) or 1

    def _turn(self, index: int) -> complex:
        return abs(scale := self._scale(index)) / scale

    def _scale(self, index: int) -> complex:
        pdfium.FPDFText_GetMatrix(self._raw, index, self._matrix)
        return complex(self._matrix.a, self._matrix.b) or 1

    def _origin(self, index: int) -> complex:
        pdfium.FPDFText_GetCharOrigin(self._raw, index, self._x, self._y)
        return complex(self._x.value, self._y.value)

    def _corners(self, index: int) -> tuple[complex, complex]:
        pdfium.FPDFText_GetLooseCharBox(self._raw, index, self._rect)
        return complex(self._rect.left, self._rect.bottom), complex(self._rect.right, self._rect.top)

    def _edges(self, index: int, turn: complex) -> list[float]:
        low, high = self._corners(index)
        return [(low * turn).real, (high * turn).real]
