"""Join a PDF's lines into paragraphs. A PDF stores only where its letters are, so their layout has to tell."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from .paragraph import UNSPACED, Paragraph

SENTENCE_END = re.compile(r"""[.!?:。！？：]["'”’)\]」]*$""")
LIST_ITEM = re.compile(r"[•◦▪●■‣\ufffd]|[-–*] |\(?\d{1,2}[.)] ")
PAGE_NUMBER = re.compile(r"[-–— ]*(page )?\d{1,4}( ?(/|of) ?\d{1,4})?[-–— ]*", re.IGNORECASE)
NEEDS_NO_SPACE = re.compile(f"[{UNSPACED}\u3000-\u303f\uff00-\uff60]")
LIGATURE = re.compile("[\ufb00-\ufb06]")
HYPHENS = "-\ufffe\N{SOFT HYPHEN}"
MAX_HEADING_CHARS = 150
MIN_REPEATS = 3
NEARBY_LINES = 3  # This many lines on each side show where a column's right margin is.


class Line(NamedTuple):
    text: str
    page: int
    left: float
    right: float
    baseline: float  # It is measured upward.
    size: float  # The font's size.
    is_table_row: bool = False


def join_lines(pages: list[list[Line]]) -> list[Paragraph]:
    """Return the paragraphs, without page numbers and running headers. One may go on in the next column or page."""
    sizes: Counter[float] = Counter()
    for line in (line for lines in pages for line in lines):
        sizes[round(line.size, 1)] += len(line.text)
    if not sizes:
        return []
    body_size = sizes.most_common(1)[0][0]
    lines = _without_margins(pages, body_size)
    spacings = Counter(round(_drop(*pair), 1) for pair in pairwise(lines) if 0.8 < _drop(*pair) < 3)
    usual_spacing = spacings.most_common(1)[0][0] if spacings else 1.2
    words = set(re.findall(r"\w+(?:-\w+)*", " ".join(_whole_words(lines)).lower()))
    starts = [index for index in range(len(lines)) if not index or _begins_paragraph(lines, index, usual_spacing)]
    paragraphs = [_paragraph(lines[start:end], words, body_size) for start, end in pairwise([*starts, len(lines)])]
    return [paragraph for paragraph in paragraphs if paragraph.text]


def _drop(above: Line, below: Line) -> float:
    """Return how far down the second line is, in font sizes. It is negative where a new column or page begins."""
    return (above.baseline - below.baseline) / below.size if above.page == below.page else -1


def _without_margins(pages: list[list[Line]], body_size: float) -> list[Line]:
    """Return all lines, but for page numbers and what many pages repeat above or below their text."""
    outer = [line for lines in pages for line in _outer_lines(lines) if line.size < 1.1 * body_size]
    repeats = Counter(line.text for line in outer)
    numbered = Counter(form for line in outer for form in _numbered_forms(line))
    margins = {
        line
        for line in outer
        if PAGE_NUMBER.fullmatch(line.text)
        or repeats[line.text] >= max(MIN_REPEATS, len(pages) / 3)
        or any(numbered[form] >= MIN_REPEATS for form in _numbered_forms(line))  # Each chapter may have its own.
    }
    return [line for lines in pages for line in lines if line not in margins]


def _outer_lines(lines: list[Line]) -> Iterator[Line]:
    """Yield a page's highest and lowest line, if they stand apart from the rest."""
    ordered = sorted(lines, key=lambda line: line.baseline)
    for outer, inner in (ordered[:2], ordered[:-3:-1]) if len(lines) > 1 else ():
        if abs(outer.baseline - inner.baseline) > 1.8 * outer.size:
            yield outer


def _numbered_forms(line: Line) -> set[str]:
    """Return a line's text with each of its numbers in turn counted from the page's, so that page numbers agree."""
    text = line.text
    numbers = re.finditer(r"\d{1,4}", text)
    return {f"{text[: each.start()]}{int(each[0]) - line.page:+}{text[each.end() :]}" for each in numbers}


def _begins_paragraph(lines: list[Line], index: int, usual_spacing: float) -> bool:
    before, line = lines[index - 1 : index + 1]
    ends_sentence = bool(SENTENCE_END.search(before.text))
    drop = _drop(before, line)
    if before.text[-1] in HYPHENS and line.text[0].islower():
        return False
    if abs(line.size / before.size - 1) > 0.12 or drop > 1.2 * usual_spacing:
        return True
    if line.text[0].islower() and not ends_sentence:
        return False
    if before.is_table_row or line.is_table_row:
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


def _paragraph(lines: list[Line], words: set[str], body_size: float) -> Paragraph:
    parts = [_with_ending(line.text, following.text, words) for line, following in pairwise(lines)]
    parts = [_clean(part) for part in (*parts, lines[-1].text)]
    page_starts: dict[int, int] = {}
    offset = 0
    for line, part in zip(lines, parts, strict=True):
        page_starts.setdefault(line.page, offset)
        offset += len(part)
    is_heading = lines[0].size > 1.12 * body_size and offset <= MAX_HEADING_CHARS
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


def _clean(text: str) -> str:
    text = text.replace("\ufffe", "-").replace("\N{SOFT HYPHEN}", "").replace("\ufffd", "")
    return LIGATURE.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
