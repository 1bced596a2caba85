"""The prefix cache keeps the KV cache of earlier sequences, so that a prompt that begins like one is not read again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

MAX_ENTRIES = 256  # Every prompt is compared with all of them.


@dataclass(frozen=True)
class RowState:
    """A copy of one row of the KV cache. It is in the CPU's memory, so it takes none of a GPU's."""

    keys_and_values: list[Tensor]  # Each is [layers, key or value, heads, positions, head_dim].
    recurrent: Any = None  # The state of the recurrent layers. It sums up every token, so no shorter part can be used.
    recurrent_bytes: int = 0

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.keys_and_values) + self.recurrent_bytes


@dataclass(frozen=True, eq=False)
class Entry:
    ids: NDArray[np.int64]
    state: RowState

    def shared_length(self, ids: NDArray[np.int64]) -> int:
        """Return how many of the first tokens are equal."""
        length = min(len(ids), len(self.ids))
        different = np.flatnonzero(ids[:length] != self.ids[:length])
        return int(different[0]) if len(different) else length

    def usable_length(self, ids: NDArray[np.int64]) -> int:
        shared = self.shared_length(ids)
        return shared if self.state.recurrent is None or shared == len(self.ids) else 0


class Hit(NamedTuple):
    state: RowState
    length: int


class PrefixCache:
    """The sequences that were used least recently are dropped first.

    It belongs to one loaded model, whose weights must not change. So training never has one.
    """

    def __init__(self, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._entries: list[Entry] = []  # The most recently used comes last.

    @property
    def nbytes(self) -> int:
        return sum(entry.state.nbytes for entry in self._entries)

    def find(self, ids: Sequence[int]) -> Hit | None:
        """Return the state that covers the longest beginning of these tokens."""
        wanted = np.array(ids, np.int64)
        best = max(reversed(self._entries), key=lambda entry: entry.usable_length(wanted), default=None)
        if best is None or not (length := best.usable_length(wanted)):
            return None
        self._entries.remove(best)
        self._entries.append(best)
        return Hit(best.state, length)

    def shared_length(self, ids: Sequence[int]) -> int:
        """Return the longest beginning that these tokens share with a kept sequence, whether it can be used or not."""
        wanted = np.array(ids, np.int64)
        return max((entry.shared_length(wanted) for entry in self._entries), default=0)

    def add(self, ids: Sequence[int], state: RowState) -> None:
        """Keep the state that follows these tokens, in place of the entries that it makes needless."""
        if state.nbytes > self.max_bytes:
            return
        new = Entry(np.array(ids, np.int64), state)
        self._entries = [entry for entry in self._entries if new.usable_length(entry.ids) < len(entry.ids)]
        self._entries.append(new)
        while len(self._entries) > MAX_ENTRIES or self.nbytes > self.max_bytes:
            del self._entries[0]
