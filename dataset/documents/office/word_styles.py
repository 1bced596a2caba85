"""Work out the settings that a Word document's text takes from its styles, and count its numbered paragraphs."""

import re
from collections.abc import Callable
from xml.etree.ElementTree import Element

from ..notation import numeral
from .reader import is_on, setting

MAX_STYLE_DEPTH = 20  # Styles may be based on each other in a circle.
KNOWN_FORMATS = re.compile(r"decimal.*|(lower|upper)(Letter|Roman)|bullet|none")


class Styles:
    def __init__(self, styles: Element) -> None:
        self._styles = {style.get("styleId", ""): style for style in styles.iterfind("style")}
        defaults = (style for style in styles.iterfind("style[@type='paragraph']") if is_on(style.get("default")))
        self.default = next((style.get("styleId", "") for style in defaults), "")
        self._inherited: dict[tuple[str, str], dict[str, str]] = {}

    def of_paragraph(self, paragraph: Element, style: str) -> dict[str, str]:
        return self.of_style(style, "pPr") | _settings(paragraph.find("pPr"))

    def of_run(self, properties: Element | None, paragraph_style: str) -> dict[str, str]:
        own = _settings(properties)
        return self.of_style(paragraph_style, "rPr") | self.of_style(own.get("rStyle", ""), "rPr") | own

    def of_style(self, name: str, kind: str, depth: int = 0) -> dict[str, str]:
        if (name, kind) not in self._inherited:
            style = self._styles.get(name, Element("style"))
            base = setting(style, "basedOn")
            settings = self.of_style(base, kind, depth + 1) if base and depth < MAX_STYLE_DEPTH else {}
            if re.fullmatch(r"heading ?\d|title", setting(style, "name", name), re.IGNORECASE):
                settings = settings | {"outlineLvl": "0"}
            self._inherited[name, kind] = settings | _settings(style.find(kind))
        return self._inherited[name, kind]


class Numbering:
    """Each list (`num`) follows a scheme (`abstractNum`), which has a level (`lvl`) for each depth."""

    def __init__(self, numbering: Element, styles: Styles, note: Callable[[str], None]) -> None:
        self._lists = {each.get("numId"): each for each in numbering.iterfind("num")}
        self._schemes = {each.get("abstractNumId"): each for each in numbering.iterfind("abstractNum")}
        self._counts: dict[Element, dict[int, int]] = {}  # Lists that share a scheme go on from each other.
        self._styles = styles
        self._note = note

    def next_label(self, settings: dict[str, str], style: str) -> str:
        """Count a paragraph, and return what stands before its text, such as "3.2 ", "(iv) ", "- " or nothing."""
        if (items := self._lists.get(settings.get("numId"))) is None:
            return ""
        scheme = self._scheme(items)
        if link := setting(scheme, "numStyleLink"):
            scheme = self._scheme(self._lists.get(self._styles.of_style(link, "pPr").get("numId"), items))
        levels = {int(each.get("ilvl", 0)): each for each in (*scheme.iterfind("lvl"), *items.iterfind("*/lvl"))}
        of_style = next((depth for depth, level in levels.items() if setting(level, "pStyle", "?") == style), 0)
        depth = int(settings.get("ilvl", of_style))
        counts = self._counts.setdefault(scheme, {})
        _count(counts, depth, levels, items)
        if depth not in levels or setting(levels[depth], "numFmt") == "bullet":
            return "- "

        def number(slot: re.Match[str]) -> str:
            shown = int(slot[1]) - 1
            is_legal = is_on(setting(levels[depth], "isLgl"))  # "Article II" is then followed by "2.1".
            form = "decimal" if is_legal else setting(levels.get(shown), ".//numFmt", "decimal")
            if not KNOWN_FORMATS.fullmatch(form):
                self._note("some of its lists are numbered in words or in another script, and are read with digits")
            return "" if form == "none" else numeral(counts.get(shown, 1), form)

        return re.sub(r"%([1-9])", number, setting(levels[depth], "lvlText")[:100]) + " "

    def _scheme(self, items: Element) -> Element:
        return self._schemes.get(setting(items, "abstractNumId"), items)


def _count(counts: dict[int, int], depth: int, levels: dict[int, Element], items: Element) -> None:
    """Add an item at a depth. The levels above it begin if they have not, and those below it start again."""
    if depth in counts:
        counts[depth] += 1
    for other, level in levels.items():
        if other <= depth:
            counts.setdefault(other, int(setting(level, "start", "1")))
        elif depth < int(setting(level, "lvlRestart", "9")):
            counts.pop(other, None)
    restart = items.find(f"*[@ilvl='{depth}']/startOverride")
    if restart is not None and "val" in restart.attrib:
        counts[depth] = int(restart.attrib.pop("val"))  # It holds only for the list's first item.


def _settings(properties: Element | None) -> dict[str, str]:
    """Return each property's value, or for a font its name."""
    found = [] if properties is None else [*properties, *properties.iterfind("numPr/*")]
    return {each.tag: each.get("val", each.get("ascii", "1")) for each in found}
