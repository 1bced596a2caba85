"""Read text, Markdown and source code as paragraphs, a line at a time."""

import re
from collections.abc import Iterator
from typing import TextIO

from ..files.charsets import BLOCK_SIZE
from ..files.file_types import CODE_SUFFIXES, MARKDOWN_SUFFIXES
from .paragraph import Paragraph

HEADING = re.compile(r"#{1,6} +(\S.*)")
FENCE = re.compile(r" *`{3,}+[^`]*$")
TABLE_RULE = re.compile(r"(?=.*\|)(?=.*-)[-:| \t]+$")
LIST_NUMBER = re.compile(r"( *)(\d{1,9})(?=[.)] )")
# Code is matched first, since these marks are only text in it.
UNSEEN = re.compile(r"(`[^`]*`+)|<!--.{0,2000}?-->|(?<!~)~~[^\s~][^~]*(?<!\s)~~|<(del|s)>[^<]*</\2>", re.DOTALL)


def text_paragraphs(stream: TextIO, extension: str) -> Iterator[Paragraph]:
    """Yield what lies between blank lines. Outside code, Markdown's headings and its tables' rows stand alone."""
    lines: list[str] = []
    first = number = 1
    size = 0
    header = ""
    for line, is_code in _lines(stream, extension):
        heading = None if is_code else HEADING.match(line)
        is_row = bool(header) and "|" in line and not heading
        header = header if is_row else ""
        if lines and (heading or line.isspace() or size >= BLOCK_SIZE):
            yield Paragraph("".join(lines).rstrip(), line=first)
            lines, size = [], 0
        if heading or is_row:
            yield Paragraph((heading[1] if heading else line).rstrip(), bool(heading), line=number, table_header=header)
        elif not is_code and lines and "|" in lines[-1] and TABLE_RULE.match(line):
            header = re.sub(r"([- ])\1+", r"\1", lines[-1] + line.rstrip())  # Without the padding that aligns it.
            yield Paragraph("".join(lines) + line.rstrip(), line=first)
            lines, size = [], 0
        elif not line.isspace():
            first = first if lines else number
            lines.append(line.rstrip() + "\n" if line.endswith("\n") else line)
            size += len(line)
        number += line.endswith("\n")
    if lines:
        yield Paragraph("".join(lines).rstrip(), line=first)


def _lines(stream: TextIO, extension: str) -> Iterator[tuple[str, bool]]:
    """Yield each line, and whether it is code. Markdown loses what it does not show, and its "1. 1. 1." is counted."""
    is_code, is_fenced = extension in CODE_SUFFIXES, False
    items: dict[str, tuple[str, int]] = {}  # For each indent, the last number as it is written and as it is shown.
    while line := stream.readline(BLOCK_SIZE):
        is_fenced ^= bool(FENCE.match(line))
        if extension in MARKDOWN_SUFFIXES and not is_fenced:
            while line.lstrip(" ").startswith("<!--") and len(line) < 2000 and "-->" not in line:
                if not (more := stream.readline(BLOCK_SIZE)):
                    break
                line += more
            if "<" in line or "~~" in line:
                line = UNSEEN.sub(lambda found: found[1] or "\n" * found[0].count("\n"), line)
            if item := LIST_NUMBER.match(line):
                written, shown = items.get(item[1], ("", 0))
                items = {indent: last for indent, last in items.items() if indent < item[1]}
                items[item[1]] = item[2], shown + 1 if item[2] == written else int(item[2])
                line = f"{item[1]}{items[item[1]][1]}{line[item.end() :]}" if item[2] == written else line
            elif line[:1].strip():
                items = {}
        for each in re.findall(r".*\n|.+", line) if "\n" in line[:-1] else [line] if line else []:
            yield each, is_code or is_fenced
