"""Find a PDF's page numbers and running headers. Anything else that differs from page to page is text."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise

from ..notation import numeral
from .lines import Line

MIN_REPEATS = 3
ROMAN = {numeral(number, "roman"): number for number in range(1, 40)}
NUMBER = r"(\d{1,3}|[ivx]+)(?: ?(?:/|of|von|de|sur) ?\d{1,4})?"
PAGE_NUMBER = re.compile(
    rf"(?:\b(?:page|pg?\.|sheet(?= \d+ of)|seite|p[aá]g(?:ina|\.)|стр\.)|第) ?{NUMBER}(?: ?[页頁]|\b)"  # Named.
    rf"|(?:^|(?<![:#.])(?<!no)(?<!number)(?:\t| [|·•] ))[-–—\[ ]*{NUMBER}[-–—\] ]*$"  # Apart at the line's end.
    rf"|^{NUMBER}(?=\t| [|·•] )",  # Apart at the start.
    re.IGNORECASE,
)
ANY_NUMBER = re.compile(rf"^{NUMBER} | {NUMBER}$")


def split_margins(pages: list[list[Line]], body_size: float) -> tuple[list[Line], list[Line]]:
    """Return the lines of the body, and the first of each running header or footer, without its page number."""
    outer = dict.fromkeys(line for lines in pages for line in _outer_lines(lines) if line.size < 1.1 * body_size)
    inner = [line for lines in pages for line in lines if line not in outer]
    margins = _repeated(list(outer), len(pages)) | _numbered(list(outer), inner, len(pages))
    firsts = {margins[line]: line for line in reversed(outer) if margins.get(line)}
    body = [line for lines in pages for line in lines if line not in margins]
    return body, [line._replace(text=text) for text, line in reversed(firsts.items())]


def _outer_lines(lines: list[Line]) -> Iterator[Line]:
    """Yield a page's highest and lowest line, if they stand apart from the rest and no colon leads up to them."""
    ordered = sorted(lines, key=lambda line: -line.baseline)
    for outer, inner in [(ordered[0], ordered[1]), (ordered[-1], ordered[-2])] if len(lines) > 1 else []:
        drop = inner.drop_to(outer)
        is_announced = inner.text.endswith((":", "：")) and 0 < drop < 5 and abs(inner.left - outer.left) < outer.size
        if abs(drop) > 1.8 and not is_announced:
            yield outer


def _repeated(outer: list[Line], page_count: int) -> dict[Line, str]:
    """Return the lines that many pages have, at a height where no page but the first has anything else."""
    repeats = Counter(line.text for line in outer)
    texts_at = defaultdict(set)
    for line in outer:
        if line.page > 1:
            texts_at[round(line.baseline)].add(line.text)
    varying = {text for texts in texts_at.values() if len(texts) > 1 for text in texts}
    least = max(MIN_REPEATS, page_count / 3)
    return {line: line.text for line in outer if repeats[line.text] >= least and line.text not in varying}


def _numbered(outer: list[Line], inner: list[Line], page_count: int) -> dict[Line, str]:
    """Return the lines whose numbers count with the pages, each with its other text.

    "Tales 3" looks like "Invoice 3", so such a number is the page's only if a sentence runs on past one of its series.
    """
    mid_sentence = {first.page for last, first in pairwise(inner) if last.page < first.page and last.runs_into(first)}
    series: defaultdict[tuple[int, str], dict[Line, str]] = defaultdict(dict)
    for line in outer:
        is_entry = re.fullmatch(r"\D+\t\d+", line.text) and not line.is_wide  # It is a label with its value close by.
        if not is_entry and (match := PAGE_NUMBER.search(line.text) or ANY_NUMBER.search(line.text)):
            number = next(filter(None, match.groups())).lower()
            offset = (int(number) if number.isdigit() else ROMAN.get(number, 0)) - line.page
            text = (line.text[: match.start()] + line.text[match.end() :]).strip(" \t,|·•-–—")
            series[offset, text if match.re is ANY_NUMBER else ""][line] = text
    margins: dict[Line, str] = {}
    for (offset, title), texts in series.items():
        is_long = len(texts) >= max(2, min(MIN_REPEATS, page_count))
        if (is_long and any(line.page in mid_sentence for line in texts)) or (not title and (is_long or offset == 0)):
            margins |= texts
    return margins
