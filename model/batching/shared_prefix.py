"""Batches in which a prefix is computed once for all the completions that follow it.

A completion attends to the prefix and to itself, and its positions continue from the prefix's. So its result is the
same as if it were a sequence of its own.
"""

import math
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import torch

from ...device.kernels.cross_entropy import IGNORED
from ...device.runtime import Runtime
from .batch import Batch, DeviceBatch

TARGET_ROW_LENGTH = 256  # Longer rows would spend more on attention than they save in padding.


class LabeledCompletion(NamedTuple):
    input_ids: Sequence[int]
    labels: Sequence[int]  # One for each position; IGNORED where its output is not needed.

    @property
    def num_labels(self) -> int:
        return sum(label != IGNORED for label in self.labels)


class PrefixGroup(NamedTuple):
    """Sequences that begin alike, such as the two sides of a preference pair or the rollouts of one prompt."""

    prefix: Sequence[int]
    completions: list[LabeledCompletion]

    @property
    def num_tokens(self) -> int:
        return len(self.prefix) + sum(len(completion.input_ids) for completion in self.completions)


def next_token_group(prompt: Sequence[int], replies: Sequence[LabeledCompletion]) -> PrefixGroup:
    """Shift the replies by one, so that each position predicts its label.

    The prompt's last token moves into every completion, where it predicts the reply's first token.
    """
    shifted = [LabeledCompletion([prompt[-1], *reply.input_ids[:-1]], reply.labels) for reply in replies]
    return PrefixGroup(prompt[:-1], shifted)


def sharing_prefix(sequences: Sequence[LabeledCompletion]) -> PrefixGroup:
    """Group sequences under what they all begin with, up to the first label, such as a system prompt."""
    columns = zip(*(zip(*sequence, strict=True) for sequence in sequences), strict=False)
    shared = len(list(takewhile(lambda column: set(column) == {(column[0][0], IGNORED)}, columns)))
    completions = [LabeledCompletion(ids[shared:], labels[shared:]) for ids, labels in sequences]
    return PrefixGroup(sequences[0].input_ids[:shared], completions)


def collate_groups(groups: Sequence[PrefixGroup], runtime: Runtime) -> DeviceBatch:
    """Pack the groups into one batch, and copy it to the device."""
    return pack_groups(groups, runtime.row_multiple).to(runtime)


def pack_groups(groups: Sequence[PrefixGroup], multiple: int = 1) -> Batch:
    """Pack the groups into rows that are about equally full. The row length is rounded up to a `multiple`."""
    placements, row_sizes = _place([group.num_tokens for group in groups])
    row_length = multiple * math.ceil(max(row_sizes) / multiple)
    table = np.zeros((5, len(row_sizes), row_length), np.int64)
    input_ids, labels, position_ids, sequence_ids, completion_ids = table
    labels[:] = IGNORED
    num_completions = 0
    for index, group in enumerate(groups):
        row, start = placements[index]
        prefix_len = len(group.prefix)
        end = start + prefix_len
        sequence_ids[row, start : start + group.num_tokens] = index + 1
        input_ids[row, start:end] = group.prefix
        position_ids[row, start:end] = range(prefix_len)
        for completion in group.completions:
            num_completions += 1
            start = end
            end = start + len(completion.input_ids)
            input_ids[row, start:end] = completion.input_ids
            labels[row, start:end] = completion.labels
            position_ids[row, start:end] = range(prefix_len, prefix_len + end - start)
            completion_ids[row, start:end] = num_completions
    return Batch(
        input_ids=torch.from_numpy(input_ids),
        labels=torch.from_numpy(labels),
        sequence_ids=torch.from_numpy(sequence_ids),
        isolated=True,
        completion_ids=torch.from_numpy(completion_ids),
        position_ids=torch.from_numpy(position_ids),
    )


def _place(sizes: list[int]) -> tuple[dict[int, tuple[int, int]], list[int]]:
    """Put each group, largest first, into the emptiest row. Return each group's row and start, and each row's size."""
    num_rows = min(len(sizes), math.ceil(sum(sizes) / max(TARGET_ROW_LENGTH, *sizes)))
    row_sizes = [0] * num_rows
    placements = {}
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        row = row_sizes.index(min(row_sizes))
        placements[index] = (row, row_sizes[row])
        row_sizes[row] += sizes[index]
    return placements, row_sizes
