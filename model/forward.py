"""The forward pass that training and evaluation share: run a batch, and read the results at its labeled positions."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..device.kernels.cross_entropy import cross_entropy_sum, in_chunks, label_log_probs
from .batching.batch import DeviceBatch, check_gradient_is_safe
from .batching.shared_prefix import PrefixGroup, collate_groups
from .language_model import LanguageModel

MAX_INFERENCE_TOKENS = 8192  # The most tokens in one batch without gradients.


class LabeledStates(NamedTuple):
    hidden: Tensor  # [labels, width], in the order of `batch.labels`.
    routing: Tensor | None  # The routers' probabilities at every position, in a mixture of experts.


def labeled_states(model: LanguageModel, batch: DeviceBatch) -> LabeledStates:
    """Run the model, and keep the hidden states of the positions that have a label, since only they need logits."""
    if torch.is_grad_enabled():
        check_gradient_is_safe(batch, model.runtime)
    hidden, routing = model.backbone.run_batch(batch, model.runtime)
    hidden = hidden.flatten(0, 1)
    if batch.prefix_len:  # The prefix has no labels, and belongs to no row.
        hidden = hidden[batch.prefix_len :]
        if routing is not None:
            routing = routing[:, 0, batch.prefix_len :].unflatten(1, batch.attention_mask.shape)
    if batch.label_indices is not None:
        hidden = hidden.index_select(0, batch.label_indices)
    return LabeledStates(hidden, routing)


def token_log_probs(model: LanguageModel, batch: DeviceBatch) -> Tensor:
    """Return the log-probability of each of `batch.labels`, which is 0 at padding."""
    return next_token_log_probs(model, labeled_states(model, batch).hidden, batch.labels)


def next_token_loss(model: LanguageModel, hidden: Tensor, labels: Tensor) -> Tensor:
    """Return `F.cross_entropy(logits, labels, reduction="sum")`, without holding all the logits."""
    if not model.backbone.has_linear_head:
        return -next_token_log_probs(model, hidden, labels).sum()
    head = model.backbone.head  # [vocabulary, width]
    return cross_entropy_sum(hidden, head, labels, model.runtime.logits_chunk(len(head)))


def next_token_log_probs(
    model: LanguageModel, hidden: Tensor, labels: Tensor, temperature: float = 1, vocab_size: int | None = None
) -> Tensor:
    """Return the labels' log-probabilities at this temperature, among the first `vocab_size` tokens or all."""
    backbone = model.backbone
    head = backbone.head
    if vocab_size and vocab_size < len(head):
        head = head[:vocab_size]
    chunk = model.runtime.logits_chunk(len(head))
    if backbone.has_linear_head:  # Dividing the hidden states divides the logits.
        return label_log_probs(hidden if temperature == 1 else hidden / temperature, head, labels, chunk)

    def log_probs(hidden_chunk: Tensor, label_chunk: Tensor) -> Tensor:
        logits = backbone.logits(hidden_chunk)[:, :vocab_size]
        return -F.cross_entropy(logits / temperature, label_chunk, reduction="none")

    return in_chunks(log_probs, chunk, hidden, labels)


def completion_log_probs(model: LanguageModel, batch: DeviceBatch) -> Tensor:
    """Return each completion's log-probability, which is the sum over its labeled tokens."""
    assert batch.completion_indices is not None
    log_probs = token_log_probs(model, batch)
    return log_probs.new_zeros(batch.num_completions).index_add(0, batch.completion_indices, log_probs)


def labeled_scores(model: LanguageModel, batch: DeviceBatch) -> Tensor:
    """Return a classifier's score at each labeled position."""
    return model.backbone.scores(labeled_states(model, batch).hidden)[: batch.num_labels]


def forward_in_batches(
    model: LanguageModel, groups: Sequence[PrefixGroup], function: Callable[[LanguageModel, DeviceBatch], Tensor]
) -> Tensor:
    """Apply `function` to any number of groups without gradients. Return the concatenated results, on the CPU."""
    max_tokens = min(MAX_INFERENCE_TOKENS, model.runtime.capabilities.micro_batch_tokens)
    with torch.no_grad(), model.runtime.autocast():
        results = [function(model, collate_groups(batch, model.runtime)) for batch in _batches(groups, max_tokens)]
    return torch.cat(results).cpu() if results else torch.zeros(0)


def _batches(groups: Sequence[PrefixGroup], max_tokens: int) -> Iterator[Sequence[PrefixGroup]]:
    start = 0
    num_tokens = 0
    for index, group in enumerate(groups):
        if num_tokens and num_tokens + group.num_tokens > max_tokens:
            yield groups[start:index]
            start = index
            num_tokens = 0
        num_tokens += group.num_tokens
    if num_tokens:
        yield groups[start:]
