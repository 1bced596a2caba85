"""Read the text that a browser would show for an HTML page, without its menus. Word and EPUB files come here too."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .paragraph import CELL_SEPARATOR, Paragraph

if TYPE_CHECKING:
    from selectolax.lexbor import LexborNode

HEADINGS = {"h1", "h2", "h3", "h4", "h5", "h6"}
BLOCKS = HEADINGS | set(
    """address article aside blockquote caption center dd details div dl dt fieldset figcaption figure footer form
    header hr li main ol p pre section summary table tr ul""".split()
)
NOT_TEXT = set("annotation button canvas iframe nav noscript object rp rt script select style svg template".split())
HIDDEN_STYLE = re.compile(r"display\s*:\s*none|visibility\s*:\s*hidden", re.IGNORECASE)
# XHTML may close these in their opening tag. An HTML parser would take the rest of the page for their content.
SELF_CLOSED = re.compile(r"<(?:title|script|style|iframe|textarea)\b[^<>]*/>", re.IGNORECASE)


def html_paragraphs(html: str) -> list[Paragraph]:
    """Return a page's headings, paragraphs, list items and table rows. If it marks its main part, return only that."""
    from selectolax.lexbor import LexborHTMLParser

    page = LexborHTMLParser(SELF_CLOSED.sub("", html))
    root = page.css_first("main:not([hidden])") or page.body
    writer = _ParagraphWriter()
    for event, value in _walk(root) if root else ():
        if event == "text":
            writer.add_text(value)
        elif event == "open":
            writer.open(value)
        else:
            writer.close(value)
    writer.end_paragraph()
    return writer.paragraphs


def _walk(root: "LexborNode") -> Iterator[tuple[str, str]]:
    """Yield each visible text, and the opening and closing of each tag. Pages nest too deeply for recursion."""
    stack: list[LexborNode | str] = [root]
    while stack:
        node = stack.pop()
        if isinstance(node, str):
            yield "close", node
        elif node.is_text_node:
            yield "text", node.text_content or ""
        elif node.is_element_node and node.tag and _is_shown(node):
            tag = "div" if node.tag == "tr" and _is_layout_row(node) else node.tag
            yield "open", tag
            stack += [tag, *reversed(list(node.iter(include_text=True)))]


def _is_shown(node: "LexborNode") -> bool:
    attributes = node.attributes
    if node.tag in NOT_TEXT or "hidden" in attributes or attributes.get("role") == "navigation":
        return False
    if node.tag == "a" and (attributes.get("href") or "").startswith("#") and node.text().strip() in "¶↑↩#":
        return False  # It is a heading's permanent link, or the way back from a footnote.
    return not HIDDEN_STYLE.search(attributes.get("style") or "")


def _is_layout_row(row: "LexborNode") -> bool:
    """Return whether a table's row holds whole parts of the page, as in old sites and emails, and not data."""
    return row.css_first("table, h1, h2, h3, p + p + p") is not None


class _ParagraphWriter:
    """Collects text into paragraphs. A table's row is one paragraph, whatever blocks its cells hold."""

    def __init__(self) -> None:
        self.paragraphs: list[Paragraph] = []
        self._pieces: list[str] = []
        self._blocks: list[str] = []  # The open tags that change how text is read: headings, pre and tr.
        self._cells = 0  # The number that the current row has had so far.
        self._bullet = ""

    def add_text(self, text: str) -> None:
        self._pieces.append(text if "pre" in self._blocks else re.sub(r"\s+", " ", text))

    def open(self, tag: str) -> None:
        if tag == "br":
            self._pieces.append("\n")
        elif tag in ("td", "th") and "tr" in self._blocks:
            self._pieces.append(CELL_SEPARATOR if self._cells else "")
            self._cells += 1
        elif tag in ("td", "th", *BLOCKS):
            self._break()
        if tag == "li":
            self._bullet = "- "
        if tag in ("tr", "pre", *HEADINGS):
            self._blocks.append(tag)

    def close(self, tag: str) -> None:
        if tag == "tr":
            self.end_paragraph()
            self._cells = 0
        elif tag in BLOCKS:
            self._break()
        if tag == "li":
            self._bullet = ""
        if self._blocks[-1:] == [tag]:
            self._blocks.pop()

    def _break(self) -> None:
        if "tr" in self._blocks:
            self._pieces.append(" ")
        else:
            self.end_paragraph()

    def end_paragraph(self) -> None:
        text = "".join(self._pieces).replace("\N{SOFT HYPHEN}", "")
        self._pieces = []
        if self._blocks[-1:] == ["pre"]:
            text = text.strip("\n").rstrip()
        else:
            text = "\n".join(" ".join(line.split()) for line in text.split("\n")).strip()
        if text.strip(CELL_SEPARATOR):
            self.paragraphs.append(Paragraph(self._bullet + text, is_heading=not HEADINGS.isdisjoint(self._blocks)))
            self._bullet = ""
