"""Read a Word document as Word shows it, with its tracked changes accepted."""

import re
from collections import Counter
from collections.abc import Callable
from html import escape
from xml.etree.ElementTree import Element, tostring

from ..archives import Archive
from ..html_text import html_paragraphs
from ..notation import numeral
from ..paragraph import Paragraph
from .reader import OfficeReader, attribute, is_on, setting
from .word_styles import Styles

PAGE_NUMBER = re.compile(r"(?:\W|\d|page|of)*", re.IGNORECASE)
SCRIPTS = {"superscript": "<sup>{}</sup>", "subscript": "<sub>{}</sub>"}


class WordReader(OfficeReader):
    def __init__(self, archive: Archive, note: Callable[[str], None]) -> None:
        super().__init__(archive, note, root_tag="document")
        self._styles = Styles(self._linked("styles"), self._linked("numbering"), note)
        self._notes = {(n.tag, n.get("id")): n for kind in ("footnotes", "endnotes") for n in self._linked(kind)}
        self._note_counts: Counter[str] = Counter()
        self._fields: list[bool] = []  # For each open field, whether its code has ended and its result begun.
        self._style = ""  # The current paragraph's.
        self._following: list[str] = []  # Its text boxes and notes.

    def paragraphs(self) -> list[Paragraph]:
        """Return the pages' headers, the body and the footers. A note follows the paragraph that refers to it."""
        headers, footers = self._margin_parts("header"), self._margin_parts("footer")
        body = html_paragraphs(self.inside(self.root), self.archive.budget)
        if not all(self._fields):
            self.note("the text after a field that never ends is not read")
        return [*self._margin_text(headers), *body, *self._margin_text(footers)]

    def html(self, element: Element) -> str:
        match element.tag:
            case "p":
                return self._paragraph(element)
            case "r":
                return self._run(element)
            case "tbl":
                return self._table(element)
            case "txbxContent" | "relIds":
                box = super().html(element)
                self._following.append(box)
                return ""
            case "anchor" | "inline" if is_on(attribute(element, "docPr", "hidden")):
                return ""
            case "textpath":  # WordArt, such as a watermark.
                return f" {escape(element.get('string', ''))} "
            case "sym":
                return self.text(chr(int(element.attrib["char"], 16) | 0xF000), element.get("font", ""))
            case "footnoteReference" | "endnoteReference":
                return self._reference(element)
            case "checkBox":
                return "☒" if is_on(setting(element, "checked", setting(element, "default"))) else "☐"
            case "ddList":
                entries = [escape(entry.get("val", "")) for entry in element.iterfind("listEntry")]
                return "".join(entries[int(setting(element, "result", setting(element, "default", "0"))) :][:1])
        return super().html(element)

    def _linked(self, kind: str) -> Element:
        return self.archive.xml(self.links[kind]) if self.links.get(kind, "") in self.archive else Element(kind)

    def _margin_parts(self, kind: str) -> list[str]:
        """Return the names of the headers or footers that are shown. Word keeps those that are switched off, too."""
        shown = {
            "first": any(is_on(setting(section, "titlePg")) for section in self.root.iter("sectPr")),
            "even": is_on(setting(self._linked("settings"), "evenAndOddHeaders")),
        }
        references = self.root.iter(f"{kind}Reference")
        return [self.links[each.attrib["r:id"]] for each in references if shown.get(each.get("type", ""), True)]

    def _margin_text(self, names: list[str]) -> list[Paragraph]:
        texts = []
        for name in dict.fromkeys(names):
            part = self.open_part(name)
            is_numbered = b"PAGE" in tostring(part)
            lines = html_paragraphs(self.inside(part), self.archive.budget)
            texts += [line.text for line in lines if not (is_numbered and PAGE_NUMBER.fullmatch(line.text))]
        return [Paragraph(text) for text in dict.fromkeys(texts)]

    def _paragraph(self, paragraph: Element) -> str:
        outer = self._style, self._following
        self._style, self._following = setting(paragraph, "pPr/pStyle", self._styles.default), []
        settings = self._styles.of_paragraph(paragraph, self._style)
        mark = self._styles.of_run(paragraph.find("pPr/rPr"), self._style)
        is_removed = "del" in mark or "moveFrom" in mark or is_on(mark.get("vanish"))
        text = self.inside(paragraph)
        label = "" if is_removed and not text else self._styles.next_label(settings, self._style)
        if not text and (label == "- " or paragraph.find(".//t") is not None):
            label = ""  # A number alone is kept, as in a table's first column, unless its text was struck out.
        tag = "h1" if int(settings.get("outlineLvl", 9)) < 9 else "p"
        html = f"<{tag}>{escape(label)}{text}</{tag}>" * bool(label or text) + "".join(self._following)
        self._style, self._following = outer
        return html

    def _run(self, run: Element) -> str:
        settings = self._styles.of_run(next(reversed(run.findall("rPr")), None), self._style)
        is_shown = not any(is_on(settings.get(name)) for name in ("vanish", "strike", "dstrike"))
        html = ""
        for child in run:
            if is_shown and all(self._fields):
                html += (
                    self.text(child.text or "", settings.get("rFonts", "")) if child.tag == "t" else self.html(child)
                )
            if kind := child.get("fldCharType"):
                self._fields = self._fields if kind == "begin" else self._fields[:-1]
                self._fields += [] if kind == "end" else [kind == "separate"]
        return html and SCRIPTS.get(settings.get("vertAlign", ""), "{}").format(html)

    def _reference(self, reference: Element) -> str:
        kind = reference.tag.removesuffix("Reference")
        mark = ""
        if not is_on(reference.get("customMarkFollows")):
            self._note_counts[kind] += 1
            mark = f"[{numeral(self._note_counts[kind], 'roman' if kind == 'endnote' else '')}]"
        if (note := self._notes.pop((kind, reference.get("id")), None)) is not None:
            text = self.inside(note).replace("<p>", f"<p>{mark} ", 1)
            self._following.append(text)
        return mark

    def _table(self, table: Element) -> str:
        """Word has a cell in each place that a merged one covers, where HTML has only the first, with its spans."""
        rows: list[tuple[str, list[tuple[str, list[int]]]]] = []
        above: dict[
            int, list[int]
        ] = {}  # For each column, the spans across and down of the cell that began in it last.
        for row in _members(table, "tr"):
            if row.find("trPr/del") is not None or is_on(setting(row, "trPr/hidden")):
                continue
            column = int(setting(row, "trPr/gridBefore", "0"))
            cells = [("", [column, 1])] if column else []
            for cell in _members(row, "tc"):
                width = int(setting(cell, "tcPr/gridSpan", "1"))
                if setting(cell, "tcPr/vMerge", "restart") != "restart" and column in above:
                    above[column][1] += 1
                elif setting(cell, "tcPr/hMerge", "restart") != "restart" and cells:
                    cells[-1][1][0] += width
                else:
                    above[column] = [width, 1]
                    cells.append((self.inside(cell).replace("h1>", "p>"), above[column]))
                column += width
            is_bold = not rows and all(is_on(setting(run, "rPr/b")) for run in row.iterfind(".//r[t]"))
            rows.append(("th" if is_bold or is_on(setting(row, "trPr/tblHeader")) else "td", cells))
        html = ""
        for tag, cells in rows:
            html += "<tr>" + "".join(f"<{tag} colspan={across} rowspan={down}>{text}" for text, (across, down) in cells)
        return f"<table>{html}</table>"


def _members(parent: Element, tag: str) -> list[Element]:
    """Return a table's rows or a row's cells, which content controls may wrap."""
    return [member for child in parent for member in ([child] if child.tag == tag else _members(child, tag))]
