"""Write log-probabilities in OpenAI's two formats, that of chat and that of /v1/completions."""

import codecs
from collections.abc import Sequence
from typing import Any

from ...model.inference.log_probs import ScoredToken
from ...text.tokenizer import Tokenizer


def spell(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """Return the text of some tokens, with control tokens written out."""
    return b"".join(_bytes(tokenizer, token) for token in ids).decode(errors="replace")


def chat_logprobs(tokenizer: Tokenizer, scored: Sequence[ScoredToken]) -> dict[str, Any]:
    """Return a chat choice's `logprobs`. The token that ends the reply is left out, as it is from the text."""

    def entry(token: int, log_prob: float | None) -> dict[str, Any]:
        return {"token": _name(tokenizer, token), "logprob": log_prob, "bytes": list(tokenizer.output_bytes[token])}

    content = [
        entry(token, log_prob) | {"top_logprobs": [entry(*other) for other in top]}
        for token, log_prob, top in scored
        if token not in tokenizer.stop_ids
    ]
    return {"content": content, "refusal": None}


class TextLogProbs:
    """The `logprobs` of one choice of /v1/completions, as they grow. Every sampled token is listed."""

    def __init__(self, tokenizer: Tokenizer, echo: str) -> None:
        self._tokenizer = tokenizer
        self._echo_length = len(echo)
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._offset = 0  # Where the next token begins in the choice's text, in characters.
        self.whole: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}

    def add(self, prompt: Sequence[ScoredToken], sampled: Sequence[ScoredToken]) -> dict[str, list[Any]]:
        """Add the echoed prompt's tokens and newly sampled ones, and return the part that they make up."""
        tokenizer = self._tokenizer
        offsets = []
        if prompt:
            starts = [self._advance(_bytes(tokenizer, each.token)) for each in prompt]
            self._advance(b"", final=True)
            added = self._offset - self._echo_length  # The tokenizer may put a BOS token or a space before the text.
            offsets = [max(0, start - added) for start in starts]
            self._offset = self._echo_length
        offsets += [self._advance(tokenizer.output_bytes[each.token]) for each in sampled]
        scored = [*prompt, *sampled]
        part: dict[str, list[Any]] = {
            "tokens": [_name(tokenizer, each.token) for each in scored],
            "token_logprobs": [each.log_prob for each in scored],
            "top_logprobs": [self._top(each) for each in scored],
            "text_offset": offsets,
        }
        for key, values in part.items():
            self.whole[key] += values
        return part

    def _advance(self, data: bytes, final: bool = False) -> int:
        """Pass over a token's bytes, and return the offset at which it began."""
        start = self._offset
        self._offset += len(self._decoder.decode(data, final))
        return start

    def _top(self, scored: ScoredToken) -> dict[str, float] | None:
        """Return the likeliest tokens and the token itself. Of two with the same text, the likelier one stays."""
        if scored.log_prob is None:
            return None
        top: dict[str, float] = {}
        for token, log_prob in [*scored.top, (scored.token, scored.log_prob)]:
            top.setdefault(_name(self._tokenizer, token), log_prob)
        return top


def _bytes(tokenizer: Tokenizer, token: int) -> bytes:
    return tokenizer.output_bytes[token] or tokenizer.tokens[token].encode()


def _name(tokenizer: Tokenizer, token: int) -> str:
    """Return a token's text. One that holds part of a character is written as OpenAI writes it, in escapes."""
    data = _bytes(tokenizer, token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
