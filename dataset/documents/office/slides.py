"""Read a PowerPoint presentation: each slide that is shown, with its title first and its speaker's notes last."""

import re
from collections.abc import Callable
from xml.etree.ElementTree import Element

from ..archives import Archive
from ..html_text import html_paragraphs
from ..notation import numeral
from ..paragraph import Paragraph
from .reader import OfficeReader, attribute, is_on

SHAPES = "cSld/spTree/*"
TITLES = ("title", "ctrTitle")
ON_EVERY_SLIDE = ("ftr", "hdr", "dt")
LABELS = {"ParenBoth": "({}) ", "ParenR": "{}) ", "Plain": "{} "}


class SlideReader(OfficeReader):
    def __init__(self, archive: Archive, note: Callable[[str], None]) -> None:
        super().__init__(archive, note, root_tag="presentation")
        self._seen: set[str] = set()  # The layouts and the footers that have been read.

    def paragraphs(self) -> list[Paragraph]:
        """A hidden slide keeps its number. What many slides share, such as a footer, is read on the first of them."""
        names = [self.links[slide.attrib["r:id"]] for slide in self.root.iterfind("sldIdLst/sldId")]
        paragraphs = []
        for number, name in enumerate(names, start=1):
            if is_on((slide := self.open_part(name)).get("show", "1")):
                found = html_paragraphs(self._slide(slide), self.archive.budget)
                paragraphs += [paragraph._replace(pages=((0, number),)) for paragraph in found]
        return paragraphs

    def _slide(self, slide: Element) -> str:
        notes = self.links.get("notesSlide")
        if "comments" in self.links:
            self.note("its comments are not read")
        shapes = slide.findall(SHAPES)
        html = "".join(map(self.html, sorted(shapes, key=lambda shape: _role(shape) not in TITLES)))
        for kind in ("slideLayout", "slideMaster"):  # Their placeholders hold only hints, such as "Click to add text".
            if kind not in self.links or not is_on(slide.get("showMasterSp", "1")) or not self._once(self.links[kind]):
                break
            slide = self.open_part(self.links[kind])
            html += "".join(self._once(self.html(each)) for each in slide.iterfind(SHAPES) if not _role(each))
        shapes = self.open_part(notes).findall(SHAPES) if notes else []
        return html + "".join(self.html(shape) for shape in shapes if _role(shape) in ("body", ""))

    def html(self, element: Element) -> str:
        if element.get("type") == "slidenum" or is_on(attribute(element, "*/cNvPr", "hidden")):
            return ""
        match element.tag:
            case "sp" if _role(element) in TITLES:
                return f"<h1>{re.sub('</?p>|<br>', ' ', self.inside(element))}</h1>"
            case "sp" if _role(element) in ON_EVERY_SLIDE:
                return self._once(self.inside(element))
            case "txBody":
                counts: dict[int, tuple[dict[str, str], int]] = {}
                return "".join(self._paragraph(paragraph, counts) for paragraph in element.iterfind("p"))
            case "r" | "fld":
                return self._run(element)
            case "tbl" if is_on(attribute(element, "tblPr", "firstRow")):
                first, _, rest = super().html(element).partition("</tr>")
                return first.replace("<td ", "<th ") + rest
            case "tc" if is_on(element.get("hMerge")) or is_on(element.get("vMerge")):
                return ""
            case "tc":
                spans = f"colspan={int(element.get('gridSpan', 1))} rowspan={int(element.get('rowSpan', 1))}"
                return f"<td {spans}>{self.inside(element)}"
        return super().html(element)

    def _once(self, text: str) -> str:
        is_new = text not in self._seen
        self._seen.add(text)
        return text if is_new else ""

    def _paragraph(self, paragraph: Element, counts: dict[int, tuple[dict[str, str], int]]) -> str:
        """`counts` has each level's scheme of numbering and last number. Another scheme, or none, starts it again."""
        if paragraph.find(".//t") is None:
            return ""
        level = int(attribute(paragraph, "pPr", "lvl", "0"))
        scheme = next((each.attrib for each in paragraph.iterfind("pPr/buAutoNum")), {})
        last_scheme, last = counts.get(level, ({}, 0))
        for deeper in [other for other in counts if other > level]:
            del counts[deeper]
        counts[level] = scheme, last + 1 if scheme == last_scheme else int(scheme.get("startAt", 1))
        style = scheme.get("type", "")
        form = next((form for ending, form in LABELS.items() if style.endswith(ending)), "{}. ") if style else ""
        text = self.inside(paragraph)
        return text and f"<p>{form.format(numeral(counts[level][1], style))}{text}</p>"

    def _run(self, run: Element) -> str:
        if attribute(run, "rPr", "strike", "noStrike") != "noStrike":
            return ""
        text = self.text(run.findtext("t", ""), *(attribute(run, f"rPr/{f}", "typeface") for f in ("latin", "sym")))
        height = float(attribute(run, "rPr", "baseline", "0").removesuffix("%"))
        return f"<sup>{text}</sup>" if height > 0 else f"<sub>{text}</sub>" if height < 0 else text


def _role(shape: Element) -> str:
    """Return the kind of placeholder that a shape fills, or nothing."""
    return next((placeholder.get("type", "body") for placeholder in shape.iterfind("*/nvPr/ph")), "")
