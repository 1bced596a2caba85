"""Order a PDF page's pieces of text in lines: with their superscripts, by column, and with a table's cells."""

import re
from bisect import bisect_left
from collections import defaultdict
from itertools import pairwise
from statistics import fmean, median

from .layout import LIST_ITEM, MIN_GAP, SENTENCE_END, Line

SPACE = 0.12  # The narrowest, in font sizes.
MIN_COLUMN_LINES = 4
MIN_COLUMN_CHARS = 20  # A column with shorter lines belongs to a table.
RAISED_BY_CUSTOM = re.compile(r"(st|nd|rd|th|TM|[®™©°*∗†‡′'’]+)")  # These mean the same on the baseline.


def ordered_lines(pieces: list[Line]) -> list[Line]:
    """Return the lines in reading order. A PDF nearly always draws them in that order."""
    rows: list[list[Line]] = []
    for piece in _with_scripts(pieces):
        last = rows[-1][-1] if rows else None
        if not last or not _follows(last, piece):
            rows.append([piece])
        elif piece.left - last.right > MIN_GAP * last.size:
            rows[-1].append(piece)
        else:
            rows[-1][-1] = _joined([last, piece])._replace(
                text=last.text + _space(last, piece) + piece.text, is_row=last.is_row or piece.is_row
            )
    if gutters := _gutters(rows):
        return _by_column(rows, gutters)
    return [_joined(row) for row in _with_empty_cells(rows)]


def _follows(last: Line, piece: Line) -> bool:
    """Return whether a piece goes on in the same row. The cells of a row are often out of line by half a line."""
    gap = (piece.left - last.right) / last.size
    return gap >= -1 and abs(last.baseline - piece.baseline) <= (0.8 if gap > MIN_GAP else 0.6) * last.size


def _space(last: Line, piece: Line) -> str:
    is_apart = piece.left - last.right > SPACE * last.size
    return " " if is_apart or last.is_row or (last.text[-1] + piece.text[0]).isdigit() else ""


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
    if rise < 0:
        return f"_{text}" if (base[-1] + text[0]).isdigit() else text
    if RAISED_BY_CUSTOM.fullmatch(text):
        return text
    return f"^{text}" if re.fullmatch(r"[-−–+]?\w*\W?|[(\[].*[)\]]", text) else f"^({text})"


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
    has_gulf = any(after.left - before.right > 2 * longest.size for before, after in pairwise(pieces))
    has_cells = len(pieces) > 2 and not pieces[0].text[:1].islower()
    is_row = (
        has_cells
        or (has_gulf and not LIST_ITEM.fullmatch(f"{pieces[0].text} "))
        or any(piece.is_row for piece in pieces)
    )
    text = "\t".join(piece.text for piece in pieces).rstrip()
    return longest._replace(text=text, left=pieces[0].left, right=pieces[-1].right, is_row=is_row)
