"""Join a PDF page's pieces of text into lines, with their superscripts and a table's cells."""

import re
from bisect import bisect_left
from collections import defaultdict
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple

from ..notation import GAP, script

# Distances are in font sizes.
SPACE = 0.12  # The narrowest.
MIN_GAP = 0.85  # A narrower gap is a space between words.
NARROW_COLUMN = 15
MIN_COLUMN_LINES = 4
MIN_COLUMN_CHARS = 20  # A column with shorter lines belongs to a table.
SENTENCE_END = re.compile(r"""[.!?:。！？：]["'”’)\]」]*(\^\d+)?$""")
BULLET = re.compile(r"[•◦▪●■‣\ufffd] ?|[-–*] ")
ITEM_NUMBER = re.compile(r"\(?\d{1,2}[.)] |\[\d+\] ")


class Line(NamedTuple):
    """A line of text, or a piece of one."""

    text: str  # It has a tab at each wide gap.
    page: int
    left: float
    right: float
    baseline: float  # It is measured upward.
    size: float  # The font's size.
    font: bytes = b""  # Its name, if the line begins and ends in the same one.
    is_row: bool = False  # It is a row of a table or of a form.

    @property
    def is_wide(self) -> bool:
        return self.right - self.left >= NARROW_COLUMN * self.size

    @property
    def ends_sentence(self) -> bool:
        return bool(SENTENCE_END.search(self.text))

    def runs_into(self, following: "Line") -> bool:
        return self.is_wide and not self.ends_sentence and following.text[0].islower()

    def drop_to(self, below: "Line") -> float:
        """Return how far down another line is, in font sizes. It is negative where a new column or page begins."""
        return (self.baseline - below.baseline) / below.size if self.page == below.page else -1


def page_lines(pieces: list[Line]) -> list[Line]:
    """Return the lines in reading order. A PDF nearly always draws them in that order."""
    rows: list[list[Line]] = []
    for piece in _with_scripts(pieces):
        last = rows[-1][-1] if rows else None
        if not last or not _follows(last, piece):
            rows.append([piece])
        elif piece.left - last.right > MIN_GAP * last.size:
            rows[-1].append(piece)
        else:
            text = last.text + _space(last, piece) + piece.text
            rows[-1][-1] = _joined([last, piece])._replace(text=text, is_row=last.is_row or piece.is_row)
    if gutters := _gutters(rows):
        return _by_column(rows, gutters)
    return [_joined(row) for row in _with_empty_cells(rows)]


def _follows(last: Line, piece: Line) -> bool:
    """Return whether a piece goes on in the same row. The cells of a row are often out of line by half a line."""
    gap = (piece.left - last.right) / last.size
    return gap >= -1 and abs(last.baseline - piece.baseline) <= (0.8 if gap > MIN_GAP else 0.7) * last.size


def _space(last: Line, piece: Line) -> str:
    is_apart = piece.left - last.right > SPACE * last.size
    is_mark_of_note = last.drop_to(piece) > 0.2 and last.size < piece.size
    return " " if is_apart or is_mark_of_note or last.is_row or (last.text[-1] + piece.text[0]).isdigit() else ""


def _with_scripts(pieces: list[Line]) -> list[Line]:
    """Join each superscript or subscript to the piece before it, as in 10^3, x^(n+1), H2O and 101_2."""
    result: list[Line] = []
    for piece in pieces:
        base = result[-1] if result else None
        if base and -1 < (gap := (piece.left - base.right) / base.size) < 0.5:
            rise = (piece.baseline - base.baseline) / base.size
            is_shifted = abs(rise) > 0.1 if piece.size < 0.9 * base.size else rise > 0.25 and piece.size <= base.size
            is_word = gap > SPACE and not re.fullmatch(r"[\d\W]{1,3}", piece.text)
            if is_shifted and -0.6 < rise < 0.9 and not is_word:  # The words of a scanned page are out of line too.
                result[-1] = base._replace(text=base.text + _script(base.text, piece.text, rise), right=piece.right)
                continue
        result.append(piece)
    return result


def _script(base: str, text: str, rise: float) -> str:
    if rise > 0:
        return script("sup", text).removesuffix(GAP)
    return f"_{text}" if (base[-1] + text[0]).isdigit() else text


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
        runs_on = fmean(not (line.text[0].isupper() or line.ends_sentence) for line in sides[0]) >= 0.4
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


def _with_empty_cells(rows: list[list[Line]]) -> list[list[Line]]:
    """Give a row the cells that it lacks beside a fuller row above, so that its values stay in their columns."""
    result = []
    columns: list[Line] = []
    for row in rows:
        if not 1 < len(row) < len(columns):
            columns = row
        places = [[cell for cell in row if cell.left < column.right and column.left < cell.right] for column in columns]
        if row is not columns and [cell for cells in places for cell in cells] == row and max(map(len, places)) == 1:
            row = [cells[0] if cells else each._replace(text="") for cells, each in zip(places, columns, strict=True)]
        result.append(row)
    return result


def _joined(pieces: list[Line]) -> Line:
    longest = max(pieces, key=lambda piece: len(piece.text))
    is_row = any(piece.is_row for piece in pieces) or _are_cells(pieces, longest.size)
    text = "\t".join(piece.text for piece in pieces).rstrip()
    return longest._replace(text=text, left=pieces[0].left, right=pieces[-1].right, is_row=is_row)


def _are_cells(pieces: list[Line], size: float) -> bool:
    """Return whether wide gaps part a table's cells, and not a bullet and its item, or a justified line's words."""
    gaps = [(after.left - before.right) / size for before, after in pairwise(pieces)]
    if len(gaps) > 1 and max(gaps) <= 2:
        is_justified = max(gaps) - min(gaps) < SPACE and any(re.match("[a-z]{2}", piece.text) for piece in pieces)
        return not is_justified and not pieces[0].text[:1].islower()
    is_item = len(gaps) == 1 and any(marker.fullmatch(f"{pieces[0].text} ") for marker in (BULLET, ITEM_NUMBER))
    return max(gaps, default=0) > 2 and not is_item
