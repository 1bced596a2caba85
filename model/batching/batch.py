"""A batch of token rows with their labels: first on the host, and then on the device."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...base.errors import UserError
from ...device.kernels.cross_entropy import IGNORED
from ...device.kernels.packed import Indices, Layout, causal_layout, packed_layout, prefixed_layout, unpack
from ...device.runtime import Runtime


@dataclass(frozen=True)
class DeviceBatch:
    """All that a forward pass and its loss need. It is copied before any kernel runs, so no copy has to wait."""

    input_ids: Tensor  # [rows, length]. With a prefix it is one row: the prefix, and then the rows end to end.
    position_ids: Tensor | None
    layout: Layout
    attention_mask: Tensor  # [rows, length], false at padding.
    labels_per_row: Tensor
    # The next three have one entry for each labeled position, completion after completion. Some IGNORED labels may
    # follow as padding, so that the device sees few distinct shapes.
    labels: Tensor
    label_indices: Tensor | None  # Into the flattened rows; None if every position has a label.
    completion_indices: Tensor | None  # Which completion each label belongs to, from 0.
    num_labels: int
    num_tokens: int
    num_completions: int
    source: "Batch"
    prefix_len: int = 0


@dataclass(frozen=True)
class Batch:
    """Each tensor is [rows, length] and on the host, so that counting needs nothing back from the device."""

    input_ids: Tensor
    labels: Tensor  # The token that follows each position, or IGNORED.
    sequence_ids: Tensor  # Which of its row's sequences each position belongs to, from 1; 0 is padding.
    isolated: bool  # Whether attention has to stay inside each sequence.
    # The last three are set only where sequences share a prefix, either within a row or throughout the batch.
    completion_ids: Tensor | None = None  # Which of the batch's completions a position belongs to, from 1; 0 is prefix.
    position_ids: Tensor | None = None  # In each completion, they continue from the end of the prefix.
    prefix_ids: Tensor | None = None  # [prefix length]: the tokens that come before every sequence of every row.

    @property
    def num_tokens(self) -> int:
        """The number of positions that are not padding."""
        return int(np.count_nonzero(self.sequence_ids.numpy()))

    @property
    def num_labels(self) -> int:
        return int(np.count_nonzero(self.labels.numpy() != IGNORED))

    def sequences(self, padding: bool) -> list[Indices]:
        """Return each whole sequence, prefix included, as indices into the flattened `DeviceBatch.input_ids`."""
        sequence_ids = self.sequence_ids.numpy()
        sequences = unpack(sequence_ids, None if self.completion_ids is None else self.completion_ids.numpy())
        prefix = np.arange(0 if self.prefix_ids is None else len(self.prefix_ids))
        kept = (each for each in sequences if padding or sequence_ids.flat[each[0]])
        return [np.concatenate([prefix, each + len(prefix)]) for each in kept]

    def to(self, runtime: Runtime) -> DeviceBatch:
        """Copy the batch to the device, and gather its labeled positions."""
        put = runtime.put
        sequence_ids = self.sequence_ids.numpy()
        has_label = self.labels.numpy() != IGNORED
        completion_ids = None if self.completion_ids is None else self.completion_ids.numpy()
        indices = np.flatnonzero(has_label)
        padding = (0, -len(indices) % self._label_multiple(runtime))
        completion_indices = None
        if completion_ids is not None:
            indices = indices[completion_ids.flat[indices].argsort(kind="stable")]
            completion_indices = put(np.pad(completion_ids.flat[indices] - 1, padding))
        keeps_all = completion_ids is None and has_label.all()
        labels = self.labels.numpy().flat[indices]
        input_ids, position_ids = self._model_inputs()
        return DeviceBatch(
            input_ids=put(input_ids),
            position_ids=None if position_ids is None else put(position_ids),
            layout=self._layout(runtime),
            attention_mask=put(sequence_ids > 0),
            labels_per_row=put(has_label.sum(axis=1)),
            labels=put(labels if keeps_all else np.pad(labels, padding, constant_values=IGNORED)),
            label_indices=None if keeps_all else put(np.pad(indices, padding)),
            completion_indices=completion_indices,
            num_labels=len(indices),
            num_tokens=self.num_tokens,
            num_completions=0 if completion_ids is None else int(completion_ids.max()),
            source=self,
            prefix_len=0 if self.prefix_ids is None else len(self.prefix_ids),
        )

    def _model_inputs(self) -> tuple[Tensor, Tensor | None]:
        """Return the token ids and their positions, with the batch's prefix before them if it has one."""
        if self.prefix_ids is None:
            return self.input_ids, self.position_ids
        assert self.position_ids is not None
        input_ids = torch.cat([self.prefix_ids, self.input_ids.flatten()])
        position_ids = torch.cat([torch.arange(len(self.prefix_ids)), self.position_ids.flatten()])
        return input_ids[None], position_ids[None]

    def _layout(self, runtime: Runtime) -> Layout:
        sequence_ids = self.sequence_ids.numpy()
        if self.prefix_ids is not None:
            return prefixed_layout(sequence_ids, len(self.prefix_ids), runtime)
        if not self.isolated:
            return causal_layout(len(sequence_ids))
        completion_ids = None if self.completion_ids is None else self.completion_ids.numpy()
        return packed_layout(sequence_ids, completion_ids, runtime)

    def _label_multiple(self, runtime: Runtime) -> int:
        """Return what the number of labels is rounded up to, since each new shape costs memory for its kernels."""
        if self.completion_ids is not None and not runtime.is_accelerator:
            return runtime.row_multiple
        return max(1, self.labels.numel() // 16)


def check_gradient_is_safe(batch: DeviceBatch, runtime: Runtime) -> None:
    """Refuse to train on more tokens at once than the device sums correctly. A weight's gradient sums over them."""
    tokens = batch.input_ids.numel()
    limit = runtime.capabilities.max_reduction
    if tokens > limit:
        raise UserError(
            f"One forward pass would hold {tokens:,} tokens, and this device computes wrong gradients past {limit:,}. "
            "Lower --max_seq_len or --batch_size; in reinforcement learning, --max_gen_len or --num_generations."
        )
