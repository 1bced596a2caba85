"""Keep a classifier's reply among its labels. This needs no llguidance, so validation can use it during training."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import compress
from typing import Self

import numpy as np
from numpy.typing import NDArray

from ...text.dialect import QUESTION
from ...text.renderer import Renderer
from ...text.tokenizer import Tokenizer
from ..language_model import LanguageModel


@dataclass(eq=False)
class LabelConstraint:
    """One completion's place in a trie of the labels' bytes. Any tokens that spell a label may be used."""

    token_bytes: list[bytes]
    next_tokens: dict[bytes, set[int]]  # The tokens that may follow each beginning of a label.
    written: bytes = b""

    def start(self) -> Self:
        return replace(self, written=b"")

    def allowed_tokens(self) -> NDArray[np.bool_]:
        allowed = np.zeros(len(self.token_bytes), np.bool_)
        allowed[list(self.next_tokens[self.written])] = True
        return allowed

    def advance(self, token: int) -> None:
        self.written += self.token_bytes[token]


def label_constraint(model: LanguageModel) -> LabelConstraint | None:
    """Return a new constraint for one reply to a chat prompt, or None if the model is not a classifier."""
    labels = tuple(model.lineage.labels)
    return _label_trie(model.tokenizer, labels).start() if labels else None


@lru_cache(maxsize=4)
def _label_trie(tokenizer: Tokenizer, labels: tuple[str, ...]) -> LabelConstraint:
    # A control token has no text, so it stands for its name after a byte that UTF-8 never uses.
    named = zip(tokenizer.output_bytes, tokenizer.tokens, strict=True)
    token_bytes = [data or b"\xff" + name.encode() for data, name in named]
    tokens_of = defaultdict(list)
    for token, data in enumerate(token_bytes):
        if token not in tokenizer.stop_ids:
            tokens_of[data].append(token)

    next_tokens: dict[bytes, set[int]] = defaultdict(set)
    for spelling in _spellings(tokenizer, labels, token_bytes):
        next_tokens[spelling].update(tokenizer.stop_ids)
        ends = [len(spelling)]  # A token may end only where the vocabulary can spell the rest.
        for start in reversed(range(len(spelling))):
            if tokens := [token for end in ends for token in tokens_of.get(spelling[start:end], ())]:
                next_tokens[spelling[:start]].update(tokens)
                ends.append(start)
    return LabelConstraint(token_bytes, dict(next_tokens))


def _spellings(tokenizer: Tokenizer, labels: tuple[str, ...], token_bytes: list[bytes]) -> set[bytes]:
    """Return each label as it is trained, which may be after a space or empty reasoning, and also by itself."""
    renderer = Renderer(tokenizer)
    chats = [renderer.example_spans([QUESTION, {"role": "assistant", "content": label}]) for label in labels]
    replies = [list(compress(*example))[:-1] for example in renderer.encode([spans for (spans,) in chats])]
    spellings = {b"".join(token_bytes[token] for token in reply) for reply in replies}
    if renderer.text([QUESTION], add_generation_prompt=True).rstrip().endswith(renderer.dialect.marks.start):
        return spellings  # A label by itself would be taken for reasoning.
    return spellings | {label.encode() for label in labels}
