"""Run a batch of trees, and read from it each branch's log-probability or its scores."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..dataset.trees import Tree, TreeBatch, pack_trees
from ..device.packed import tree_attention
from ..model.folder import LanguageModel
from ..model.loss import IGNORED, label_log_probs
from .likelihood import keep_labelled


class States(NamedTuple):
    """At the labelled positions, branch after branch. Some IGNORED ones may follow, as padding."""

    hidden: Tensor
    labels: Tensor
    branches: Tensor  # Counted from 0.


def pack(model: LanguageModel, trees: Sequence[Tree]) -> TreeBatch:
    return pack_trees(trees, model.runtime.row_multiple)


def branch_states(model: LanguageModel, batch: TreeBatch) -> States:
    put, attend = model.runtime.put, tree_attention(batch.trees, batch.branches, model.runtime)
    hidden = model.transformer(put(batch.ids), attend, put(batch.positions)).hidden
    places = (batch.labels.flatten() != IGNORED).nonzero().flatten()
    branches, order = (batch.branches.flatten()[places] - 1).sort(stable=True)
    multiple = max(1, batch.labels.numel() // 16) if model.runtime.is_accelerator else model.runtime.row_multiple
    hidden, labels = keep_labelled(model, hidden, batch.labels, places[order], multiple)
    return States(hidden, labels, put(torch.nn.functional.pad(branches, (0, len(labels) - len(branches)))))


def branch_log_probs(model: LanguageModel, batch: TreeBatch) -> Tensor:
    """The sum over each branch's labelled tokens."""
    hidden, labels, branches = branch_states(model, batch)
    head = model.transformer.head
    log_probs = label_log_probs(hidden, head, labels, model.runtime.logits_chunk(len(head)))
    return log_probs.new_zeros(int(batch.branches.max())).index_add(0, branches, log_probs)


def labelled_scores(model: LanguageModel, batch: TreeBatch) -> Tensor:
    """A classifier's score at each labelled position, branch after branch."""
    return model.transformer.scores(branch_states(model, batch).hidden)[: int((batch.labels != IGNORED).sum())]


def measure_all(
    model: LanguageModel, trees: Sequence[Tree], read: Callable[[LanguageModel, TreeBatch], Tensor]
) -> Tensor:
    """`read` over any number of trees, without gradients. The results are end to end, on the CPU."""
    with torch.no_grad(), model.runtime.autocast():
        parts = [
            read(model, pack(model, group)) for group in _groups(trees, min(8192, model.runtime.micro_batch_tokens))
        ]
    return torch.cat(parts).cpu() if parts else torch.zeros(0)


def _groups(trees: Sequence[Tree], most_tokens: int) -> Iterator[Sequence[Tree]]:
    start = size = 0
    for place, tree in enumerate(trees):
        if size and size + tree.size > most_tokens:
            yield trees[start:place]
            start, size = place, 0
        size += tree.size
    if size:
        yield trees[start:]
