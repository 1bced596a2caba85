"""The model's own log-probabilities, before any temperature, penalty, bias or grammar."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..language_model import LanguageModel


class ScoredToken(NamedTuple):
    token: int
    log_prob: float | None  # None for the first token of a prompt, which nothing predicts.
    top: list[tuple[int, float]]  # The likeliest tokens in its place and their log-probabilities, best first.


def score_tokens(logits: Tensor, tokens: Tensor, top: int) -> list[ScoredToken]:
    """Score one token for each row of the float32 `logits`, with the `top` likeliest tokens of that row."""
    log_probs = logits.log_softmax(dim=-1)
    own = log_probs.gather(1, tokens[:, None]).squeeze(1)
    best, best_tokens = log_probs.topk(min(top, logits.size(-1)))
    rows = zip(tokens.tolist(), own.tolist(), best_tokens.tolist(), best.tolist(), strict=True)
    return [ScoredToken(token, value, list(zip(ids, values, strict=True))) for token, value, ids, values in rows]


@torch.no_grad()
def score_prompt(model: LanguageModel, prompt: Sequence[int], top: int) -> tuple[list[ScoredToken], Tensor]:
    """Score each of a prompt's tokens in one pass. Also return the logits [1, vocabulary] of the token after it."""
    runtime = model.runtime
    vocab_size = len(model.tokenizer)
    padding = min(runtime.round_up(len(prompt)), model.context) - len(prompt)
    input_ids = runtime.put(np.array([*prompt, *[0] * padding]))
    scored = [ScoredToken(prompt[0], None, [])]
    chunk_len = runtime.logits_chunk(vocab_size)
    with runtime.autocast():
        hidden = model.backbone(input_ids[None]).hidden[0, : len(prompt)]
        for start in range(0, len(prompt), chunk_len):
            logits = model.backbone.logits(hidden[start : start + chunk_len])[:, :vocab_size]
            labels = input_ids[start + 1 : len(prompt)][:chunk_len]
            scored += score_tokens(logits[: len(labels)], labels, top)
    return scored, logits[-1:]
