"""Give each completion of a batch its next token, under its own settings, penalties and grammar."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..language_model import LanguageModel
from .completion import Completion
from .log_probs import score_tokens
from .sampling import Sampling, next_tokens, token_log_probs


class SamplingGroup(NamedTuple):
    """The completions that share their sampling settings, with the sampler's inputs on the device."""

    sampling: Sampling
    completions: list[Completion]
    rows: Tensor | None  # None if the group is the whole batch.
    draws: Tensor | None  # One uniform random number for each row. None for greedy decoding.
    seen: Tensor | None  # Each row's tokens so far. None if there is no repetition penalty.
    bias: Tensor | None  # What is added to the logits, [rows, vocabulary]. None if nothing is.


class Sampler:
    """One step's sampler. Make it before the forward pass, since a copy to the device after that would wait for it."""

    def __init__(self, model: LanguageModel, batch: Sequence[Completion], record_log_probs: bool = False) -> None:
        self._model = model
        self._batch = batch
        self._records_log_probs = record_log_probs
        # A grammar can fail here. No random number has been drawn yet, so the others can take this step again.
        self._biases = [_logit_bias(completion, len(model.tokenizer)) for completion in batch]
        rows_by_sampling: dict[Sampling, list[int]] = defaultdict(list)
        for row, completion in enumerate(batch):
            rows_by_sampling[completion.sampling].append(row)
        self._groups = [self._group(sampling, rows) for sampling, rows in rows_by_sampling.items()]

    def sample(self, logits: Tensor) -> None:
        """Append a token to each completion. `logits` has a row for each, and then the runtime's rows of padding."""
        for group in self._groups:
            self._sample_group(logits if group.rows is None else logits.index_select(0, group.rows), group)

    def _group(self, sampling: Sampling, rows: list[int]) -> SamplingGroup:
        runtime = self._model.runtime
        completions = [self._batch[row] for row in rows]
        padding = [0] * (runtime.round_up(len(rows)) - len(rows))
        indices = None
        draws = None
        seen = None
        bias = None
        if len(rows) < len(self._batch):
            indices = runtime.put(np.array(rows + padding))
        if sampling.temperature:
            draws = runtime.put(np.array([each.rng.random() for each in completions] + padding, np.float32))
        if sampling.repetition_penalty != 1:
            length = runtime.round_up(max(each.length for each in completions))
            histories = [each.prompt + each.ids for each in completions] + [[0] for _ in padding]
            seen = runtime.put(np.array([ids + ids[:1] * (length - len(ids)) for ids in histories]))
        biases = [self._biases[row] for row in rows + padding]
        if any(each is not None for each in biases):
            zeros = np.zeros(len(self._model.tokenizer), np.float32)
            bias = runtime.put(np.stack([zeros if each is None else each for each in biases]))
        return SamplingGroup(sampling, completions, indices, draws, seen, bias)

    def _sample_group(self, logits: Tensor, group: SamplingGroup) -> None:
        biased = logits if group.bias is None else logits + group.bias
        tokens = next_tokens(biased, group.sampling, group.draws, group.seen)
        if self._records_log_probs:  # float32 holds a token id exactly, so one read fetches both.
            log_probs = token_log_probs(logits, tokens, group.sampling.temperature)
            chosen, values = torch.stack([tokens.float(), log_probs]).tolist()
            for completion, log_prob in zip(group.completions, values, strict=False):
                completion.log_probs.append(log_prob)
        else:
            chosen = tokens.tolist()
        _record_scores(group.completions, logits, tokens)
        for completion, token in zip(group.completions, chosen, strict=False):
            completion.append(int(token), self._model)


def _logit_bias(completion: Completion, vocab_size: int) -> NDArray[np.float32] | None:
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
