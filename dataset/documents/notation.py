"""Write on one line what a page shows by position or by counting: scripts, formulas and the numbers of lists."""

import re
from collections.abc import Mapping

GAP = "\N{INVISIBLE TIMES}"  # It ends as a space if a letter or digit is on both sides, so that 1½ is not 11/2.
# Each of MathML's layouts, as a form for its children. Those in brackets are grouped if they are more than one term.
LAYOUTS = {
    "mfrac": GAP + "[0]/[1]" + GAP,
    "mroot": "root(<0>, <1>)",
    "msub": "<0>_[1]" + GAP,
    "msup": "<0>^[1]" + GAP,
    "msubsup": "<0>_[1]^[2]" + GAP,
}
LAYOUTS |= {"munder": LAYOUTS["msub"], "mover": LAYOUTS["msup"], "munderover": LAYOUTS["msubsup"]}
SEPARATORS = {"mfenced": ", ", "mtable": "; ", "mtr": ", "}
FORMULA_TAGS = {
    *LAYOUTS,
    *SEPARATORS,
    *"sub sup mark-of-note msqrt menclose mi mn mo mrow mstyle mpadded mtd mtext".split(),
}
ONE_TERM = re.compile(r"[-+−]?(\d+(\.\d+)?|[^\W\d]+)[-+−]?|\([^()]*\)|.?")
NO_EXPONENT = re.compile(r"[\s®™©*†‡§,.°ºª′']*|\[.*\]|st|nd|rd|th|er|re|ère|ème", re.I)  # As in Acme®, [12] and 1st.
ROMAN_DIGITS = ("", "i", "ii", "iii", "iv", "v", "vi", "vii", "viii", "ix")


def formula(tag: str, pieces: list[str], attributes: Mapping[str, str]) -> str:
    """Return the text of one of FORMULA_TAGS, given that of its children: 10^3, H_2O or (a+b)/2."""
    text = "".join(pieces)
    parts = [piece.strip(f" {GAP}") for piece in pieces if not piece.isspace()]
    if tag == "mfrac" and re.fullmatch(r"0[a-z]*", attributes.get("linethickness", "")):
        return " choose ".join(parts)
    if tag in LAYOUTS:
        terms = dict(zip("012", [*parts, "", "", ""], strict=False))
        form = (LAYOUTS[tag] if parts else "").replace("<0>", "[0]" if "/" in terms["0"] else "<0>")
        return re.sub(r"<(\d)>|\[(\d)\]", lambda slot: terms[slot[1]] if slot[1] else _grouped(terms[slot[2]]), form)
    if tag in SEPARATORS:
        start, end = {"mfenced": "()", "mtable": "[]", "mtr": ("", "")}[tag]
        separator = attributes.get("separators", SEPARATORS[tag])
        return attributes.get("open", start) + separator[:2].join(parts) + attributes.get("close", end)
    if tag == "msqrt":
        return f"√{_grouped(text)}{GAP}"
    if tag not in ("sub", "sup", "mark-of-note") or NO_EXPONENT.fullmatch(script := text.strip(f" {GAP}")):
        return text
    if tag == "mark-of-note":
        return text.replace(script, f"[{script}]")
    ending = "" if tag == "sub" and script.isdigit() else GAP
    return ("^" if tag == "sup" else "_") + _grouped(script) + ending + " " * text.endswith(" ")


def without_gaps(text: str) -> str:
    """Turn GAP and MathML's other invisible operators into spaces where they are needed, and drop the rest."""
    return re.sub("[\u2061-\u2064]", "", re.sub(r"(?<=\w)[\u2061-\u2064]+(?=\w)", " ", text))


def numeral(number: int, style: str) -> str:
    """Return an item's number in a style as CSS, Word or PowerPoint names it, such as "upper-roman" or "alphaLc"."""
    style = style.lower()
    text = f"{number:02}" if "zero" in style else str(number)
    if "roman" in style and 0 < number < 4000:
        places = zip(f"{number:04}", ("m??", "cdm", "xlc", "ivx"), strict=True)
        text = "".join(ROMAN_DIGITS[int(digit)].translate(str.maketrans("ivx", signs)) for digit, signs in places)
    elif re.search("alpha|latin|letter", style) and 0 < number <= 26 * 27:
        rounds, index = divmod(number - 1, 26)
        letter = chr(ord("a") + index)
        # After z, CSS goes on with aa and ab, and Office with aa and bb.
        text = (chr(ord("a") + rounds - 1) if rounds and "-" in style else letter * rounds) + letter
    elif style == "ordinal":
        text += "th" if number % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return text.upper() if re.search("upper|uc", style) else text


def _grouped(text: str) -> str:
    text = text.strip(f" {GAP}")
    return text if ONE_TERM.fullmatch(text) else f"({text})"
