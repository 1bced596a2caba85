"""Read a Word document as Word shows it, with its tracked changes accepted."""

import re
from collections import Counter
from dataclasses import dataclass
from html import escape
from xml.etree.ElementTree import Element, tostring

from ..archives import Archive
from ..html_text import html_paragraphs
from ..notation import numeral
from ..paragraph import Paragraph
from .reader import OfficeReader, attribute, is_on, setting
from .word_styles import Numbering, Styles

PAGE_NUMBER = re.compile(r"(?:\W|\d|page|of)*", re.IGNORECASE)
SCRIPTS = {"superscript": "<sup>{}</sup>", "subscript": "<sub>{}</sub>"}
BODY_TEXT = 9  # The outline level of a paragraph that is no heading.


@dataclass
class _Cell:
    html: str
    columns: int
    rows: int = 1


class WordReader(OfficeReader):
    def __init__(self, archive: Archive) -> None:
        super().__init__(archive, root_tag="document")
        self._styles = Styles(self._linked("styles"))
        self._numbering = Numbering(self._linked("numbering"), self._styles, self.note)
        notes = [*self._linked("footnotes"), *self._linked("endnotes")]
        self._notes = {(note.tag, note.get("id")): note for note in notes}
        self._note_counts: Counter[str] = Counter()
        self._style = ""  # The current paragraph's.
        self._following: list[str] = []  # Its text boxes and notes.

    def paragraphs(self) -> list[Paragraph]:
        """Return the pages' headers, the body and the footers. A note follows the paragraph that refers to it."""
        body = html_paragraphs(self.inside(self.root), self.archive.reading)
        return [*self._margin_text("header"), *body, *self._margin_text("footer")]

    def html(self, element: Element) -> str:
        match element.tag:
            case "p":
                return self._paragraph(element)
            case "r":
                return self._run(element)
            case "tbl":
                return self._table(element)
            case "txbxContent" | "relIds":
                self._following.append(super().html(element))
                return ""
            case "anchor" | "inline" if is_on(attribute(element, "docPr", "hidden")):
                return ""
            case "sym":
                return self.text(chr(int(element.attrib["char"], 16) | 0xF000), element.get("font", ""))
            case "footnoteReference" | "endnoteReference":
                return self._reference(element)
            case "checkBox":
                return "☒" if is_on(setting(element, "checked", setting(element, "default"))) else "☐"
        return super().html(element)

    def _linked(self, kind: str) -> Element:
        return self.archive.xml(name) if (name := self.main_links.get(kind, "")) in self.archive else Element(kind)

    def _margin_text(self, kind: str) -> list[Paragraph]:
        """Return the text of the headers or footers that are shown. Word keeps those that are switched off, too."""
        shown = {
            "first": any(is_on(setting(section, "titlePg")) for section in self.root.iter("sectPr")),
            "even": is_on(setting(self._linked("settings"), "evenAndOddHeaders")),
        }
        references = [each for each in self.root.iter(f"{kind}Reference") if shown.get(each.get("type", ""), True)]
        texts = []
        for name in dict.fromkeys(self.main_links[reference.attrib["r:id"]] for reference in references):
            part = self.open_part(name)
            is_numbered = b"PAGE" in tostring(part)
            lines = html_paragraphs(self.inside(part), self.archive.reading)
            texts += [line.text for line in lines if not (is_numbered and PAGE_NUMBER.fullmatch(line.text))]
        return [Paragraph(text) for text in dict.fromkeys(texts)]

    def _paragraph(self, paragraph: Element) -> str:
        outer = self._style, self._following
        self._style, self._following = setting(paragraph, "pPr/pStyle", self._styles.default), []
        settings = self._styles.of_paragraph(paragraph, self._style)
        mark = self._styles.of_run(paragraph.find("pPr/rPr"), self._style)
        is_removed = "del" in mark or "moveFrom" in mark or is_on(mark.get("vanish"))
        text = self.inside(paragraph)
        label = "" if is_removed and not text else self._numbering.next_label(settings, self._style)
        if not text and (label == "- " or paragraph.find(".//t") is not None):
            label = ""  # A number alone is kept, as in a table's first column, unless its text was struck out.
        tag = "h1" if int(settings.get("outlineLvl", BODY_TEXT)) < BODY_TEXT else "p"
        html = f"<{tag}>{escape(label)}{text}</{tag}>" if label or text else ""
        html += "".join(self._following)
        self._style, self._following = outer
        return html

    def _run(self, run: Element) -> str:
        settings = self._styles.of_run(run.find("rPr[last()]"), self._style)  # In an equation, a run has two.
        if any(is_on(settings.get(name)) for name in ("vanish", "strike", "dstrike")):
            return ""
        font = settings.get("rFonts", "")
        html = "".join(self.text(child.text or "", font) if child.tag == "t" else self.html(child) for child in run)
        return SCRIPTS.get(settings.get("vertAlign", ""), "{}").format(html) if html else ""

    def _reference(self, reference: Element) -> str:
        kind = reference.tag.removesuffix("Reference")
        mark = ""
        if not is_on(reference.get("customMarkFollows")):
            self._note_counts[kind] += 1
            mark = f"[{numeral(self._note_counts[kind], 'roman' if kind == 'endnote' else '')}]"
        if (note := self._notes.pop((kind, reference.get("id")), None)) is not None:
            self._following.append(self.inside(note).replace("<p>", f"<p>{mark} ", 1))
        return mark

    def _table(self, table: Element) -> str:
        """Return a table as HTML, which has a merged cell once. Word has it in each row that it covers."""
        rows: dict[Element, list[_Cell]] = {}
        above: dict[int, _Cell] = {}  # For each column, the cell that began in it last.
        for row in _members(table, "tr"):
            if row.find("trPr/del") is not None or is_on(setting(row, "trPr/hidden")):
                continue
            column = int(setting(row, "trPr/gridBefore", "0"))
            rows[row] = [_Cell("", column)] if column else []
            for cell in _members(row, "tc"):
                width = int(setting(cell, "tcPr/gridSpan", "1"))
                if setting(cell, "tcPr/vMerge", "restart") != "restart" and column in above:
                    above[column].rows += 1
                else:
                    above[column] = _Cell(self.inside(cell).replace("h1>", "p>"), width)
                    rows[row].append(above[column])
                column += width
        html = ""
        for row, cells in rows.items():
            tag = "th" if is_on(setting(row, "trPr/tblHeader")) else "td"
            html += "<tr>" + "".join(f"<{tag} colspan={cell.columns} rowspan={cell.rows}>{cell.html}" for cell in cells)
        return f"<table>{html}</table>"


def _members(parent: Element, tag: str) -> list[Element]:
    """Return a table's rows or a row's cells, which content controls may wrap."""
    return [member for child in parent for member in ([child] if child.tag == tag else _members(child, tag))]
