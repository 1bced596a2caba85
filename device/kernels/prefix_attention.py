"""Attention over a KV cache whose rows share a prefix, which is stored and read only once."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..capabilities import capabilities
from ..proof.fast_path import FastPath
from ..proof.trial import Draw
from .attention import plain_attention
from .matmul import sliced_matmul


def _attend_with_copies(prefix: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """Put `prefix` [key or value, kv_heads, positions, head_dim] before every row's keys and values, and attend."""
    shared = prefix.to(key.dtype)[:, None].expand(-1, len(key), -1, -1, -1)
    key, value = torch.cat([shared, torch.stack([key, value])], dim=3)
    return plain_attention(query, key, value, F.pad(mask, (prefix.size(2), 0)))


def _attend_with_prefix(prefix: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """Take the rows in slices, so that the scores stay small enough for a CPU's cache."""
    scores_per_row = query.size(1) * query.size(2) * (prefix.size(2) + key.size(2))
    rows = max(1, capabilities(query.device).working_set // 4 // scores_per_row)
    slices = zip(query.split(rows), key.split(rows), value.split(rows), mask.split(rows), strict=True)
    return torch.cat([_attend_slice(prefix, *tensors) for tensors in slices])


def _attend_slice(prefix: Tensor, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """Compute attention in float32. All rows' queries meet the prefix in one product, so it is never copied."""
    prefix_key, prefix_value = prefix  # [kv_heads, prefix_len, head_dim]
    rows, heads, length, head_dim = query.shape
    kv_heads, prefix_len, _ = prefix_key.shape
    with torch.amp.autocast(query.device.type, enabled=False):
        grouped = (query.float() * head_dim**-0.5).reshape(rows, kv_heads, -1, head_dim)
        own_scores = (grouped @ key.float().mT).view(rows, heads, length, -1) + mask
        own_scores = own_scores.view(rows, kv_heads, -1, key.size(2)).transpose(0, 1).flatten(1, 2)
        prefix_scores = grouped.transpose(0, 1).flatten(1, 2) @ prefix_key.mT  # [kv_heads, queries, prefix_len]
        weights = torch.cat([prefix_scores, own_scores], dim=-1).softmax(dim=-1)
        from_prefix = sliced_matmul(weights[..., :prefix_len], prefix_value).unflatten(1, (rows, -1)).transpose(0, 1)
        from_own = sliced_matmul(weights[..., prefix_len:].unflatten(1, (rows, -1)).transpose(0, 1), value.float())
    mixed: Tensor = from_own + from_prefix
    return mixed.reshape(query.shape).to(query.dtype)


def _example(draw: Draw) -> tuple[Tensor, ...]:
    return draw(2, 2, 19, 32), draw(3, 4, 5, 32), draw(3, 2, 7, 32), draw(3, 2, 7, 32), draw(3, 1, 5, 7)


ATTENTION_WITH_PREFIX = FastPath("attention with a shared prefix", _attend_with_prefix, _attend_with_copies, _example)
