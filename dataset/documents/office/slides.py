"""Read a PowerPoint presentation: each slide that is shown, with its title first and its speaker's notes last."""

import re
from functools import cache
from xml.etree.ElementTree import Element

from ..archives import Archive
from ..html_text import html_paragraphs
from ..notation import numeral
from ..paragraph import Paragraph
from .reader import OfficeReader, attribute, is_on

SHAPES = "cSld/spTree/*"
PLACEHOLDER = "*/nvPr/ph"
TITLES = ("title", "ctrTitle")
ON_EVERY_SLIDE = ("ftr", "hdr", "dt")
BULLETS = ("buAutoNum", "buBlip", "buChar", "buNone")
LABELS = {"ParenBoth": "({}) ", "ParenR": "{}) ", "Plain": "{} ", "": "{}. "}  # By the end of a scheme's name.


class SlideReader(OfficeReader):
    def __init__(self, archive: Archive) -> None:
        super().__init__(archive, root_tag="presentation")
        self._seen: set[str] = set()  # The layouts and the footers that have been read.
        self._parsed = cache(archive.xml)
        self._templates: list[Element] = []  # The current slide's layout and master.

    def paragraphs(self) -> list[Paragraph]:
        """Return the slides' text. What many of them share, such as a footer, is read on the first."""
        paragraphs = []
        for number, entry in enumerate(self.root.iterfind("sldIdLst/sldId"), start=1):
            slide = self.open_part(self.main_links[entry.attrib["r:id"]])
            if is_on(slide.get("show", "1")):
                found = html_paragraphs(self._slide(slide), self.archive.reading)
                paragraphs += [paragraph._replace(pages=((0, number),)) for paragraph in found]
        return paragraphs

    def _slide(self, slide: Element) -> str:
        notes = self.links.get("notesSlide")
        if "comments" in self.links:
            self.note("its comments are not read")
        layout = self.links.get("slideLayout")
        master = self.archive.links(layout).get("slideMaster") if layout else None
        names = [name for name in (layout, master) if name]
        self._templates = list(map(self._parsed, names))
        html = "".join(map(self.html, sorted(slide.findall(SHAPES), key=lambda shape: _role(shape) not in TITLES)))
        for name in names:  # Their placeholders hold only hints, such as "Click to add text".
            if not is_on(slide.get("showMasterSp", "1")) or not self._once(name):
                break
            slide = self.open_part(name)
            html += "".join(self._once(self.html(shape)) for shape in slide.iterfind(SHAPES) if not _role(shape))
        self._templates = []
        shapes = self.open_part(notes).findall(SHAPES) if notes else []
        return html + "".join(self.html(shape) for shape in shapes if _role(shape) in ("body", ""))

    def html(self, element: Element) -> str:
        if element.get("type") == "slidenum" or is_on(attribute(element, "*/cNvPr", "hidden")):
            return ""
        match element.tag:
            case "sp" if _role(element) in TITLES:
                return f"<h1>{re.sub('</?p>|<br>', ' ', self._text(element))}</h1>"
            case "sp" if _role(element) in ON_EVERY_SLIDE:
                return self._once(self._text(element))
            case "sp":
                return self._text(element)
            case "r" | "fld":
                return self._run(element)
            case "tc" if is_on(element.get("hMerge")) or is_on(element.get("vMerge")):
                return ""
            case "tc":
                spans = f"colspan={int(element.get('gridSpan', 1))} rowspan={int(element.get('rowSpan', 1))}"
                return f"<td {spans}>{self._text(element)}"
        return super().html(element)

    def _once(self, text: str) -> str:
        is_new = text not in self._seen
        self._seen.add(text)
        return text if is_new else ""

    def _text(self, shape: Element) -> str:
        """Return a shape's paragraphs. A level counts on until its scheme changes or a higher level comes."""
        styles = self._list_styles(shape)
        html = ""
        schemes: dict[int, dict[str, str]] = {}
        numbers: dict[int, int] = {}
        for paragraph in shape.iterfind("txBody/p"):
            if paragraph.find(".//t") is None:
                continue
            level = int(attribute(paragraph, "pPr", "lvl", "0"))
            inherited = (each for style in styles for each in style.iterfind(f"lvl{level + 1}pPr/*"))
            bullets = [each for each in (*paragraph.iterfind("pPr/*"), *inherited) if each.tag in BULLETS]
            scheme = bullets[0].attrib if bullets and bullets[0].tag == "buAutoNum" else {}
            numbers[level] = numbers[level] + 1 if schemes.get(level) == scheme else int(scheme.get("startAt", 1))
            schemes = {other: schemes[other] for other in schemes if other < level} | {level: scheme}
            if text := self.inside(paragraph):
                html += f"<p>{_label(numbers[level], scheme['type']) if scheme else ''}{text}</p>"
        return html

    def _list_styles(self, shape: Element) -> list[Element]:
        """Return where a shape's paragraphs look for their bullets: in it, then in its layout, then in the master."""
        styles = shape.findall("txBody/lstStyle")
        if _role(shape) == "body":
            index = attribute(shape, PLACEHOLDER, "idx")
            for template in self._templates:
                twins = (each for each in template.iterfind(SHAPES) if attribute(each, PLACEHOLDER, "idx") == index)
                styles += [style for twin in twins for style in twin.iterfind("txBody/lstStyle")]
                styles += template.findall("txStyles/bodyStyle")
        return styles

    def _run(self, run: Element) -> str:
        if attribute(run, "rPr", "strike", "noStrike") != "noStrike":
            return ""
        font, sign_font = attribute(run, "rPr/latin", "typeface"), attribute(run, "rPr/sym", "typeface")
        text = self.text(run.findtext("t", ""), font, sign_font)
        height = float(attribute(run, "rPr", "baseline", "0").removesuffix("%"))
        tag = "sup" if height > 0 else "sub"
        return f"<{tag}>{text}</{tag}>" if height else text


def _label(number: int, scheme: str) -> str:
    form = next(form for ending, form in LABELS.items() if scheme.endswith(ending))
    return form.format(numeral(number, scheme))


def _role(shape: Element) -> str:
    """Return the kind of placeholder that a shape fills, or nothing."""
    return next((placeholder.get("type", "body") for placeholder in shape.iterfind(PLACEHOLDER)), "")
