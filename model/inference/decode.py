"""Give each completion of a batch its next token, under its own settings, penalties and grammar."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..language_model import LanguageModel
from .completion import Completion
from .log_probs import score_tokens
from .sampling import Sampling, next_tokens, sampled_log_probs

Bias = NDArray[np.float32] | None  # What is added to one completion's logits, if anything is.


class SamplingGroup:
    """The rows of a batch that share their sampling settings, with the inputs of `next_tokens` on the device."""

    def __init__(self, model: LanguageModel, batch: Sequence[Completion], biases: dict[int, Bias]) -> None:
        """`biases` has a key for each of the group's rows."""
        runtime = model.runtime
        self._model = model
        self._completions = completions = [batch[row] for row in biases]
        self._sampling = sampling = completions[0].sampling
        padding = [0] * (runtime.round_up(len(completions)) - len(completions))
        self._rows = runtime.put(np.array([*biases, *padding])) if len(completions) < len(batch) else None
        self._draws = self._seen = self._bias = None
        if sampling.temperature:
            self._draws = runtime.put(np.array([each.rng.random() for each in completions] + padding, np.float32))
        if sampling.repetition_penalty != 1:
            length = runtime.round_up(max(each.length for each in completions))
            histories = [each.prompt + each.ids for each in completions] + [[0] for _ in padding]
            self._seen = runtime.put(np.array([ids + ids[:1] * (length - len(ids)) for ids in histories]))
        if any(bias is not None for bias in biases.values()):
            zeros = np.zeros(len(model.tokenizer), np.float32)
            stacked = [zeros if bias is None else bias for bias in biases.values()] + [zeros] * len(padding)
            self._bias = runtime.put(np.stack(stacked))

    def sample(self, logits: Tensor, record_log_probs: bool = False) -> None:
        """Append a token to each completion. `logits` has the whole batch's rows, and then the runtime's padding."""
        if self._rows is not None:
            logits = logits.index_select(0, self._rows)
        biased = logits if self._bias is None else logits + self._bias
        tokens = next_tokens(biased, self._sampling, self._draws, self._seen)
        if record_log_probs:  # float32 holds a token id exactly, so one read fetches both.
            log_probs = sampled_log_probs(logits, tokens, self._sampling.temperature)
            chosen, values = torch.stack([tokens.float(), log_probs]).tolist()
            for completion, log_prob in zip(self._completions, values, strict=False):
                completion.log_probs.append(log_prob)
        else:
            chosen = tokens.tolist()
        _record_scores(self._completions, logits, tokens)
        for completion, token in zip(self._completions, chosen, strict=False):
            completion.append(int(token), self._model)


def sampling_groups(model: LanguageModel, batch: Sequence[Completion], rows: Sequence[int]) -> list[SamplingGroup]:
    """Prepare to sample these rows. Do so before the forward pass, since a copy to the device would wait for it."""
    biases: dict[Sampling, dict[int, Bias]] = defaultdict(dict)
    for row in rows:  # A grammar can fail here. No random number has been drawn yet, so the others lose nothing.
        biases[batch[row].sampling][row] = _logit_bias(batch[row], len(model.tokenizer))
    return [SamplingGroup(model, batch, group) for group in biases.values()]


def _logit_bias(completion: Completion, vocab_size: int) -> Bias:
    """Return what to add to a completion's logits, or None. The penalties count the reply's tokens only."""
    sampling = completion.sampling
    requested = completion.options.logit_bias
    has_penalty = bool(completion.ids and (sampling.presence_penalty or sampling.frequency_penalty))
    if not (requested or has_penalty or completion.constraint):
        return None
    bias = np.zeros(vocab_size, np.float32)
    if requested:
        bias[list(requested)] = list(requested.values())
    if has_penalty:
        tokens, counts = np.unique(completion.ids, return_counts=True)
        bias[tokens] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    if completion.constraint:
        bias[~completion.constraint.allowed_tokens()] = -np.inf
    return bias


def _record_scores(completions: list[Completion], logits: Tensor, tokens: Tensor) -> None:
    """Score the new token of each completion that asks for it."""
    tops = [completion.options.top_log_probs for completion in completions]
    if all(top is None for top in tops):
        return
    scores = score_tokens(logits, tokens, max(top or 0 for top in tops))
    for completion, top, score in zip(completions, tops, scores, strict=False):
        if top is not None:
            completion.scored.append(score._replace(top=score.top[:top]))
