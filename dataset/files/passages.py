"""Split running text into passages of bounded length, at the most natural break available."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain

from ...text.tokenizer import END_OF_TEXT
from ..records import Passage

MAX_PASSAGE_CHARS = 3000
NEVER_IN_TEXT = "\ud800"  # It is a lone surrogate.

# Best first: after a paragraph, after a line, before a word, after a CJK sentence. No token spans the first three.
BREAKS = [re.compile(rf"(?s:.*){pattern}") for pattern in (r"\n\n(?=\S)", r"\n(?=\S)", r"\S(?= \S)", r"[。！？]")]


def passages(blocks: Iterable[str], max_chars: int = MAX_PASSAGE_CHARS, separated: bool = True) -> Iterator[Passage]:
    """Yield the passages of a text that comes in consecutive blocks of any size.

    If the text is `separated`, <|endoftext|> in it ends a document. White space around a document is dropped, so a
    final newline makes no difference.
    """
    end_mark = END_OF_TEXT if separated else NEVER_IN_TEXT
    window = max_chars + len(end_mark)
    text = ""
    pending: Passage | None = None  # It is held back until we know whether it is the last of its document.
    for block in chain(blocks, [end_mark]):
        text += block
        start = 0
        while True:
            separator = text.find(end_mark, start, start + window)
            ends_document = separator >= 0
            if not ends_document and len(text) - start <= window:
                break  # More text is needed.
            end = separator if ends_document else _best_break(text, start, max_chars)
            piece = text[start:end]
            if piece.strip():
                if pending:
                    yield pending
                    pending = Passage(piece, first=False, last=False)
                else:
                    pending = Passage(piece.lstrip(), first=True, last=False)
            if ends_document and pending:
                yield Passage(pending.text.rstrip(), pending.first, last=True)
                pending = None
            start = end + len(end_mark) if ends_document else end
        text = text[start:]


def _best_break(text: str, start: int, max_chars: int) -> int:
    """Return where to end the passage that begins at `start`, keeping at least a third of `max_chars`."""
    for pattern in BREAKS:
        if match := pattern.match(text, start + max_chars // 3, start + max_chars):
            return match.end()
    return start + max_chars
