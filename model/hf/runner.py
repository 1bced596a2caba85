"""Generate with a model that keeps more than keys and values, or whose attention Kindling's KV cache cannot serve.

A recurrent state sums up every token so far. So it cannot be rewound, and no padding may pass through it.
"""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from ..prefix_cache import RowState
from ..runner import ModelRunner
from .backbone import FastPaths, HfBackbone

STATE_NAMES = ("conv_states", "recurrent_states")


class RecurrentState(DynamicCache):
    """transformers' cache for the recurrent layers alone. Keys and values pass through it to Kindling's KV cache."""

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key_states, value_states

    def slots(self) -> Iterator[tuple[dict[int, Tensor], int]]:
        """Yield the dict and the key of each state tensor, which is [rows, ...]."""
        for layer in self.layers:
            for states in (getattr(layer, name, {}) for name in STATE_NAMES):
                yield from ((states, key) for key in states if states[key] is not None)

    def with_tensors(self, tensors: Sequence[Tensor]) -> "RecurrentState":
        """Return a copy that holds these tensors instead."""
        return copy.deepcopy(self, {id(old): new for old, new in zip(self.tensors(), tensors, strict=True)})

    def copied_to(self, device: torch.device) -> "RecurrentState":
        return self.with_tensors([tensor.to(device, copy=True) for tensor in self.tensors()])

    def tensors(self) -> list[Tensor]:
        return [states[key] for states, key in self.slots()]


class RecurrentRunner(ModelRunner):
    """Prompts are read one at a time. To decode, the rows' states are stacked into one batch."""

    can_rewind = False
    _backbone: HfBackbone

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._states: dict[int, RecurrentState] = {}
        self._stacked: tuple[int, RecurrentState] | None = None  # While it is set, it is newer than its rows' states.

    def copy_row(self, source: int, target: int, length: int) -> None:
        super().copy_row(source, target, length)
        self._unstack()
        if length:
            self._states[target] = copy.deepcopy(self._states[source])

    def save_row(self, row: int, length: int) -> RowState:
        self._unstack()
        recurrent = self._states[row].copied_to(torch.device("cpu"))
        recurrent_bytes = sum(tensor.nbytes for tensor in recurrent.tensors())
        return RowState(super().save_row(row, length).keys_and_values, recurrent, recurrent_bytes)

    def load_row(self, row: int, state: RowState, length: int) -> None:
        super().load_row(row, state, length)
        self._unstack()
        self._states[row] = state.recurrent.copied_to(self._runtime.device)

    def shrink(self) -> None:
        super().shrink()
        self._states.clear()
        self._stacked = None

    @torch.no_grad()
    def prefill(self, rows: Sequence[int], input_ids: Sequence[Sequence[int]], starts: Sequence[int]) -> None:
        for row, ids, start in zip(rows, input_ids, starts, strict=True):
            self._extend(row, ids, start)

    @torch.no_grad()
    def decode(self, tokens: Sequence[int], positions: Sequence[int]) -> Tensor:
        rows = len(tokens)
        if 0 in positions:  # A row that has no state yet cannot be stacked with the others.
            hidden = torch.cat([self._extend(row, [tokens[row]], positions[row]) for row in range(rows)])
            return self._padded_logits(hidden)
        window = self.reserve(rows, max(positions) + 1)
        ids, position_ids = self._runtime.put(np.array([tokens, positions])[..., None])
        attend = self.cache.decode_attention(position_ids, window)
        with self._autocast():
            hidden = self._backbone(ids, attend, position_ids, cache=self._stack(rows)).hidden
        return self._padded_logits(hidden[:, 0])

    def _extend(self, row: int, ids: Sequence[int], start: int) -> Tensor:
        """Run more tokens of one row, and return the last one's hidden state as [1, width]."""
        self._unstack()
        if start == 0:
            self._states[row] = RecurrentState(config=self._backbone.hf_config)
        put = self._runtime.put
        window = self.reserve(row + 1, start + len(ids))
        input_ids, position_ids = put(np.array([[ids], [range(start, start + len(ids))]]))
        attend = self.cache.prefill_attention(position_ids, window, put(np.array([row])))
        with self._autocast():
            hidden: Tensor = self._backbone(input_ids, attend, position_ids, cache=self._states[row]).hidden
        return hidden[:, -1]

    def _stack(self, rows: int) -> RecurrentState:
        if not self._stacked or self._stacked[0] != rows:
            self._unstack()
            by_slot = zip(*(self._states[row].tensors() for row in range(rows)), strict=True)
            self._stacked = (rows, self._states[0].with_tensors([torch.cat(tensors) for tensors in by_slot]))
        return self._stacked[1]

    def _unstack(self) -> None:
        if self._stacked:
            rows, stacked = self._stacked
            for row in range(rows):
                for (states, key), tensor in zip(self._states[row].slots(), stacked.tensors(), strict=True):
                    states[key].copy_(tensor[row : row + 1])
            self._stacked = None


@dataclass
class _Sequence:
    ids: list[int] = field(default_factory=list)
    cache: Any = None


class SequentialRunner(ModelRunner):
    """Each row has one of transformers' own caches, and runs by itself. Without a cache, it is computed again whole."""

    can_rewind = False
    can_resume = False
    _backbone: HfBackbone

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._sequences: dict[int, _Sequence] = {}

    def reserve(self, rows: int, length: int) -> int:
        return length

    def copy_row(self, source: int, target: int, length: int) -> None:
        if length:
            self._sequences[target] = copy.deepcopy(self._sequences[source])

    def shrink(self) -> None:
        self._sequences.clear()

    def prefill(self, rows: Sequence[int], input_ids: Sequence[Sequence[int]], starts: Sequence[int]) -> None:
        """Only note the tokens, for `decode` to read at once. Some caches go wrong if a prompt comes in chunks."""
        for row, ids, start in zip(rows, input_ids, starts, strict=True):
            self._sequences[row] = _Sequence((self._sequences[row].ids[:start] if start else []) + list(ids))

    @torch.no_grad()
    def decode(self, tokens: Sequence[int], positions: Sequence[int]) -> Tensor:
        states = [self._decode_row(row, token, positions[row]) for row, token in enumerate(tokens)]
        return self._padded_logits(torch.cat(states))

    def _decode_row(self, row: int, token: int, position: int) -> Tensor:
        """Return the hidden state of one more token, as [1, width]."""
        if position == 0:
            self._sequences[row] = _Sequence()
        sequence = self._sequences[row]
        sequence.ids.append(token)
        if position == self._backbone.config.short_rope_limit:  # The rotation of all earlier keys changes here.
            sequence.cache = None
        start = 0 if sequence.cache is None else position
        input_ids, positions = self._runtime.put(np.array([[sequence.ids[start:]], [range(start, position + 1)]]))
        use_cache = self._backbone.fast.cached_decoding
        with self._autocast():
            hidden, sequence.cache = self._backbone.decode(input_ids, positions, sequence.cache, use_cache)
        return hidden[:, -1]


def fastest_runner(fast: FastPaths) -> type[ModelRunner]:
    if not fast.batched_decoding:
        return SequentialRunner
    return RecurrentRunner if fast.has_state else ModelRunner
