"""Find the few CSS properties that change what a page's text says: whether it is shown, raised or numbered."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from .paragraph import Reading

if TYPE_CHECKING:
    from selectolax.lexbor import LexborHTMLParser

DECLARATION = re.compile(
    r"(?<![\w-])(display|visibility|vertical-align|text-decoration|list-style)(?:-line|-type)?\s*:([^;!]*!?)"
)
NOT_RULES = re.compile(r"/\*.*?(?:\*/|\Z)|<!--|-->|@(?:import|charset|namespace)[^;{]*;?", re.DOTALL)
SELECTOR = re.compile(r"(?:\([^()]*\)|[^,])+")
SPECIFICITY = [re.compile(pattern) for pattern in (r"#", r"[.\[:]", r"(?:^|[\s>+~])\w")]  # Ids, classes and tags.
EVERY_SCREEN = re.compile(r"@media (only )?(screen|all)|@layer.*")
MAX_DEPTH = 10  # Of blocks within blocks.
MAX_STEPS = 50_000_000  # Trying a selector on an element is one step, and these take about a second.
STEPS_PER_MATCH = 100


def page_styles(page: "LexborHTMLParser", css: str, reading: Reading) -> dict[int, dict[str, str]]:
    """Return each element's properties by its `mem_id`. The more specific rule wins, and then the later one."""
    from selectolax.lexbor import SelectolaxError

    css += "".join(sheet.text() for sheet in page.css("style:not([media=print], noscript *)"))
    styles: defaultdict[int, dict[str, str]] = defaultdict(dict)
    steps, steps_per_selector = 0, len(page.css("*")) + 1000
    for selector, values in sorted(_rules(css), key=lambda rule: [len(each.findall(rule[0])) for each in SPECIFICITY]):
        if steps > MAX_STEPS:
            reading.note("its style sheets are too large to follow, so hidden text may be read")
            styles.clear()
            break
        steps += steps_per_selector
        with suppress(SelectolaxError):  # A browser, too, passes over a selector that it does not know.
            for node in page.css(selector):
                steps += STEPS_PER_MATCH
                _apply(values, styles[node.mem_id])
    for node in page.css("[style]"):
        _apply(_values(node.attributes["style"] or ""), styles[node.mem_id])
    return {key: {name: value.rstrip("! ") for name, value in style.items()} for key, style in styles.items()}


def _apply(values: dict[str, str], style: dict[str, str]) -> None:
    style |= {name: value for name, value in values.items() if "!" in value or "!" not in style.get(name, "")}


def _values(declarations: str) -> dict[str, str]:
    """Return each property's value, which ends in "!" if it is important."""
    return {name: value.strip() for name, value in DECLARATION.findall(declarations.lower())}


def _rules(css: str) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each selector with its values. A rule that is only for some screens may show text but not hide it."""
    blocks: list[str] = []  # What stands before each open brace.
    for text, brace in re.findall(r"([^{}]*)([{}]|\Z)", NOT_RULES.sub("", css)):
        if brace == "{":
            blocks.append(text.strip())
        elif blocks:
            selectors, values = blocks.pop(), _values(text)
            if len(blocks) > MAX_DEPTH or any(not block.startswith("@") or "print" in block for block in blocks):
                continue
            if not all(map(EVERY_SCREEN.fullmatch, blocks)):
                values = {name: value for name, value in values.items() if name == "display" and "none" not in value}
            if values:
                yield from ((selector.strip(), values) for selector in SELECTOR.findall(selectors))
