"""Write log-probabilities in OpenAI's two formats, that of chat and that of /v1/completions."""

import codecs
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from ...model.inference.completion import Completion
from ...model.inference.log_probs import ScoredToken
from ...text.tokenizer import Tokenizer


def spell(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """Return the text of some tokens, with control tokens written out."""
    return b"".join(_bytes(tokenizer, token) for token in ids).decode(errors="replace")


def chat_logprobs(tokenizer: Tokenizer, completion: Completion, new: slice) -> dict[str, Any]:
    """Return a chat choice's `logprobs`. The token that ends the reply is left out, as it is from the text."""

    def entry(token: int, log_prob: float | None) -> dict[str, Any]:
        return {"token": _name(tokenizer, token), "logprob": log_prob, "bytes": list(tokenizer.output_bytes[token])}

    content = [
        entry(token, log_prob) | {"top_logprobs": [entry(*other) for other in top]}
        for token, log_prob, top in completion.scored[new]
        if token not in tokenizer.stop_ids
    ]
    return {"content": content, "refusal": None}


def text_logprobs(tokenizer: Tokenizer, completion: Completion, new: slice, echo: str) -> dict[str, list[Any]]:
    """Return the `logprobs` of a choice of /v1/completions for its `new` tokens. The first have the prompt's too."""
    earlier = b"".join(tokenizer.output_bytes[token] for token in completion.ids[: new.start])
    starts = _starts([earlier, *(tokenizer.output_bytes[token] for token in completion.ids[new])])[1:]
    scored, offsets = completion.scored[new], [len(echo) + start for start in starts]
    if completion.scored_prompt and not new.start:
        added = len(spell(tokenizer, completion.prompt)) - len(echo)  # The tokenizer may add a BOS token or a space.
        starts = _starts([_bytes(tokenizer, token) for token in completion.prompt])
        scored, offsets = completion.scored_prompt + scored, [max(0, start - added) for start in starts] + offsets
    return {
        "tokens": [_name(tokenizer, each.token) for each in scored],
        "token_logprobs": [each.log_prob for each in scored],
        "top_logprobs": [_top(tokenizer, each) for each in scored],
        "text_offset": offsets,
    }


def _starts(pieces: list[bytes]) -> list[int]:
    """Return where each piece begins in their joined text, in characters."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    return list(accumulate((len(decoder.decode(piece)) for piece in pieces[:-1]), initial=0))


def _top(tokenizer: Tokenizer, scored: ScoredToken) -> dict[str, float] | None:
    """Return the likeliest tokens and the token itself. Of two with the same text, the likelier one stays."""
    if scored.log_prob is None:
        return None
    top: dict[str, float] = {}
    for token, log_prob in [*scored.top, (scored.token, scored.log_prob)]:
        top.setdefault(_name(tokenizer, token), log_prob)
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
