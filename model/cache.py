"""The keys and values of the tokens seen so far, so that each new token costs one position's work."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ..device.attention import Attend, masked_attention
from .config import ModelConfig


class KVCache:
    """One preallocated block, written in place. Each row has a length of its own, so no prompt is padded."""

    def __init__(self, config: ModelConfig, device: torch.device, dtype: torch.dtype) -> None:
        # [layers, key or value, rows, heads, positions, head_dim]
        shape = (config.num_hidden_layers, 2, 0, config.num_key_value_heads, 0, config.head_dim)
        self.block = torch.zeros(shape, device=device, dtype=dtype)

    def reserve(self, rows: int, length: int) -> bool:
        """Make room, in powers of two so that this is rare. Returns whether the block had to be replaced."""
        held = (self.block.size(2), self.block.size(4))
        more_rows, more_length = (
            max(0, (1 << (need - 1).bit_length()) - have) for need, have in zip((rows, length), held, strict=True)
        )
        if more_rows or more_length:
            self.block = F.pad(self.block, (0, 0, 0, more_length, 0, 0, 0, more_rows))
        return bool(more_rows or more_length)

    def copy_row(self, source: int, target: int, length: int) -> None:
        self.block[:, :, target, :, :length] = self.block[:, :, source, :, :length]

    def attention(self, positions: Tensor, window: int, rows: Tensor | None = None) -> list[Attend]:
        """For each layer: store the new tokens at `positions` [rows, tokens], then attend over the first `window`.

        Without `rows`, they are the first ones, which are read where they lie.
        """
        visible = torch.arange(window, device=positions.device) <= positions[:, None, :, None]
        layers = self.block[:, :, : len(positions) if rows is None else None, :, :window]
        return [partial(_store_and_attend, layer, rows, positions, visible) for layer in layers]


def _store_and_attend(
    layer: Tensor, rows: Tensor | None, positions: Tensor, visible: Tensor, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    keys, values = layer
    if rows is None:
        places = positions[:, None, :, None].expand_as(key)
        return masked_attention(query, keys.scatter_(2, places, key), values.scatter_(2, places, value), visible)
    keys[rows[:, None], :, positions], values[rows[:, None], :, positions] = key.transpose(1, 2), value.transpose(1, 2)
    return masked_attention(query, keys[rows], values[rows], visible)


def cache_bytes(config: ModelConfig, dtype: torch.dtype, length: int) -> int:
    """Of one row."""
    width = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    return width * dtype.itemsize << (length - 1).bit_length()
