"""Attention, whose best, or only correct, kernel depends on the device."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .kernels import has_flash_kernels

# (query, key, value) -> output, each [rows, heads, length, head_dim]. Keys and values may have fewer heads.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

# Before torch 2.13, `is_causal=True` in half precision lets a position see the future on MPS.
MPS_CAUSAL_LEAKS = torch.torch_version.TorchVersion(torch.__version__) < "2.13"
HAS_ONLY_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"


def causal_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Each position attends to itself and all before it in its row."""
    if query.device.type == "mps" and MPS_CAUSAL_LEAKS:
        return masked_attention(query, key, value, lower_triangle(query.size(2), query.device))
    if _tiles_are_faster(query):
        return _tiled_attention(query, key, value, lower_triangle(query.size(2), query.device)[None, None])
    if query.is_cuda and (query.dtype == torch.float32 or not has_flash_kernels(query.device)):
        key, value = repeat_heads(query, key, value)
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)


def masked_attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Tensor:
    """`visible` is [rows, 1, queries, keys]. Every query must see some key: an empty row gives NaN on MPS."""
    rows, heads, length, _ = query.shape
    if length == 1:  # Decoding: the heads that share a key become its queries, so the cache is read once.
        grouped = query.reshape(rows, key.size(1), heads // key.size(1), -1)
        return F.scaled_dot_product_attention(grouped, key, value, visible).reshape(query.shape)
    if query.is_cuda:
        key, value = repeat_heads(query, key, value)
    return F.scaled_dot_product_attention(query, key, value, visible, enable_gqa=True)


def masked_causal_attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Tensor:
    return (_tiled_attention if _tiles_are_faster(query) else masked_attention)(query, key, value, visible)


def _tiles_are_faster(query: Tensor) -> bool:
    """Up to this length, plain products beat torch's CPU kernel: twice over in bfloat16, by a half under AVX2.

    They keep their scores, so in float32 they are left to the long runs that compile.
    """
    pays = query.dtype == torch.bfloat16 or (HAS_ONLY_AVX2 and torch.compiler.is_compiling())
    return query.is_cpu and pays and query.size(2) <= 1024


def _tiled_attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor, tile: int = 128) -> Tensor:
    """softmax(q k^T / sqrt(d)) v for a tile of queries at a time, skipping the keys that lie in their future."""
    rows, heads, _, width = query.shape
    key, value = key.contiguous(), value.contiguous()
    outputs, end = [], 0
    for queries in (query * width**-0.5).split(tile, dim=2):
        start, end = end, end + queries.size(2)
        bias = torch.where(visible[:, :, start:end, :end], 0, -torch.inf).to(query.dtype)
        scores = queries.reshape(rows, key.size(1), -1, width) @ key[:, :, :end].mT
        weights = (scores.view(rows, heads, -1, end) + bias).softmax(dim=-1).view(scores.shape)
        outputs.append((weights @ value[:, :, :end]).view(rows, heads, -1, width))
    return torch.cat(outputs, dim=2)


def repeat_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """CUDA's memory-efficient kernel, and the varlen one before torch 2.13, want as many keys as queries."""
    repeats = query.size(1) // key.size(1)
    return key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)


def lower_triangle(length: int, device: torch.device) -> Tensor:
    return torch.ones(length, length, dtype=torch.bool, device=device).tril()
