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
# Code is matched first, since these marks are only text in it.
UNSEEN = re.compile(r"(`[^`]*`+)|<!--(?:(?!<!--).)*?-->|(?<!~)~~[^\s~][^~]*(?<!\s)~~|<(del|s)>[^<]*</\2>")


def text_paragraphs(stream: TextIO, extension: str) -> Iterator[Paragraph]:
    """Yield what lies between blank lines. Outside code, Markdown's headings and its tables' rows stand alone."""
    lines: list[str] = []
    first = number = 1  # The numbers of the paragraph's first line, and of the current one.
    size = 0
    header = ""  # That of the current table.
    for line, is_code in _lines(stream, extension):
        heading = None if is_code else HEADING.match(line)
        if heading or "|" not in line:
            header = ""
        if lines and (heading or line.isspace() or size >= BLOCK_SIZE):
            yield Paragraph("".join(lines).rstrip(), line=first)
            lines, size = [], 0
        if heading:
            yield Paragraph(heading[1].rstrip(), is_heading=True, line=number)
        elif header:
            yield Paragraph(line.rstrip(), line=number, table_header=header)
        elif not is_code and lines and "|" in lines[-1] and TABLE_RULE.match(line):
            header = re.sub(r"([- ])\1+", r"\1", lines[-1] + line.rstrip())  # Without the padding that aligns it.
            yield Paragraph("".join(lines) + line.rstrip(), line=first)
            lines, size = [], 0
        elif not line.isspace():
            first = first if lines else number
            lines.append(line.rstrip() + "\n" if line.endswith("\n") else line)
            size += len(line)
        number += line.count("\n")
    if lines:
        yield Paragraph("".join(lines).rstrip(), line=first)


def _lines(stream: TextIO, extension: str) -> Iterator[tuple[str, bool]]:
    """Yield each line, and whether it is code. Markdown loses its comments and what is struck out."""
    is_fenced = is_comment = False
    while line := stream.readline(BLOCK_SIZE):
        if FENCE.match(line) and not is_comment:
            is_fenced = not is_fenced
        if extension in MARKDOWN_SUFFIXES and not is_fenced:
            if is_comment or line.lstrip(" ").startswith("<!--"):
                is_comment = "-->" not in line
                line = line.partition("-->")[2] or "\n"
            line = UNSEEN.sub(r"\1", line)
        yield line, is_fenced or extension in CODE_SUFFIXES
