"""Run prefill and decoding on the device, with the KV cache and CUDA graphs. It handles token ids, and no text."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..device.kernels.cuda_graphs import CudaGraphs
from ..device.kernels.matmul import linear
from ..device.kernels.x86.library import has_kernels
from ..device.memory import free_memory
from ..device.proof.trial import Case
from ..device.runtime import Runtime
from .backbone import Backbone
from .kv_cache import cache_bytes
from .prefix_cache import RowState

IDLE_CACHE_BYTES = 1 << 28
SPARE_TOKENS = 7
SMALLEST_WINDOW = 256  # This applies on an accelerator, where each window size needs its own kernels.


class ModelRunner:
    can_rewind = True  # Whether any beginning of a row can be used again, as keys and values can.
    can_resume = True  # Whether a prompt can be read in parts, and so from where a saved row ends.

    def __init__(
        self, backbone: Backbone, runtime: Runtime, vocab_size: int, float32_logits: bool = False, graphs: bool = False
    ) -> None:
        """`float32_logits` is for recording log-probabilities, which half precision would round by several percent."""
        self._runtime = runtime
        self._vocab_size = vocab_size
        self._backbone, self._cast_weights = _in_dtype(backbone, runtime.dtype)
        self._head = backbone.head.data.to(torch.float32 if float32_logits else runtime.dtype)
        if self._head.dtype != backbone.head.dtype:
            self._cast_weights.append((self._head, backbone.head))
        self.cache = self._backbone.new_cache(runtime.device, runtime.dtype)
        can_capture = graphs and runtime.capabilities.graphs and backbone.can_capture
        self._graphs = CudaGraphs(runtime.device) if can_capture else None

    @torch.no_grad()
    def sync_weights(self) -> None:
        """Refresh the cast copies of the trained weights. They are written in place, so CUDA graphs stay valid."""
        for cast_weight, weight in self._cast_weights:
            if weight.requires_grad:
                cast_weight.copy_(weight)

    def reserve(self, rows: int, length: int) -> int:
        """Make room in the cache, and return how many of a row's slots to attend over."""
        window = self._window(length)
        if self.cache.reserve(rows, window) and self._graphs:
            self._graphs.clear()
        return window

    def rows_that_fit(self, length: int) -> int:
        """Return how many sequences of this length the cache can hold in a quarter of the free memory."""
        row_bytes = cache_bytes(self._backbone.config, self._runtime.dtype, self._window(length))
        rows = max(1, free_memory(self._runtime.device) // 4 // row_bytes)
        return 1 << rows.bit_length() - 1  # The cache grows in powers of two.

    @property
    def can_share_prefix(self) -> bool:
        return self.can_rewind and self.cache.can_share_prefix

    def spare_tokens(self, rows: int) -> int:
        """Return how many more tokens each row can bring to `decode_runs`, for little more than one token's time.

        That holds while a step is bound by reading the weights. In half precision, the text could change.
        """
        is_exact = self._runtime.dtype == torch.float32 and self.can_rewind
        is_cheap = rows == 1 and not self._backbone.config.num_experts and has_kernels(self._runtime.device)
        return SPARE_TOKENS if is_exact and is_cheap else 0

    def copy_row(self, source: int, target: int, length: int) -> None:
        """Copy a row's first `length` tokens. Unless the runner `can_rewind`, those must be all that it holds."""
        self.cache.copy_row(source, target, length)

    def save_row(self, row: int, length: int) -> RowState:
        """Return a copy of a row's first `length` tokens. The limit of `copy_row` applies."""
        return RowState([view.to("cpu", copy=True) for view in self.cache.row(row, length)])

    def load_row(self, row: int, state: RowState, length: int) -> None:
        """Fill a reserved row with the first `length` tokens of a saved one."""
        for view, saved in zip(self.cache.row(row, length), state.keys_and_values, strict=True):
            view.copy_(saved[..., :length, :])

    def share_prefix(self, prefix: Sequence[int], chunk_len: int) -> None:
        """Compute the tokens that every sequence will begin with. No sequence may be using the cache."""
        for start in range(0, len(prefix), chunk_len):
            self.prefill([0], [prefix[start : start + chunk_len]], [start])
        self.cache.share_prefix(len(prefix))
        if self._graphs:
            self._graphs.clear()

    def shrink(self) -> None:
        """Free the cache if a long prompt or a large batch has made it big. No sequence may be using it."""
        if self.cache.nbytes > IDLE_CACHE_BYTES:
            self.cache.free_rows()
            if self._graphs:
                self._graphs.clear()

    @torch.no_grad()
    def prefill(self, rows: Sequence[int], input_ids: Sequence[Sequence[int]], starts: Sequence[int]) -> None:
        """Fill these rows of the cache from runs of tokens, each with its own start position."""
        self._read_runs(rows, input_ids, starts)

    def _read_runs(self, rows: Sequence[int], input_ids: Sequence[Sequence[int]], starts: Sequence[int]) -> Tensor:
        """Add the runs to the cache, and return their hidden states.

        The runs are padded to one length. What padding leaves in the cache is overwritten before it is read.
        """
        put, round_up = self._runtime.put, self._runtime.round_up
        length = round_up(max(map(len, input_ids)))
        window = self.reserve(max(rows) + 1, max(starts) + length)
        padded = np.array([[*run, *[0] * (length - len(run))] for run in input_ids])
        repeated = np.arange(round_up(len(rows))).clip(max=len(rows) - 1)  # The last row also serves as padding.
        ids, position_ids = put(np.stack([padded, np.add.outer(starts, range(length))])[:, repeated])
        attend = self.cache.prefill_attention(position_ids, window, put(np.array(rows)[repeated]))
        with self._autocast():
            hidden: Tensor = self._backbone(ids, attend, position_ids).hidden
        return hidden

    @torch.no_grad()
    def decode(self, tokens: Sequence[int], positions: Sequence[int]) -> Tensor:
        """Return the logits that follow one more token in each of the first rows. Rows of padding may follow them."""
        rows = self._runtime.round_up(len(tokens))
        window = self.reserve(len(tokens), max(positions) + 1)
        inputs = np.zeros((2, rows, 1), np.int64)
        inputs[1] = self.cache.prefix_len  # Rows of padding use their first slot.
        inputs[:, : len(tokens), 0] = tokens, positions

        def next_logits(on_device: Tensor) -> Tensor:
            ids, position_ids = on_device
            with self._autocast():
                hidden = self._backbone(ids, self.cache.decode_attention(position_ids, window), position_ids).hidden
            return self._logits(hidden[:, 0])

        on_device = self._runtime.put(inputs)
        if self._graphs:
            sizes = (("model", str(self._backbone.config)), ("rows", rows), ("window", window))
            logits = self._graphs.run(Case(self._runtime.device, self._runtime.dtype, sizes), next_logits, on_device)
        else:
            # On a CPU, inference mode saves bookkeeping that takes a tenth of a small model's time.
            with nullcontext() if self._runtime.is_accelerator else torch.inference_mode():
                logits = next_logits(on_device)
        return logits[:, : self._vocab_size]  # An embedding table may have spare rows that stand for no token.

    @torch.no_grad()
    def decode_runs(self, runs: Sequence[Sequence[int]], starts: Sequence[int]) -> Tensor:
        """Return the logits that follow every token of a run in each of the first rows, one run after another."""
        if max(map(len, runs)) == 1:
            return ModelRunner.decode(self, [token for (token,) in runs], starts)
        hidden = self._read_runs(range(len(runs)), runs, starts)
        return self._padded_logits(torch.cat([row[: len(run)] for row, run in zip(hidden, runs, strict=False)]))

    def _logits(self, hidden: Tensor) -> Tensor:
        hidden = hidden.to(self._head.dtype)
        if self._backbone.has_linear_head:
            return linear(hidden, self._head).float()
        return self._backbone.logits(hidden)

    def _padded_logits(self, hidden: Tensor) -> Tensor:
        """Return what `decode` does, from the hidden states [rows, width] of the real rows."""
        padding = self._runtime.round_up(len(hidden)) - len(hidden)
        return self._logits(F.pad(hidden, (0, 0, 0, padding)))[:, : self._vocab_size]

    def _window(self, length: int) -> int:
        slots = length - self.cache.prefix_len
        return self._runtime.round_up(max(slots, SMALLEST_WINDOW)) if self._runtime.is_accelerator else slots

    def _autocast(self) -> torch.amp.autocast:
        return self._runtime.autocast(enabled=self._backbone.dtype != self._runtime.dtype)


def _in_dtype(model: Backbone, dtype: torch.dtype) -> tuple[Backbone, list[tuple[Tensor, Tensor]]]:
    """Return a model whose layers hold their weights in `dtype`, and each weight that was cast beside its original.

    Training keeps weights in float32, and autocast would cast every one of them again for every token. The result
    shares every weight that autocast would leave alone, so it computes what the original does under autocast.
    """
    if model.dtype == dtype:
        return model, []
    replacements: dict[int, object] = {id(shared): shared for shared in (*model.tensors(), *model.buffers())}
    cast_weights: list[tuple[Tensor, Tensor]] = []
    for weight in model.autocast_weights():
        if weight.dtype != dtype:
            cast_weight = nn.Parameter(weight.detach().to(dtype), requires_grad=False)
            replacements[id(weight)] = cast_weight
            cast_weights.append((cast_weight, weight))
    return copy.deepcopy(model, replacements).eval(), cast_weights
