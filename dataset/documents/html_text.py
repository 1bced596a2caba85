"""Read the text that a browser would show for an HTML page, without its menus. Office and EPUB files come here too."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

from .css import page_styles
from .notation import MATH_TAGS, SCRIPT_TAGS, formula, numeral, script, without_gaps
from .paragraph import CELL_SEPARATOR, Paragraph, Reading, UnreadableDocument
from .tables import Cell, Table

if TYPE_CHECKING:
    from selectolax.lexbor import LexborNode

HEADINGS = {"h1", "h2", "h3", "h4", "h5", "h6"}
BLOCKS = HEADINGS | set(
    """address article aside blockquote caption center dd details div dl dt fieldset figcaption figure footer form
    header hr legend li main ol p pre section summary table td text th tr ul""".split()
)
SPACED = {"button", "input", "mspace", "option", "textarea"}  # Each has space around it.
NOT_TEXT = """annotation, annotation-xml, canvas, datalist, defs, desc, dialog:not([open]), metadata, mphantom,
    nav, noscript, rp, rt, script, style, template, title, .katex-html, [role=navigation],
    [hidden]:not([hidden=until-found], [role=tabpanel]), input:is([type=hidden], [type=password], [type=image])"""
# A reader sees these though CSS hides them: a formula as its picture, and a panel after a click.
SEEN_ANYWAY = "[class*=math]:has(> math), [role=tabpanel], [class*=accordion], [class*=faq], .collapse"
# XHTML may close the first of these in their opening tag, and an HTML parser would take the rest of the page for their
# content. Editors may split one script into several.
NEEDLESS_TAGS = re.compile(
    r"<(?:title|script|style|iframe|textarea|a|span|del|s|su[bp])\b[^<>]*/>|</(su[bp])><\1>", re.IGNORECASE
)
# The parser's time grows with the square of the depth of such tags.
NESTING = re.compile(r"<(/?)(?:article|aside|blockquote|center|div|dl|figure|[ou]l|section|su[bp])\b", re.I)
MAX_DEPTH = 5000
LIST_TYPES = {"a": "lower-alpha", "A": "upper-alpha", "i": "lower-roman", "I": "upper-roman"}


class _Element(NamedTuple):
    node: "LexborNode"
    tag: str  # The one that it is read as.
    attributes: dict[str, str]  # With its CSS properties.

    def integer(self, name: str, default: int) -> int:
        found = re.match(r"\s*-?\d{1,9}", self.attributes.get(name, ""))
        return int(found[0]) if found else default


def html_paragraphs(html: str, reading: Reading, css: str = "") -> list[Paragraph]:
    """Return a page's headings, paragraphs, list items and table rows. If it marks its main part, return only that."""
    from selectolax.lexbor import LexborHTMLParser

    if any(depth > MAX_DEPTH for depth in accumulate(-1 if slash else 1 for slash in NESTING.findall(html))):
        raise UnreadableDocument(reading.path, f"nests its parts more than {MAX_DEPTH:,} deep. Save it as plain text")
    page = LexborHTMLParser(NEEDLESS_TAGS.sub("", html))
    root = page.css_first("main:not([hidden])") or page.body
    styles = page_styles(page, css, reading)
    for node in page.css(SEEN_ANYWAY):
        styles.get(node.mem_id, {}).pop("display", None)
    styles |= {node.mem_id: {"display": "none"} for node in page.css(NOT_TEXT)}
    writer = _ParagraphWriter(styles, reading)
    if root:
        styles.pop(root.mem_id, None)  # A page may hide all of itself until its scripts have run.
        writer.write(root)
    return writer.paragraphs


def _element(node: "LexborNode", style: dict[str, str]) -> _Element:
    tag = node.tag or ""
    if tag not in BLOCKS:  # In a table's cell, `vertical-align` means something else.
        tag = {"super": "sup", "sub": "sub"}.get(style.get("vertical-align", ""), tag)
    if tag == "sup" and any("#" in (a.attributes.get("href") or "") for a in (node.parent, *node.css("a")) if a):
        tag = "mark-of-note"
    return _Element(node, tag, {name: value or "" for name, value in node.attributes.items()} | style)


def _content(element: _Element) -> "list[LexborNode | str]":
    """Return what is read inside an element. One that is struck out still takes up its column or its number."""
    node, tag, attributes = element
    is_struck = node.tag in ("del", "s", "strike") or "line-through" in attributes.get("text-decoration", "")
    if is_struck or attributes.get("visibility") in ("hidden", "collapse"):
        return []
    if tag == "a" and attributes.get("href", "").startswith("#") and node.text().strip(" \n\ufe0e") in "¶↑↩#":
        return []  # It is a heading's permanent link, or the way back from a footnote.
    if tag == "select":
        return [*(node.css("option[selected]") or node.css("option")[:1])]
    if tag == "input" and attributes.get("type", "").lower() in ("checkbox", "radio"):
        return ["☒" if "checked" in attributes else "☐"]
    return [attributes.get("value", "")] if tag == "input" else list(node.iter(include_text=True))


class _ParagraphWriter:
    """Collects text into paragraphs. A table's row is one paragraph, whatever blocks its cells hold."""

    def __init__(self, styles: dict[int, dict[str, str]], reading: Reading) -> None:
        self.paragraphs: list[Paragraph] = []
        self._styles = styles
        self._reading = reading
        self._pieces: list[list[str]] = [[]]  # Those of the paragraph, then of each open cell or part of a formula.
        self._open: Counter[str] = Counter()
        self._tables: list[Table] = []
        self._next_numbers: dict[int, int] = {}  # By each list's `mem_id`.
        self._marker = ""  # A list item's, until the item has some text.

    def write(self, root: "LexborNode") -> None:
        """Walk the page. It may nest too deeply for recursion, so an element pauses while its content is read."""
        stack: list[Iterator[LexborNode | str]] = [iter([root])]
        while stack:
            node = next(stack[-1], None)
            if node is None:
                stack.pop()
            elif isinstance(node, str) or node.is_text_node:
                text = node if isinstance(node, str) else node.text_content or ""
                self._add(text if self._open["pre"] else re.sub(r"\s+", " ", text))
            elif node.is_element_node and (style := self._styles.get(node.mem_id, {})).get("display") != "none":
                stack.append(self._read(_element(node, style)))
        self._break()

    def _read(self, element: _Element) -> Iterator["LexborNode | str"]:
        tag = element.tag
        if tag in BLOCKS:
            self._break()
        self._open[tag] += 1
        if tag == "br":
            self._add("\n")
        elif tag in ("iframe", "frame", "object", "embed"):
            self._reading.note("the pages and files that are embedded in it are not read")
        elif tag in SCRIPT_TAGS or tag in MATH_TAGS:
            if self._marker:  # It goes before the formula, and not inside.
                self._pieces[-1].append(self._marker)
                self._marker = ""
            self._pieces.append([])
            yield from _content(element)
            pieces = self._pieces.pop()
            self._add(formula(tag, pieces, element.attributes) if tag in MATH_TAGS else script(tag, "".join(pieces)))
        elif tag == "li":
            self._marker = self._marker.removeprefix("- ") + self._next_marker(element)
            yield from _content(element)
            self._marker = ""
        elif tag == "table":
            self._tables.append(Table(self._reading))
            yield from _content(element)
            self._tables.pop()
        elif tag in ("tr", "td", "th", "thead", "tbody", "tfoot") and self._tables:
            yield from self._table_part(element, self._tables[-1])
        else:
            yield from [" ", *_content(element), " "] if tag in SPACED else _content(element)
        if tag in BLOCKS:
            self._break()
        self._open[tag] -= 1

    def _next_marker(self, item: _Element) -> str:
        if not item.node.parent or item.node.parent.tag != "ol":
            return "- "
        parent = _element(item.node.parent, self._styles.get(item.node.parent.mem_id, {}))
        settings = parent.attributes | item.attributes
        key, is_reversed = parent.node.mem_id, "reversed" in settings
        if key not in self._next_numbers:
            length = sum(child.tag == "li" for child in parent.node.iter())
            self._next_numbers[key] = parent.integer("start", length if is_reversed else 1)
        number = item.integer("value", self._next_numbers[key])
        self._next_numbers[key] = number - 1 if is_reversed else number + 1
        style = settings.get("list-style") or LIST_TYPES.get(settings.get("type", ""), "")
        return "- " if re.search("^none|disc|circle|square", style) else f"{numeral(number, style)}. "

    def _table_part(self, element: _Element, table: Table) -> Iterator["LexborNode | str"]:
        if element.tag == "tr":
            # In old sites and in emails, a row may hold whole parts of the page, and not data.
            tags = [child.tag for child in element.node.iter()]
            parts = "h1, h2, h3" if table.header and len(tags) > 1 else "h1, h2, h3, table, pre, p + p + p"
            table.is_layout = "th" not in tags and element.node.css_first(parts) is not None
            yield from _content(element)
            if (row := table.end_row()).text and len(self._pieces) == 1:
                self.paragraphs.append(row)
            elif row.text:  # A table in a cell must not seem to add columns.
                self._add(row.text.replace(CELL_SEPARATOR, ", ") + "; ")
        elif element.tag in ("td", "th") and not table.is_layout:
            self._pieces.append([])
            yield from _content(element)
            text = " ".join(without_gaps("".join(self._pieces.pop())).split())
            is_header = element.tag == "th" or self._open["thead"] > 0
            rows = element.integer("rowspan", 1) or 10**9  # Zero means all that are left.
            table.cells.append(Cell(text, element.integer("colspan", 1), rows, is_header))
        else:
            yield from _content(element)
            table.spans.clear()

    def _add(self, text: str) -> None:
        if self._marker and text.strip():
            text, self._marker = self._marker + text, ""
        self._pieces[-1].append(text)

    def _break(self) -> None:
        if len(self._pieces) > 1:
            self._add(" ")
        elif self._pieces[0]:
            text, self._pieces = without_gaps("".join(self._pieces[0])), [[]]
            if self._open["pre"]:
                text = text.strip("\n").rstrip()
            else:
                text = "\n".join(" ".join(line.split()) for line in text.split("\n")).strip()
            if text:
                self.paragraphs.append(Paragraph(text, is_heading=any(self._open[tag] for tag in HEADINGS)))
