"""Turn into HTML what Word and PowerPoint files have in common: runs of text, equations, diagrams and charts."""

import re
from collections.abc import Callable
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
}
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
    "fName": "{}" + GAP,
    "bar": "<mover><mrow>{}</mrow><mo>¯</mo></mover>",
    "mr": "<mtr>{}</mtr>",
    "eqArr": '<mtable open="" close="">{}</mtable>',
    "oMath": GAP + "{}" + GAP,
    **dict.fromkeys(("e", "num", "den", "deg"), "<mrow>{}</mrow>"),
}
# These fonts draw signs in the places of letters, so that 5 μg is stored as "5 mg".
SIGNS = {
    "Symbol": str.maketrans(
        'abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"$-@£³´¸¹º»¥®¬«Þ·×Öåò¶Î¢ÒÓÔâãä',
        "αβχδεφγηιϕκλμνοπθρστυϖωξψζΑΒΧΔΕΦΓΗΙϑΚΛΜΝΟΠΘΡΣΤΥςΩΞΨΖ∀∃−≅≤≥×÷≠≡≈∞→←↔⇒•⋅√∑∫∂∈′®©™®©™",
    ),
    "Wingdings": str.maketrans("üûþýxo¨qàèßçJL§l", "✓✗☑☒☒☐☐☐→→←←☺☹▪●"),
    "Wingdings 2": str.maketrans("POR£ST", "✓✗☑☐☒☒"),
}
SAME_IN_SYMBOL = " !#%&()*+,./0123456789:;<=>?[]_{|}°±"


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

    def __init__(self, archive: Archive, note: Callable[[str], None], root_tag: str) -> None:
        self.archive = archive
        self.note = note
        self.root = self.open_part(archive.links("")["officeDocument"])
        if self.root.tag != root_tag:
            raise ValueError(f"it holds a {self.root.tag}")

    def open_part(self, name: str) -> Element:
        """Return a part's XML, and make its links the ones that are followed."""
        self.links = self.archive.links(name)
        return self.archive.xml(name)

    def inside(self, element: Element) -> str:
        return "".join(map(self.html, element))

    def html(self, element: Element) -> str:
        tag = element.tag
        if tag in LEFT_OUT or tag.endswith("Pr"):
            return ""
        if tag in UNREAD:
            self.note(f"its {UNREAD[tag]} are not read")
            return ""
        match tag:
            case "AlternateContent":  # It holds the same thing for newer and for older programs.
                with_text = (each for each in element if any(e.tag in ("t", *UNREAD) for e in each.iter()))
                return self.inside(next(with_text, element[0]))
            case "m" if element.find("mr") is not None:
                return f"<mtable>{self.inside(element)}</mtable>"
            case "sSup" if element.find("e/f") is not None:
                return "".join(f"({self.html(e)})" if e.tag == "e" else self.html(e) for e in element)
            case "relIds":  # SmartArt keeps its text in another part.
                lines = self.archive.xml(self.links[element.attrib["r:dm"]]).iter("p")
                return "".join(f"<p>{escape(''.join(line.itertext()))}</p>" for line in lines)
            case "f":
                thickness = 0 if setting(element, "fPr/type") == "noBar" else 1
                return f"<mfrac linethickness={thickness}>{self.inside(element)}</mfrac>"
            case "d":
                defaults = {"begChr": "(", "sepChr": "|", "endChr": ")"}
                start, between, end = (escape(setting(element, f"dPr/{k}", sign)) for k, sign in defaults.items())
                return f'<mfenced open="{start}" separators="{between}" close="{end}">{self.inside(element)}</mfenced>'
            case "rad":
                layout = "mroot" if element.find("deg//t") is not None else "msqrt"
                return f"<{layout}>{''.join(map(self.html, reversed(element)))}</{layout}>"
            case "nary":
                return escape(setting(element, "naryPr/chr", "∫")) + self.inside(element)
            case "acc":
                return self.inside(element) + escape(setting(element, "accPr/chr", "\N{COMBINING CIRCUMFLEX ACCENT}"))
        return TEMPLATES.get(tag, "{}").format(self.inside(element))

    def text(self, text: str, font: str, sign_font: str = "") -> str:
        """Return text as its font draws it. Codes from U+F020 stand for the places in `sign_font`, if there is one."""

        def sign(found: re.Match[str]) -> str:
            is_private = found[0] >= "\uf020"
            code, name = (ord(found[0]) - 0xF000, sign_font or font) if is_private else (ord(found[0]), font)
            if code in SIGNS.get(name, {}) or (name == "Symbol" and chr(code) in SAME_IN_SYMBOL):
                return chr(code).translate(SIGNS[name])
            self.note("some of its symbols are not known, and are read as \ufffd")
            return "\ufffd"

        return escape(re.sub("[!-\xff\uf020-\uf0ff]" if font in SIGNS else "[\uf020-\uf0ff]", sign, text))
