"""Write on one line what a page shows by position or by counting: scripts, formulas and the numbers of lists."""

import re
from collections.abc import Mapping

GAP = "\N{INVISIBLE TIMES}"  # It ends as a space if a letter or digit is on both sides, so that 1½ is not 11/2.
SCRIPT_TAGS = {"sub", "sup", "mark-of-note"}
# MathML's layouts, as forms for their children. The other tags are here so that each child gives one piece.
LAYOUTS = {"mfrac": GAP + "{}/{}", "mroot": "root({}, {})", "msub": "{}_{}", "msup": "{}^{}", "msubsup": "{}_{}^{}"}
LAYOUTS |= {"munder": "{}_{}", "mover": "{}^{}", "munderover": "{}_{}^{}"}
MATH_TAGS = {*LAYOUTS, *"menclose mfenced mi mn mo mpadded mrow msqrt mstyle mtable mtd mtext mtr".split()}
ONE_TERM = re.compile(r"[-+−]?(\d+(\.\d+)?|[^\W\d]+)[-+−]?|\([^()]*\)|.?")
NO_EXPONENT = re.compile(r"[\s®™©*∗†‡§,.°ºª′'’]*|\[.*\]|tm|st|nd|rd|th|er|re|ère|ème", re.I)  # As in 1st.
ROMAN_UNITS = ("", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix")
ROMAN_TENS = ("", "x", "xx", "xxx", "xl", "l", "lx", "lxx", "lxxx", "xc")


def script(tag: str, text: str) -> str:
    """Return the text of one of SCRIPT_TAGS, as in 10^3, H_2O or a note's [4]."""
    core = text.strip(f" {GAP}")
    if NO_EXPONENT.fullmatch(core):
        return text
    if tag == "mark-of-note":
        return text.replace(core, f"[{core}]")
    sign = "^" if tag == "sup" else "_"
    ending = "" if tag == "sub" and core.isdigit() else GAP
    return sign + _grouped(core) + (" " if text.endswith(" ") else ending)


def formula(tag: str, pieces: list[str], attributes: Mapping[str, str]) -> str:
    """Return the text of one of MATH_TAGS, given that of its children."""
    parts = [piece.strip(f" {GAP}") for piece in pieces if not piece.isspace()]
    match tag:
        case "mfrac" if re.fullmatch(r"0[a-z]*", attributes.get("linethickness", "")):
            return " choose ".join(parts)
        case "msqrt":
            return f"√{_grouped(''.join(parts))}{GAP}"
        case "mfenced":
            return attributes.get("open", "(") + ", ".join(parts) + attributes.get("close", ")")
        case "mtable":
            return f"[{'; '.join(parts)}]"
        case "mtr":
            return ", ".join(parts)
        case _ if tag in LAYOUTS:  # Any child that is missing is read as empty.
            return LAYOUTS[tag].format(*map(_grouped, parts), "", "", "") + GAP
    return "".join(pieces)


def without_gaps(text: str) -> str:
    """Turn GAP and MathML's other invisible operators into spaces where needed. Drop the rest, and soft hyphens."""
    return re.sub("[\u2061-\u2064\N{SOFT HYPHEN}]", "", re.sub(r"(?<=\w)[\u2061-\u2064]+(?=\w)", " ", text))


def numeral(number: int, style: str) -> str:
    """Return an item's number in a style as CSS, Word or PowerPoint names it, such as "upper-roman" or "alphaLc"."""
    style = style.lower()
    text = f"{number:02}" if "zero" in style else str(number)
    if "roman" in style and 0 < number < 100:
        text = ROMAN_TENS[number // 10] + ROMAN_UNITS[number % 10]
    elif re.search("alpha|latin|letter", style) and 0 < number < 100:
        rounds, index = divmod(number - 1, 26)
        text = chr(ord("a") + index) * (rounds + 1)  # After z, Office goes on with aa and bb.
    return text.upper() if re.search("upper|uc", style) else text


def _grouped(text: str) -> str:
    text = text.strip(f" {GAP}")
    return text if ONE_TERM.fullmatch(text) else f"({text})"
