"""Operations whose best, or only correct, kernel depends on the device."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .runtime import Runtime

# (query, key, value) -> output, each [rows, heads, length, head_dim]. Keys and values may have fewer heads.
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

# Before torch 2.13, `is_causal=True` in half precision lets a position see the future on MPS.
MPS_CAUSAL_LEAKS = torch.torch_version.TorchVersion(torch.__version__) < "2.13"


def causal_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Each position attends to itself and all before it in its row."""
    if query.device.type == "mps" and MPS_CAUSAL_LEAKS:
        return masked_attention(query, key, value, _lower_triangle(query.size(2), query.device))
    if _tiles_are_faster(query):
        return _tiled_attention(query, key, value, _lower_triangle(query.size(2), query.device)[None, None])
    if query.is_cuda and (query.dtype == torch.float32 or not _has_flash_kernels(query.device)):
        key, value = _repeat_heads(query, key, value)
    return F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)


def masked_attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Tensor:
    """`visible` is [rows, 1, queries, keys]. Every query must see some key: an empty row gives NaN on MPS."""
    rows, heads, length, _ = query.shape
    if length == 1:  # Decoding: the heads that share a key become its queries, so the cache is read once.
        grouped = query.reshape(rows, key.size(1), heads // key.size(1), -1)
        return F.scaled_dot_product_attention(grouped, key, value, visible).reshape(query.shape)
    if query.is_cuda:
        key, value = _repeat_heads(query, key, value)
    return F.scaled_dot_product_attention(query, key, value, visible, enable_gqa=True)


def document_attention(documents: Tensor, runtime: Runtime) -> Attend:
    """Causal attention that stays inside each document. `documents` is [rows, length], on the CPU."""
    if runtime.dtype != torch.float32 and _has_flash_kernels(runtime.device):
        starts = F.pad(documents[:, 1:] != documents[:, :-1], (1, 0), value=True).flatten().nonzero().flatten()
        return partial(_varlen_attention, offsets=runtime.put(F.pad(starts, (0, 1), value=documents.numel()).int()))
    documents = runtime.put(documents)
    same_document = documents[:, None, :, None] == documents[:, None, None, :]
    return partial(_causal_masked_attention, visible=same_document & _lower_triangle(documents.size(1), runtime.device))


def tree_attention(trees: Tensor, branches: Tensor, runtime: Runtime) -> Attend:
    """Causal attention within each tree, where a position sees the trunk (branch 0) and its own branch."""
    trees, branches = runtime.put(trees), runtime.put(branches)
    same_tree, seen = trees[:, None, :, None] == trees[:, None, None, :], branches[:, None, None, :]
    visible = same_tree & ((seen == 0) | (seen == branches[:, None, :, None]))
    return partial(_causal_masked_attention, visible=visible & _lower_triangle(trees.size(1), runtime.device))


def grouped_linear(inputs: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """Multiply the first `counts[0]` inputs by `weights[0]`, the next `counts[1]` by `weights[1]`, and so on."""
    aligned = weights.size(1) % 8 == 0 and weights.size(2) % 8 == 0
    if inputs.dtype == torch.bfloat16 and aligned and _has_flash_kernels(inputs.device):
        return F.grouped_mm(inputs, weights.to(inputs.dtype).mT, offs=counts.cumsum(0, dtype=torch.int32))
    groups = inputs.split(counts.tolist())
    pairs = zip(groups, weights.unbind(), strict=True)
    return torch.cat([F.linear(group, weight.to(group.dtype)) for group, weight in pairs])


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The type that a matrix product with this tensor would run in."""
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype


def _causal_masked_attention(query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Tensor:
    return (_tiled_attention if _tiles_are_faster(query) else masked_attention)(query, key, value, visible)


def _tiles_are_faster(query: Tensor) -> bool:
    """torch's CPU kernel gains nothing from bfloat16, while plain products run twice as fast up to this length."""
    return query.is_cpu and query.dtype == torch.bfloat16 and query.size(2) <= 1024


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


def _varlen_attention(query: Tensor, key: Tensor, value: Tensor, offsets: Tensor) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    rows, _, length, _ = query.shape
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (query, *_repeat_heads(query, key, value)))
    output = varlen_attn(q, k, v, offsets, offsets, length, length, window_size=(-1, 0))  # That window means causal.
    assert isinstance(output, Tensor)
    return output.view(rows, length, *output.shape[1:]).transpose(1, 2)


def _repeat_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """CUDA's memory-efficient kernel, and the varlen one before torch 2.13, want as many keys as queries."""
    repeats = query.size(1) // key.size(1)
    return key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)


def _lower_triangle(length: int, device: torch.device) -> Tensor:
    return torch.ones(length, length, dtype=torch.bool, device=device).tril()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_flash_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)
