"""Join a PDF's lines into paragraphs. A PDF stores only where its letters are, so their layout has to tell."""

import re
from collections.abc import Iterator
from itertools import groupby, pairwise
from math import isclose
from statistics import mode

from ..paragraph import CELL_SEPARATOR, UNSPACED, Paragraph
from .lines import BULLET, ITEM_NUMBER, NARROW_COLUMN, Line
from .margins import split_margins

NEEDS_NO_SPACE = re.compile(f"[{UNSPACED}\u3000-\u303f\uff00-\uff60]")
NUMERATOR = re.compile(r"\^(\d+\N{FRACTION SLASH})")  # It is raised, but is no power.
LABEL = re.compile(r"[^.]*[:：]")
FIGURE = re.compile(r"^[\W\d]+$|: ?\W? ?\d")  # However large, it would be a false heading for the pages after it.
CAPTION = re.compile(r"(Fig(ure|\.)|Table) \w+[.:]")
SECTION = re.compile(r"(\d\d?\.?|[IVX]+\.|[A-Z]\.)\s+[A-Z]|\d+(\.\d\d?)+\.?\s+\w|(?i:abstract|references|acknowl\w+)$")
HYPHENS = "-\ufffe\N{SOFT HYPHEN}"
MAX_HEADING_CHARS = 150
NEARBY_LINES = 3  # This many lines on each side show where a column's right margin is.


def join_lines(pages: list[list[Line]]) -> list[Paragraph]:
    """Return the paragraphs, with no page numbers and each running header once. One may go on in the next page."""
    if not any(pages):
        return []
    body_size = mode(round(line.size, 1) for lines in pages for line in lines for _ in line.text)
    body_font = mode(line.font for lines in pages for line in lines for _ in line.text)
    lines, running = split_margins(pages, body_size)
    drops = (round(above.drop_to(below), 1) for above, below in pairwise(lines))
    usual_spacing = mode([drop for drop in drops if 0.8 < drop < 3] or [1.2])
    groups: list[list[Line]] = []
    for index, line in enumerate(lines):
        if not index or _begins_paragraph(lines, index, groups[-1], usual_spacing) or _ends_with_page(groups[-1], line):
            groups.append([])
        groups[-1].append(line)
    groups = sorted([[line] for line in running] + _resumed(groups, body_size), key=lambda group: group[0].page)
    unbroken = re.sub(rf"\b\w+[{HYPHENS}]\n\w+", " ", "\n".join(line.text for line in lines))  # No halves of words.
    words = set(re.findall(r"\w+(?:-\w+)*", unbroken.lower()))
    page_ends = {line.page: line for line in lines}
    paragraphs = []
    for group in groups:
        has_text_below = group[-1] != page_ends.get(group[0].page)
        paragraphs.append(_paragraph(group, words, has_text_below and _is_heading(group, body_size, body_font)))
    return list(_with_table_headers([paragraph for paragraph in paragraphs if paragraph.text]))


def _resumed(groups: list[list[Line]], body_size: float) -> list[list[Line]]:
    """Join the halves of each paragraph that footnotes, figures or tables interrupt. Those then follow it."""
    result: list[list[Line]] = []
    prose: list[Line] = []  # The last paragraph of the main text.
    for group in groups:
        first = group[0]
        is_body = isclose(first.size, body_size, rel_tol=0.06) and not first.is_row and not CAPTION.match(first.text)
        if is_body and prose and prose[-1].runs_into(first) and prose[-1].drop_to(first) < 2:
            prose += group
            continue
        result.append(group)
        if is_body and first.is_wide:
            prose = group
    return result


def _is_heading(group: list[Line], body_size: float, body_font: bytes) -> bool:
    """Return whether a paragraph is large, or is a section's name in capitals or in a font of its own."""
    first = group[0]
    if sum(len(line.text) for line in group) > MAX_HEADING_CHARS or FIGURE.search(first.text):
        return False
    if re.match(r"\d+\s", first.text) and first.size < 0.95 * body_size:
        return False  # It is a footnote, or a line of a listing.
    stands_out = first.font not in (b"", body_font) or first.text.isupper() or first.size > 1.06 * body_size
    is_section = SECTION.match(first.text) and not first.is_row and not group[-1].text.endswith(".")
    return first.size > 1.12 * body_size or bool(stands_out and is_section)


def _with_table_headers(paragraphs: list[Paragraph]) -> Iterator[Paragraph]:
    """Give a table's rows its first one as their header, if that has words in every cell and no row is wider."""
    for is_table, group in groupby(paragraphs, lambda paragraph: CELL_SEPARATOR in paragraph.text):
        first, *rest = group
        cells = first.text.split(CELL_SEPARATOR)
        is_widest = all(row.text.count(CELL_SEPARATOR) < len(cells) for row in rest)
        header = first.text if is_table and is_widest and not any(map(FIGURE.search, cells)) else ""
        yield from (first, *(row._replace(table_header=header) for row in rest))


def _ends_with_page(group: list[Line], following: Line) -> bool:
    """Return whether a paragraph ends where its page does. Only running prose goes on, and not a total or a name."""
    last = group[-1]
    if last.page == following.page or last.text[-1] in HYPHENS:
        return False
    if following.text[0].islower():
        return len(group) == 1 and not last.is_wide
    is_very_wide = last.right - last.left >= 2 * NARROW_COLUMN * last.size
    is_prose = last.is_wide if len(group) > 1 else is_very_wide and not LABEL.match(last.text)
    return not is_prose or bool(LABEL.match(following.text))


def _begins_paragraph(lines: list[Line], index: int, group: list[Line], usual_spacing: float) -> bool:
    """Return whether a line is set apart from `group`, the paragraph so far, by its size, its place or its start."""
    before, line = lines[index - 1 : index + 1]
    drop = before.drop_to(line)
    if before.text[-1] in HYPHENS and line.text[0].islower():
        return False
    if abs(line.size / before.size - 1) > 0.12 or drop > 1.2 * usual_spacing:
        return True
    if before.is_row and line.is_row and line.left < before.left + line.size:
        return True
    if line.text[0].islower() and not before.ends_sentence:
        return False
    if before.is_row or line.is_row or BULLET.match(line.text) or _ends_early(lines, index - 1):
        return True
    is_indented = line.left > before.left + 0.7 * line.size and len(group) > 1  # A second line may hang.
    return before.ends_sentence and (drop < 0 or is_indented or bool(ITEM_NUMBER.match(line.text)))


def _ends_early(lines: list[Line], index: int) -> bool:
    """Return whether the next line's first word would easily have fit on this one."""
    line, following = lines[index : index + 2]
    nearby = lines[max(0, index - NEARBY_LINES) : index + NEARBY_LINES + 1]
    margin = max((other.right for other in nearby if other.page == line.page and other.left < line.right), default=0)
    word_chars = 1 if NEEDS_NO_SPACE.match(following.text) else len(following.text.split()[0]) + 1
    word_width = word_chars * (following.right - following.left) / len(following.text)
    raggedness = (0.1 if line.ends_sentence else 0.2) * (margin - line.left)
    return margin - line.right > word_width + raggedness


def _paragraph(lines: list[Line], words: set[str], is_heading: bool) -> Paragraph:
    parts = [_with_ending(line.text, following.text, words) for line, following in pairwise(lines)]
    parts = [_clean(part, line.is_row) for part, line in zip((*parts, lines[-1].text), lines, strict=True)]
    page_starts: dict[int, int] = {}
    offset = 0
    for line, part in zip(lines, parts, strict=True):
        page_starts.setdefault(line.page, offset)
        offset += len(part)
    return Paragraph("".join(parts).strip(), is_heading, tuple((start, page) for page, start in page_starts.items()))


def _with_ending(text: str, following: str, words: set[str]) -> str:
    """Return a line with what joins it to the next: a space, a hyphen or nothing."""
    if text[-1] in HYPHENS and text[-2:-1].isalnum():
        head = re.split(r"\W", text[:-1])[-1]
        tail = re.split(r"\W", following)[0]
        return text[:-1] + ("-" if _is_compound(head, tail, words) else "")
    is_unspaced = NEEDS_NO_SPACE.match(text[-1]) and NEEDS_NO_SPACE.match(following)
    return text if is_unspaced else f"{text} "


def _is_compound(head: str, tail: str, words: set[str]) -> bool:
    """Return whether a hyphen at a line's end belongs to the word, as in "well-known", by the document's own words."""
    if not (head + tail).isalpha() or (tail[:1].isupper() and not head.isupper()):
        return True
    head, tail = head.lower(), tail.lower()
    if head + tail in words:
        return False
    return f"{head}-{tail}" in words or all(len(half) > 3 and half in words for half in (head, tail))


def _clean(text: str, is_row: bool) -> str:
    text = NUMERATOR.sub(r" \1", re.sub("\ufffd+", "\ufffd", text))
    text = text.replace(":\t", ": ") if text.count("\t") == 1 else text
    return text.replace("\t", CELL_SEPARATOR if is_row else " ").replace("\ufffe", "-").replace("\N{SOFT HYPHEN}", "")
