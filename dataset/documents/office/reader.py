"""Turn into HTML what Word and PowerPoint files have in common: runs of text, symbols, equations and diagrams."""

import re
from html import escape
from xml.etree.ElementTree import Element

from ..archives import Archive
from ..notation import GAP

LEFT_OUT = {"del", "moveFrom", "rt", "extLst"}  # `rt` is the pronunciation above a word.
UNREAD = {
    "chart": "charts",
    "OLEObject": "embedded objects",
    "oleObj": "embedded objects",
    "altChunk": "embedded documents",
    "commentReference": "comments",
    "textpath": "watermarks and WordArt",
    "ddList": "drop-down fields",
}
UNREAD_MATH = {"acc", "bar", "eqArr", "groupChr", "m", "nary"}  # Accents, arrays, matrices, sums and integrals.
TEMPLATES = {
    "br": "<br>",
    "cr": "<br>",
    "tab": " ",
    "ptab": " ",
    "noBreakHyphen": "-",
    "tbl": "<table>{}</table>",
    "tr": "<tr>{}</tr>",
    # The rest are the parts of equations.
    "oMathPara": " {} ",
    "sub": "<sub>{}</sub>",
    "sup": "<sup>{}</sup>",
    "lim": "<sub>{}</sub>",
    "f": "<mfrac>{}</mfrac>",
    "fName": "{}" + GAP,
    "oMath": GAP + "{}" + GAP,
    **dict.fromkeys(("e", "num", "den", "deg"), "<mrow>{}</mrow>"),
}
# These fonts draw signs in the places of letters, so that 5 μg is stored as "5 mg".
SIGNS = {
    "Symbol": str.maketrans(
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ-@£³´¸¹»¥®¬·ÒÓÔâãä !%()+,./0123456789:;<=>[]°±",
        "αβχδεφγηιϕκλμνοπθρστυϖωξψζΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ−≅≤≥×÷≠≈∞→←•®©™®©™ !%()+,./0123456789:;<=>[]°±",
    ),
    "Wingdings": str.maketrans("üûþýxo¨qàèßçJL§l ", "✓✗☑☒☒☐☐☐→→←←☺☹▪● "),
}


def setting(element: Element | None, path: str, default: str = "") -> str:
    """Return the `val` of the element at a path. One that is there with no value is switched on."""
    found = None if element is None else element.find(path)
    return default if found is None else found.get("val", "1")


def attribute(element: Element, path: str, name: str, default: str = "") -> str:
    return next((found.get(name, default) for found in element.iterfind(path)), default)


def is_on(value: str | None) -> bool:
    return value in ("1", "true", "on")


class OfficeReader:
    """Walks a part's XML. An element that neither it nor its subclass knows gives what is inside it."""

    def __init__(self, archive: Archive, root_tag: str) -> None:
        self.archive = archive
        self.note = archive.reading.note
        self.root = self.open_part(archive.links("")["officeDocument"])
        self.main_links = self.links
        if self.root.tag != root_tag:
            raise ValueError(f"it holds a {self.root.tag}")

    def open_part(self, name: str) -> Element:
        """Return a part's XML, and make its links the ones that are followed."""
        self.links = self.archive.links(name)
        return self.archive.xml(name)

    def inside(self, element: Element) -> str:
        return "".join(map(self.html, element))

    def html(self, element: Element) -> str:
        match element.tag:
            case tag if tag in LEFT_OUT or tag.endswith("Pr"):  # The latter are properties.
                return ""
            case tag if tag in UNREAD:
                self.note(f"its {UNREAD[tag]} are not read")
                return ""
            case "AlternateContent":  # It holds the same thing for newer and for older programs.
                with_text = (each for each in element if any(part.tag in ("t", *UNREAD) for part in each.iter()))
                return self.inside(next(with_text, element[0]))
            case "relIds":  # SmartArt keeps its text in another part.
                lines = self.archive.xml(self.links[element.attrib["r:dm"]]).iter("p")
                return "".join(f"<p>{escape(''.join(line.itertext()))}</p>" for line in lines)
            case "oMath" if any(part.tag in UNREAD_MATH or part.get("val") == "noBar" for part in element.iter()):
                self.note("some of its equations are not read, and stand as [equation]")
                return "[equation]"
            case "d":  # It is a pair of delimiters.
                inner = escape(setting(element, "dPr/sepChr", "|")).join(map(self.html, element.iterfind("e")))
                return escape(setting(element, "dPr/begChr", "(")) + inner + escape(setting(element, "dPr/endChr", ")"))
            case "rad":  # Its degree comes first, and MathML's comes last.
                layout = "mroot" if element.find("deg//t") is not None else "msqrt"
                return f"<{layout}>{''.join(map(self.html, reversed(element)))}</{layout}>"
        return TEMPLATES.get(element.tag, "{}").format(self.inside(element))

    def text(self, text: str, font: str, sign_font: str = "") -> str:
        """Return text as its font draws it. Codes from U+F020 stand for the places in a font of signs."""
        signs = SIGNS.get(font) or SIGNS.get(sign_font, {})
        stored = "[!-\xff\uf020-\uf0ff]" if font.partition(" ")[0] in SIGNS else "[\uf020-\uf0ff]"
        text = re.sub(stored, lambda sign: chr(signs.get(ord(sign[0]) & 0xFF, 0xFFFD)), text)
        if "\ufffd" in text:
            self.note("some of its symbols are not known, and are read as \ufffd")
        return escape(text)
