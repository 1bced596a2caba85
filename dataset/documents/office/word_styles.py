"""Work out the settings that a Word document's text takes from its styles, and count its numbered paragraphs."""

import re
from collections.abc import Callable
from xml.etree.ElementTree import Element

from ..notation import numeral
from .reader import is_on, setting

MAX_STYLE_DEPTH = 20  # Styles may be based on each other in a circle.
KNOWN_FORMATS = re.compile(r"decimal.*|(lower|upper)(Letter|Roman)|ordinal|bullet|none")


class Styles:
    def __init__(self, styles: Element, numbering: Element, note: Callable[[str], None]) -> None:
        self._styles = {style.get("styleId", ""): style for style in styles.iterfind("style")}
        defaults = (style for style in styles.iterfind("style[@type='paragraph']") if is_on(style.get("default")))
        self.default = next((style.get("styleId", "") for style in defaults), "")
        self._inherited: dict[tuple[str, str], dict[str, str]] = {}
        self._lists = {each.get("numId"): each for each in numbering.iterfind("num")}
        self._schemes = {each.get("abstractNumId"): each for each in numbering.iterfind("abstractNum")}
        self._counts: dict[Element, dict[int, int]] = {}  # Lists that share a scheme go on from each other.
        self._begun: set[tuple[Element, int]] = set()
        self._note = note

    def of_paragraph(self, paragraph: Element, style: str) -> dict[str, str]:
        return self._of_style(style, "pPr") | _settings(paragraph.find("pPr"))

    def of_run(self, properties: Element | None, paragraph_style: str) -> dict[str, str]:
        own = _settings(properties)
        return self._of_style(paragraph_style, "rPr") | self._of_style(own.get("rStyle", ""), "rPr") | own

    def _of_style(self, name: str, kind: str, depth: int = 0) -> dict[str, str]:
        if (name, kind) not in self._inherited:
            style = self._styles.get(name, Element("style"))
            base = setting(style, "basedOn")
            settings = self._of_style(base, kind, depth + 1) if base and depth < MAX_STYLE_DEPTH else {}
            if re.fullmatch(r"heading ?\d|title", setting(style, "name", name), re.IGNORECASE):
                settings = settings | {"outlineLvl": "0"}
            self._inherited[name, kind] = settings | _settings(style.find(kind))
        return self._inherited[name, kind]

    def next_label(self, settings: dict[str, str], style: str) -> str:
        """Count a paragraph, and return what stands before its text, such as "3.2 ", "(iv) ", "- " or nothing."""
        if (instance := self._lists.get(settings.get("numId"))) is None:
            return ""
        scheme = self._scheme(instance)
        if link := setting(scheme, "numStyleLink"):
            scheme = self._scheme(self._lists.get(self._of_style(link, "pPr").get("numId"), instance))
        levels = {int(each.get("ilvl", 0)): each for each in (*scheme.iterfind("lvl"), *instance.iterfind("*/lvl"))}
        of_style = next((depth for depth, level in levels.items() if setting(level, "pStyle", "?") == style), 0)
        depth = int(settings.get("ilvl", of_style))
        level = levels.get(depth)

        def start(depth: int) -> int:
            return int(setting(instance, f"*[@ilvl='{depth}']/startOverride", setting(levels.get(depth), "start", "1")))

        counts = self._counts.setdefault(scheme, {})
        restarts = (instance, depth) not in self._begun and setting(instance, f"*[@ilvl='{depth}']/startOverride")
        self._begun.add((instance, depth))
        counts[depth] = counts[depth] + 1 if depth in counts and not restarts else start(depth)
        for other in range(9):
            if other < depth:
                counts.setdefault(other, start(other))
            elif other > depth < int(setting(levels.get(other), "lvlRestart", "9")):
                counts.pop(other, None)

        def number(found: re.Match[str]) -> str:
            shown = int(found[1]) - 1
            form = "decimal" if is_on(setting(level, "isLgl")) else setting(levels.get(shown), ".//numFmt", "decimal")
            if not KNOWN_FORMATS.fullmatch(form):
                self._note("some of its lists are numbered in words or in another script, and are read with digits")
            return "" if form == "none" else numeral(counts.get(shown, start(shown)), form)

        if setting(level, "numFmt", "decimal") == "bullet" or level is None:
            return "- "
        return re.sub(r"%([1-9])", number, setting(level, "lvlText")[:100]) + " "

    def _scheme(self, instance: Element) -> Element:
        return self._schemes.get(setting(instance, "abstractNumId"), instance)


def _settings(properties: Element | None) -> dict[str, str]:
    """Return each property's value, or for a font its name."""
    found = [] if properties is None else [*properties, *(e for n in properties.findall("numPr") for e in n)]
    return {each.tag: each.get("val", each.get("ascii", "1")) for each in found}
