"""Find the few CSS properties that change what a page's text says: whether it is shown, raised or numbered."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from selectolax.lexbor import LexborHTMLParser

DECLARATION = re.compile(
    r"(?<![\w-])(display|visibility|vertical-align|text-decoration|list-style)(?:-line|-type)?\s*:([^;!]*)(!?)", re.I
)
NOT_RULES = re.compile(r"/\*.*?(?:\*/|\Z)|<!--|-->|@(?:import|charset|namespace)[^;{]*;?", re.DOTALL)
SPECIFICITY = [re.compile(pattern) for pattern in (r"#", r"[.\[:]", r"(?:^|[\s>+~])\w")]


def page_styles(page: "LexborHTMLParser", css: str) -> dict[int, dict[str, str]]:
    """Return each element's properties by its `mem_id`. Importance wins, then specificity, then the later rule."""
    from selectolax.lexbor import SelectolaxError

    css += "".join(sheet.text() for sheet in page.css("style:not([media=print], noscript *)"))
    found = []
    for selector, declarations in _rules(css):
        rank = [len(pattern.findall(selector)) for pattern in SPECIFICITY]
        try:
            found.append(([0, *rank], page.css(selector), declarations))
        except SelectolaxError:  # A browser, too, passes over a selector that it does not know.
            continue
    found += [([1], [node], DECLARATION.findall(node.attributes["style"] or "")) for node in page.css("[style]")]
    styles: dict[int, dict[str, str]] = {}
    for importance in ("", "!"):
        for _, nodes, declarations in sorted(found, key=lambda rule: rule[0]):
            values = {name.lower(): value.strip().lower() for name, value, mark in declarations if mark == importance}
            for node in nodes if values else ():
                styles.setdefault(node.mem_id, {}).update(values)
    return styles


def _rules(css: str) -> Iterator[tuple[str, list[tuple[str, str, str]]]]:
    """Yield each selector with its declarations. A rule that is only for some screens may show text but not hide it."""
    blocks: list[str] = []
    for text, brace in re.findall(r"([^{}]*)([{}]|\Z)", NOT_RULES.sub("", css)):
        if brace == "{":
            blocks.append(text.strip())
        elif blocks:
            selectors = blocks.pop()
            is_conditional = not all(re.fullmatch(r"@media (only )?(screen|all)|@layer.*", block) for block in blocks)
            declarations = DECLARATION.findall(text)
            if is_conditional:
                declarations = [each for each in declarations if each[0] == "display" and "none" not in each[1]]
            if declarations and all(block.startswith("@") and "print" not in block for block in blocks):
                yield from ((each.strip(), declarations) for each in re.split(r",(?![^(]*\))", selectors))
