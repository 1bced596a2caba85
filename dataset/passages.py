"""Cut running text into passages, at the most natural break in reach."""

import re
from collections.abc import Iterable, Iterator

from ..model.tokenizer import END_OF_TEXT
from .records import Passage

LONGEST = 3000  # Characters.

# After a paragraph, after a line, before a word, after a CJK sentence. Tokens do not span the first three.
BREAKS = [re.compile(rf"(?s:.*){pattern}") for pattern in (r"\n\n(?=\S)", r"\n(?=\S)", r"\S(?= \S)", r"[。！？]")]


def passages(blocks: Iterable[str], longest: int = LONGEST) -> Iterator[Passage]:
    """`blocks` are consecutive pieces of one text, of any size. <|endoftext|> in it ends a document.

    White space around a document is dropped, so a final newline makes no difference.
    """
    text, first = "", True
    held: Passage | None = None  # Not yet known to be the last of its document.
    for block in _with_ending(blocks):
        text, start = text + block, 0
        while True:
            end = text.find(END_OF_TEXT, start, start + longest + len(END_OF_TEXT))
            if end < 0 and len(text) - start <= longest + len(END_OF_TEXT):
                break
            cut = end if end >= 0 else _best_break(text, start, longest)
            piece = text[start:cut].lstrip() if first else text[start:cut]
            if piece.strip():
                if held:
                    yield held
                held, first = Passage(piece, first, last=False), False
            if end >= 0 and held:
                yield Passage(held.text.rstrip(), held.first, last=True)
                held, first = None, True
            start = cut + len(END_OF_TEXT) * (end >= 0)
        text = text[start:]


def _best_break(text: str, start: int, longest: int) -> int:
    matches = (pattern.match(text, start + longest // 3, start + longest) for pattern in BREAKS)
    return next((match.end() for match in matches if match), start + longest)


def _with_ending(blocks: Iterable[str]) -> Iterator[str]:
    yield from blocks
    yield END_OF_TEXT
