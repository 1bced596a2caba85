"""Constrained decoding with llguidance: before each step, a grammar says which tokens may come next.

llguidance is imported only when a grammar is used, since training has to run without it.
"""

import re
from copy import copy
from typing import TYPE_CHECKING, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from ...base.errors import UserError
from ...text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_VOCABULARIES: "WeakKeyDictionary[Tokenizer, LLTokenizer]" = WeakKeyDictionary()
USUAL_JSON = '{\n  "a": "b",\n  "c": "d"\n}'


class ConstraintFailed(UserError):
    """A grammar reached one of llguidance's limits on work, or a place where no token can follow."""

    def __init__(self, constraint: "Grammar", reason: str) -> None:
        super().__init__(f"No reply can follow this schema ({reason.splitlines()[0][:200]}). Simplify it.")
        self.constraint = constraint


class Grammar:
    """A grammar in llguidance's dialect of Lark, compiled for one tokenizer, and a place in it."""

    def __init__(self, tokenizer: Tokenizer, lark: str) -> None:
        from llguidance import LLMatcher, LLParserLimits

        self.example = tokenizer.encode(USUAL_JSON)  # A draft copies from it the spacing that a grammar leaves open.
        self._vocab_size = len(tokenizer)
        limits = LLParserLimits(verbose_errors=False)
        self._vocabulary = _vocabulary(tokenizer)
        self._matcher = LLMatcher(self._vocabulary, lark, log_level=0, limits=limits)
        self.start().allowed_tokens()  # A grammar that cannot even begin is refused before it joins a batch.

    def start(self) -> Self:
        """Return a copy for one completion to advance, so that many can share the work of compiling."""
        started = copy(self)
        started._matcher = self._matcher.deep_copy()
        return started

    def allowed_tokens(self) -> NDArray[np.bool_]:
        """Return which tokens may come next. A stop token may only once the text is complete."""
        bitmask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise ConstraintFailed(self, self._matcher.get_error())
        if self._matcher.is_stopped() and self._matcher.stop_reason() == "NoExtensionBias":
            raise ConstraintFailed(self, "no token can come next")
        return np.unpackbits(bitmask, count=self._vocab_size, bitorder="little").view(np.bool_)

    def forced_tokens(self) -> list[int]:
        """Return the usual tokens for the text that must come next."""
        text = self._matcher.compute_ff_bytes()
        return self.accepted(self._vocabulary.tokenize_bytes(text)) if text else []

    def accepted(self, tokens: list[int]) -> list[int]:
        """Return as many of these tokens as may come next."""
        return tokens[: self._matcher.validate_tokens(tokens)]

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)  # A failure stays in the matcher, and `allowed_tokens` reports it.


class _TokenBytes:
    """A tokenizer in the form that llguidance reads. Its tokens have the very bytes that replies are made of."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.eos_token_id = tokenizer.stop_ids[0]
        without_text = {token for token, data in enumerate(tokenizer.output_bytes) if not data}
        special = without_text | set(tokenizer.stop_ids)
        self.special_token_ids = sorted(special)  # These never match a grammar's text.
        self.tokens = [
            tokenizer.tokens[token].encode() if token in special else data
            for token, data in enumerate(tokenizer.output_bytes)
        ]
        self._single_bytes = {data[0]: token for token, data in enumerate(tokenizer.output_bytes) if len(data) == 1}
        # The marks of tool calls and reasoning are the only control tokens that a grammar's text can stand for.
        self._marks = {mark: token for mark, token in tokenizer.control.items() if token not in special}
        self._mark_pattern = re.compile(f"({'|'.join(map(re.escape, self._marks)) or '(?!)'})")
        self._tokenizer = copy(tokenizer)  # A copy, so that the cache does not keep its own key alive.

    def __call__(self, text: bytes) -> list[int]:
        """Tokenize text that a grammar forces. Text that the tokenizer would normalize is spelled byte by byte."""
        ids = []
        for piece in self._mark_pattern.split(text.decode(errors="replace")):
            ids += [self._marks[piece]] if piece in self._marks else self._tokenizer.encode(piece, continuing=True)
        if b"".join(self.tokens[token] for token in ids) == text:
            return ids
        return [self._single_bytes[byte] for byte in text]


def _vocabulary(tokenizer: Tokenizer) -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper

    if tokenizer not in _VOCABULARIES:
        wrapped = TokenizerWrapper(_TokenBytes(tokenizer))
        _VOCABULARIES[tokenizer] = LLTokenizer(wrapped, eos_token=list(tokenizer.stop_ids))
    return _VOCABULARIES[tokenizer]
