"""The KV cache stores the keys and values of earlier tokens, so each new token costs one position's work."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..device.kernels.attention import Kernel, additive_mask, masked_attention
from ..device.kernels.packed import Attend
from ..device.kernels.prefix_attention import ATTENTION_WITH_PREFIX
from ..formats.config import Config


class CacheShape(NamedTuple):
    kv_heads: int
    head_dim: int
    sliding_window: int | None = None


class KVCache:
    """The cache is one preallocated tensor, written in place. Each row has its own length, so no prompt is padded.

    The rows may share a prefix, which is stored once. A row then holds only the positions that follow it.
    """

    def __init__(self, layers: int, shape: CacheShape, device: torch.device, dtype: torch.dtype) -> None:
        # [layers, key or value, rows, heads, positions, head_dim]
        self.block = torch.zeros((layers, 2, 0, shape.kv_heads, 0, shape.head_dim), device=device, dtype=dtype)
        self.sliding_window = shape.sliding_window
        self.prefix: Tensor | None = None  # [layers, key or value, heads, positions, head_dim], in float32.
        self.prefix_len = 0

    @property
    def nbytes(self) -> int:
        return self.block.nbytes

    @property
    def bytes_per_token(self) -> int:
        layers, _, _, kv_heads, _, head_dim = self.block.shape
        return 2 * layers * kv_heads * head_dim * self.block.element_size()

    @property
    def can_share_prefix(self) -> bool:
        """Every row sees all of a shared prefix, which a sliding window would not allow."""
        return self.sliding_window is None

    def share_prefix(self, length: int) -> None:
        """Make the first row's first `length` positions the prefix of every row, and empty the rows."""
        self.prefix = self.block[:, :, 0, :, :length].to(
            torch.float32, copy=True, memory_format=torch.contiguous_format
        )
        self.prefix_len = length
        self.free_rows()

    def free_rows(self) -> None:
        self.block = self.block[:, :, :0, :, :0].clone()

    def reserve(self, rows: int, length: int) -> bool:
        """Grow the cache if needed, in powers of two so that this is rare. Return whether it was reallocated."""
        layers, _, old_rows, kv_heads, old_length, head_dim = self.block.shape
        rows, length = max(old_rows, _power_of_two(rows)), max(old_length, _power_of_two(length))
        if (rows, length) == (old_rows, old_length):
            return False
        grown = self.block.new_zeros(layers, 2, rows, kv_heads, length, head_dim)  # `F.pad` would warn on a Mac.
        grown[:, :, :old_rows, :, :old_length] = self.block
        self.block = grown
        return True

    def copy_row(self, source: int, target: int, length: int) -> None:
        """Copy a sequence of `length` tokens, which counts the shared prefix."""
        end = length - self.prefix_len
        self.block[:, :, target, :, :end] = self.block[:, :, source, :, :end]

    def row(self, row: int, length: int) -> list[Tensor]:
        """Return views of a row's first keys and values."""
        return [self.block[:, :, row, :, :length]]

    def prefill_attention(self, position_ids: Tensor, window: int, rows: Tensor) -> list[Attend]:
        """Return each layer's attention for new tokens at `position_ids` [rows, length] of the given cache rows.

        It stores their keys and values, and then attends over the prefix and the rows' first `window` slots.
        """
        slots = self._slots(position_ids)
        mask = self._mask(slots, window)
        layers = zip(self._kernels(), self.block[..., :window, :], strict=True)
        return [partial(_prefill, kernel, layer, rows, slots, mask) for kernel, layer in layers]

    def decode_attention(self, position_ids: Tensor, window: int) -> list[Attend]:
        """Return each layer's attention for one new token in each of the first rows. It reads the cache in place."""
        rows = len(position_ids)
        slots = self._slots(position_ids)
        mask = self._mask(slots, window)
        keys, values = self.block[:, :, :rows, :, :window].unbind(1)
        index = slots.view(rows, 1, 1, 1).expand(rows, keys.size(2), 1, keys.size(4))
        layers = zip(self._kernels(), keys.unbind(), values.unbind(), strict=True)
        return [partial(_decode, *layer, index, mask) for layer in layers]

    def _slots(self, position_ids: Tensor) -> Tensor:
        """Return where in their rows these positions are stored."""
        return position_ids - self.prefix_len if self.prefix_len else position_ids

    def _kernels(self) -> list[Kernel]:
        if self.prefix is None:
            return [masked_attention] * len(self.block)
        return [partial(ATTENTION_WITH_PREFIX, layer) for layer in self.prefix]

    def _mask(self, slots: Tensor, window: int) -> Tensor:
        keys = torch.arange(window, device=slots.device)
        queries = slots[:, None, :, None]
        visible = keys <= queries
        if self.sliding_window:
            visible &= keys > queries - self.sliding_window
        return additive_mask(visible, self.block.dtype)


class MixedCache:
    """The KV cache of a model whose layers differ. It has one `KVCache` for each shape, and the same methods."""

    def __init__(self, shapes: Sequence[CacheShape], device: torch.device, dtype: torch.dtype) -> None:
        self._shapes = shapes
        self._parts = {shape: KVCache(layers, shape, device, dtype) for shape, layers in Counter(shapes).items()}
        self.prefix_len = 0

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts.values())

    @property
    def bytes_per_token(self) -> int:
        return sum(part.bytes_per_token for part in self._parts.values())

    @property
    def can_share_prefix(self) -> bool:
        return all(part.can_share_prefix for part in self._parts.values())

    def share_prefix(self, length: int) -> None:
        self.prefix_len = length
        for part in self._parts.values():
            part.share_prefix(length)

    def free_rows(self) -> None:
        for part in self._parts.values():
            part.free_rows()

    def reserve(self, rows: int, length: int) -> bool:
        reallocated = [part.reserve(rows, length) for part in self._parts.values()]
        return any(reallocated)

    def copy_row(self, source: int, target: int, length: int) -> None:
        for part in self._parts.values():
            part.copy_row(source, target, length)

    def row(self, row: int, length: int) -> list[Tensor]:
        return [view for part in self._parts.values() for view in part.row(row, length)]

    def prefill_attention(self, position_ids: Tensor, window: int, rows: Tensor) -> list[Attend]:
        return self._in_layer_order(lambda part: part.prefill_attention(position_ids, window, rows))

    def decode_attention(self, position_ids: Tensor, window: int) -> list[Attend]:
        return self._in_layer_order(lambda part: part.decode_attention(position_ids, window))

    def _in_layer_order(self, attention: Callable[[KVCache], list[Attend]]) -> list[Attend]:
        layers = {shape: iter(attention(part)) for shape, part in self._parts.items()}
        return [next(layers[shape]) for shape in self._shapes]


Cache = KVCache | MixedCache


def _prefill(
    kernel: Kernel, layer: Tensor, rows: Tensor, slots: Tensor, mask: Tensor, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    keys, values = layer
    keys[rows[:, None], :, slots] = key.unflatten(0, slots.shape)
    values[rows[:, None], :, slots] = value.unflatten(0, slots.shape)
    by_row = query.unflatten(0, slots.shape).transpose(1, 2)
    return kernel(by_row, keys[rows], values[rows], mask).transpose(1, 2).flatten(0, 1)


def _decode(
    kernel: Kernel, keys: Tensor, values: Tensor, index: Tensor, mask: Tensor, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    rows, kv_heads, head_dim = key.shape
    keys.scatter_(2, index, key.unsqueeze(2))
    values.scatter_(2, index, value.unsqueeze(2))
    # The query heads that share a key-value head are treated as its query positions, so the cache is read once.
    return kernel(query.view(rows, kv_heads, -1, head_dim), keys, values, mask).flatten(1, 2)


def cache_bytes(config: Config, dtype: torch.dtype, length: int) -> int:
    """Return the cache's size in bytes for one sequence."""
    width = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return width * dtype.itemsize * _power_of_two(length)


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
