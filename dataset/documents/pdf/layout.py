"""Join a PDF's lines into paragraphs. A PDF stores only where its letters are, so their layout has to tell."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

from ..paragraph import CELL_SEPARATOR, UNSPACED, Paragraph

SENTENCE_END = re.compile(r"""[.!?:。！？：]["'”’)\]」]*$""")
LIST_ITEM = re.compile(r"[•◦▪●■‣\ufffd] ?|[-–*] |\(?\d{1,2}[.)] ")
# A page's number follows a word for "page", or stands apart at either end of its line. "Invoice 3" is neither.
PAGE_NUMBER = re.compile(
    r"(?:(?:\b(?:page|pg?\.|sheet(?= \d+ of)|seite|p[aá]g(?:ina|\.)|стр\.)|第) ?(?P<named>\d{1,4})"
    r"|(?:^|(?<![:#.])(?<!no)(?<!number)(?:\t| [|·•] ))[-–—\[ ]*(?P<last>\d{1,3})(?=( ?(/|of) ?\d{1,3})?[-–—\] ]*$)"
    r"|^(?P<first>\d{1,3})(?=\t| [|·•] ))( ?(/|of|von|de|sur) ?\d{1,4})?( ?[页頁]|[-–—\] ]*$)?",
    re.IGNORECASE,
)
NEEDS_NO_SPACE = re.compile(f"[{UNSPACED}\u3000-\u303f\uff00-\uff60]")
NUMERATOR = re.compile(r"\^(\d+\N{FRACTION SLASH})")  # It is raised, but is no power.
LABEL = re.compile(r"[^.]*[:：]")
FIGURE = re.compile(r"^[\W\d]+$|: ?\W? ?\d")  # However large, it would be a false heading for the pages after it.
HYPHENS = "-\ufffe\N{SOFT HYPHEN}"
MAX_HEADING_CHARS = 150
MIN_REPEATS = 3
MIN_GAP = 0.85  # In font sizes. A narrower gap is a space between words.
NARROW_COLUMN = 15  # Its width, in font sizes.
NEARBY_LINES = 3  # This many lines on each side show where a column's right margin is.


class Line(NamedTuple):
    text: str  # It has a tab at each wide gap.
    page: int
    left: float
    right: float
    baseline: float  # It is measured upward.
    size: float  # The font's size.
    is_row: bool = False  # It is a row of a table or of a form.


def join_lines(pages: list[list[Line]]) -> list[Paragraph]:
    """Return the paragraphs, with no page numbers and each running header once. One may go on in the next page."""
    sizes: Counter[float] = Counter()
    for line in (line for lines in pages for line in lines):
        sizes[round(line.size, 1)] += len(line.text)
    if not sizes:
        return []
    body_size = sizes.most_common(1)[0][0]
    lines, running = _split_margins(pages, body_size)
    spacings = Counter(round(_drop(*pair), 1) for pair in pairwise(lines) if 0.8 < _drop(*pair) < 3)
    usual_spacing = spacings.most_common(1)[0][0] if spacings else 1.2
    words = set(re.findall(r"\w+(?:-\w+)*", " ".join(_whole_words(lines)).lower()))
    groups: list[list[Line]] = []
    for index, line in enumerate(lines):
        if not index or _begins_paragraph(lines, index, usual_spacing) or _ends_with_page(groups[-1], line):
            groups.append([])
        groups[-1].append(line)
    page_ends = {line.page: line for line in lines}  # A heading has text below it.
    paragraphs = [
        _paragraph(group, words, group[0].size > 1.12 * body_size and group[-1] != page_ends.get(group[0].page))
        for group in sorted([[line] for line in running] + groups, key=lambda group: group[0].page)
    ]
    return list(_with_table_headers([paragraph for paragraph in paragraphs if paragraph.text]))


def _with_table_headers(paragraphs: list[Paragraph]) -> Iterator[Paragraph]:
    """Give a table's rows its first one as their header, if that has words in every cell and no row is wider."""
    for is_table, group in groupby(paragraphs, lambda paragraph: CELL_SEPARATOR in paragraph.text):
        first, *rest = group
        cells = first.text.split(CELL_SEPARATOR)
        is_widest = all(row.text.count(CELL_SEPARATOR) < len(cells) for row in rest)
        header = first.text if is_table and is_widest and not any(map(FIGURE.search, cells)) else ""
        yield from (first, *(row._replace(table_header=header) for row in rest))


def _drop(above: Line, below: Line) -> float:
    """Return how far down the second line is, in font sizes. It is negative where a new column or page begins."""
    return (above.baseline - below.baseline) / below.size if above.page == below.page else -1


def _split_margins(pages: list[list[Line]], body_size: float) -> tuple[list[Line], list[Line]]:
    """Return the lines of the body, and the first of each running header or footer, without its page number."""
    outer = [line for lines in pages for line in _outer_lines(lines) if line.size < 1.1 * body_size]
    numbers = [(line, match) for line in outer if not _is_entry(line) for match in PAGE_NUMBER.finditer(line.text)]
    offsets = Counter(_offset(*each) for each in numbers)
    margins = {
        line: (line.text[: match.start()] + line.text[match.end() :]).strip(" \t,|·•-–—")
        for line, match in numbers
        if not _offset(line, match) or offsets[_offset(line, match)] >= max(2, min(MIN_REPEATS, len(pages)))
    }
    repeats = Counter(line.text for line in outer)
    texts_at = defaultdict(set)
    for line in (line for line in outer if line.page > 1):  # The first page often has a header of its own.
        texts_at[round(line.baseline)].add(line.text)
    varying = {text for texts in texts_at.values() if len(texts) > 1 for text in texts}
    for line in outer:
        if repeats[line.text] >= max(MIN_REPEATS, len(pages) / 3) and line.text not in varying:
            margins.setdefault(line, line.text)
    firsts = {margins[line]: line for line in reversed(outer) if margins.get(line)}
    body = [line for lines in pages for line in lines if line not in margins]
    return body, [line._replace(text=text) for text, line in reversed(firsts.items())]


def _outer_lines(lines: list[Line]) -> Iterator[Line]:
    """Yield a page's highest and lowest line, if they stand apart from the rest and no colon leads up to them."""
    ordered = sorted(lines, key=lambda line: -line.baseline)
    for outer, inner in (ordered[:2], ordered[:-3:-1]) if len(lines) > 1 else ():
        drop = _drop(inner, outer)
        is_announced = inner.text.endswith((":", "：")) and 0 < drop < 5 and abs(inner.left - outer.left) < outer.size
        if abs(drop) > 1.8 and not is_announced:
            yield outer


def _is_entry(line: Line) -> bool:
    """Return whether a line is a label with its number close by. A page's number is far from the header's start."""
    return bool(re.fullmatch(r"\D+\t\d+", line.text)) and line.right - line.left < NARROW_COLUMN * line.size


def _offset(line: Line, number: re.Match[str]) -> int:
    """Return how far a number is ahead of its page's place in the file. Page numbers agree in that."""
    return int(number["named"] or number["last"] or number["first"]) - line.page


def _ends_with_page(group: list[Line], following: Line) -> bool:
    """Return whether a paragraph ends where its page does. Only running prose goes on, and not a total or a name."""
    last = group[-1]
    if last.page == following.page or last.text[-1] in HYPHENS:
        return False
    width = (last.right - last.left) / last.size
    if following.text[0].islower():
        return len(group) == 1 and width < NARROW_COLUMN
    is_prose = width >= NARROW_COLUMN if len(group) > 1 else width >= 2 * NARROW_COLUMN and not LABEL.match(last.text)
    return not is_prose or bool(LABEL.match(following.text))


def _begins_paragraph(lines: list[Line], index: int, usual_spacing: float) -> bool:
    before, line = lines[index - 1 : index + 1]
    ends_sentence = bool(SENTENCE_END.search(before.text))
    drop = _drop(before, line)
    if before.text[-1] in HYPHENS and line.text[0].islower():
        return False
    if abs(line.size / before.size - 1) > 0.12 or drop > 1.2 * usual_spacing:
        return True
    if before.is_row and line.is_row and line.left < before.left + line.size:
        return True
    if line.text[0].islower() and not ends_sentence:
        return False
    if before.is_row or line.is_row:
        return True
    if LIST_ITEM.match(line.text) and (ends_sentence or not line.text[0].isdigit()):
        return True
    is_indented = line.left > before.left + 0.7 * line.size
    return (ends_sentence and (drop < 0 or is_indented)) or _ends_early(lines, index - 1, ends_sentence)


def _ends_early(lines: list[Line], index: int, ends_sentence: bool) -> bool:
    """Return whether the next line's first word would easily have fit on this one."""
    line, following = lines[index : index + 2]
    nearby = lines[max(0, index - NEARBY_LINES) : index + NEARBY_LINES + 1]
    margin = max(other.right for other in nearby if other.left < line.right or other is line)
    word_chars = 1 if NEEDS_NO_SPACE.match(following.text) else len(following.text.split()[0]) + 1
    word_width = word_chars * (following.right - following.left) / len(following.text)
    raggedness = (0.1 if ends_sentence else 0.2) * (margin - line.left)
    return margin - line.right > word_width + raggedness


def _whole_words(lines: list[Line]) -> Iterator[str]:
    """Yield each line without the halves of words that are broken across lines."""
    begins_broken = False
    for line in lines:
        ends_broken = line.text[-1] in HYPHENS
        words = line.text.split()
        yield " ".join(words[begins_broken : len(words) - ends_broken])
        begins_broken = ends_broken


def _paragraph(lines: list[Line], words: set[str], is_large: bool) -> Paragraph:
    parts = [_with_ending(line.text, following.text, words) for line, following in pairwise(lines)]
    parts = [_clean(part, line.is_row) for part, line in zip((*parts, lines[-1].text), lines, strict=True)]
    page_starts: dict[int, int] = {}
    offset = 0
    for line, part in zip(lines, parts, strict=True):
        page_starts.setdefault(line.page, offset)
        offset += len(part)
    is_heading = is_large and offset <= MAX_HEADING_CHARS and not FIGURE.search(parts[0])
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
