"""Scaled dot-product attention, softmax(q k^T / sqrt(d) + mask) v, by the best kernel that the device has.

Queries, keys and values are [rows, heads, length, head_dim], and keys and values may have fewer heads than queries.
A mask is [rows or 1, 1, queries, keys]: 0 where a query may see a key, and -inf elsewhere.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..capabilities import capabilities
from ..proof.fast_path import FastPath
from ..proof.trial import Case, Draw
from .matmul import sliced_matmul

HAS_ONLY_AVX2 = torch.backends.cpu.get_cpu_capability() == "AVX2"
CPU_TILE = 128  # Queries.
CPU_TILED_LENGTH = 1024  # In longer rows, torch's CPU kernel is the fastest as it is.
RECOMPUTED_TILE = 1024
TRIED_SCORES = 1 << 21  # A trial of long rows takes only as many heads as give this many scores.
LONGEST_TRIED = 2048  # The plain form keeps a row's scores in training, so longer rows are tried at this length.
LONGEST_TRIED_CACHE = 8192

Kernel = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # It takes the queries, keys, values and mask.


def plain_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Compute the equation in float32. Without a mask, it is causal."""
    if mask is None:
        mask = causal_mask(query.size(2), key.size(2), torch.float32, query.device)
    with torch.amp.autocast(query.device.type, enabled=False):
        return _attend_by_products(query.float(), key.float(), value.float(), mask).to(query.dtype)


def causal_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    """Attend from each position to itself and all before it in its row, or to the part of those that `mask` allows.

    With a mask there may be more keys than queries. The queries are then the last positions of the row.
    """
    if not capabilities(query.device).accelerator and query.size(2) <= CPU_TILED_LENGTH:
        if _plain_products_are_faster(query):
            return tiled_attention(query, key, value, mask)
        if query.size(2) > 2 * CPU_TILE:  # The kernel takes 512 keys at a time, even if most lie in a query's future.
            return _attend_in_tiles(_fused_or_recomputed, CPU_TILE, query, key, value, mask)
    return _fused_or_recomputed(query, key, value, mask)


def masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """Attend wherever `mask` allows, without gradients. Every query must see a key, since MPS gives NaN otherwise."""
    if key.size(2) > capabilities(query.device).max_reduction:
        return plain_attention(query, key, value, mask)
    return INFERENCE_ATTENTION(query, key, value, mask)


def has_fused_attention(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether attention with ordinary heads trains here without keeping its scores."""
    return FUSED_ATTENTION.works(_ordinary_case(device, dtype, head_dim=64, length=128, masked=True, training=True))


def torch_attention_is_sound(device: torch.device, dtype: torch.dtype, head_dim: int, length: int) -> bool:
    """Return whether other code may call torch's attention, which then need not be fused."""
    case = partial(_ordinary_case, device, dtype, head_dim, length)
    is_sound = INFERENCE_ATTENTION.works(case(masked=True, training=False))
    return is_sound and not FUSED_ATTENTION.prove(case(masked=False, training=True)).is_fault


def _ordinary_case(
    device: torch.device, dtype: torch.dtype, head_dim: int, length: int, masked: bool, training: bool
) -> Case:
    heads = torch.empty(1, 2, length, head_dim, device="meta")
    return Case(device, dtype, tuple(attention_sizes(heads, heads, heads, heads if masked else None).items()), training)


def _fused_or_recomputed(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Scoring takes the path that training does, so that a reference model rounds as the policy does."""
    if key.size(2) > capabilities(query.device).max_reduction:
        return RECOMPUTED_ATTENTION(query, key, value, mask)
    return FUSED_ATTENTION(query, key, value, mask, fallback=RECOMPUTED_ATTENTION)


def _fused_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    device = capabilities(query.device)
    if key.size(1) != query.size(1) and not device.fused_grouped_queries and not (mask is None and takes_flash(query)):
        key, value = repeat_kv(query, key, value)
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, enable_gqa=True)


def takes_flash(query: Tensor) -> bool:
    """Return whether the device has FlashAttention for this type and head size."""
    return capabilities(query.device).varlen_attention and query.dtype != torch.float32 and query.size(-1) <= 256


def repeat_kv(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Repeat the key and value heads, for a kernel that wants as many of them as there are query heads."""
    repeats = query.size(1) // key.size(1)
    return key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert a boolean mask once, where torch would convert it again in every layer."""
    return torch.full_like(visible, -torch.inf, dtype=dtype).masked_fill_(visible, 0)


def causal_mask(queries: int, keys: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the mask for `queries` that are the last of the `keys`."""
    return torch.full((1, 1, queries, keys), -torch.inf, dtype=dtype, device=device).triu_(keys - queries + 1)


def _plain_products_are_faster(query: Tensor) -> bool:
    """Plain products beat torch's CPU kernel: twice over in bfloat16, and by a half under AVX2.

    They keep their scores, so in float32 they are left to the long runs that compile.
    """
    return query.dtype == torch.bfloat16 or (HAS_ONLY_AVX2 and torch.compiler.is_compiling())


def tiled_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, tile: int = CPU_TILE) -> Tensor:
    """Compute causal attention by plain products, for a tile of queries at a time."""
    return _attend_in_tiles(_attend_by_products, tile, query, key.contiguous(), value.contiguous(), mask)


def _attend_by_products(query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """Lay the query heads that share a key end to end, so that the keys and values need not be repeated."""
    rows, heads, length, head_dim = query.shape
    scores: Tensor = (query * head_dim**-0.5).reshape(rows, key.size(1), -1, head_dim) @ key.mT
    weights = (scores.view(rows, heads, length, -1) + mask).softmax(dim=-1)
    return sliced_matmul(weights.view(scores.shape), value).view(query.shape)


@torch._disable_dynamo  # type: ignore[attr-defined]
def _recomputed_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Compute causal attention on a device whose own kernel would keep every score for the backward pass.

    Only one tile's scores exist at a time, so memory grows with the number of tokens and not with a row's length.
    """
    length, tile = query.size(2), RECOMPUTED_TILE
    if length <= tile:
        mask = _shared_causal_mask(length, length, query.dtype, query.device) if mask is None else mask
        return _RecomputedAttention.apply(query, key, value, mask)  # type: ignore[no-any-return]
    return _attend_in_tiles(_RecomputedAttention.apply, tile, query, key, value, mask)


def _attend_in_tiles(
    kernel: Kernel, tile: int, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> Tensor:
    """Call `kernel` for a tile of queries at a time, without the keys that lie in their future."""
    length = query.size(2)
    # Each tile's causal mask is the bottom right corner of this one, which serves rows of many lengths.
    make_mask = causal_mask if torch.compiler.is_compiling() else _shared_causal_mask
    corner = make_mask(tile, length + -length % tile, query.dtype, query.device)
    outputs, end = [], 0
    for queries in query.split(tile, dim=2):
        start, end = end, end + queries.size(2)
        seen = key.size(2) - length + end
        tile_mask = corner[:, :, start - end :, -end:] if mask is None else mask[:, :, start:end, :seen]
        outputs.append(kernel(queries, key[:, :, :seen], value[:, :, :seen], tile_mask).transpose(1, 2))
    return torch.cat(outputs, dim=1).transpose(1, 2)  # The output projection wants it token by token.


@lru_cache(maxsize=16)
def _shared_causal_mask(queries: int, keys: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # A later backward pass could not use a mask that was made in inference mode.
        return causal_mask(queries, keys, dtype, device)


class _RecomputedAttention(torch.autograd.Function):
    """The forward pass uses the device's inference kernel, and the backward pass computes the scores again."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
        ctx.save_for_backward(query, key, value, mask)
        return masked_attention(query.detach(), key.detach(), value.detach(), mask)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, key, value, mask = ctx.saved_tensors
        q, k, v, grad_output = (_grouped(heads, key.size(1)) for heads in (query, key, value, upstream))
        scale = query.size(-1) ** -0.5
        weights = _attention_weights(q, k, mask)
        grad_value = weights.mT @ grad_output
        grad_scores = torch._softmax_backward_data(grad_output @ v.mT, weights, -1, torch.float32)
        grad_query = torch.baddbmm(q, grad_scores, k, beta=0, alpha=scale)
        grad_key = torch.baddbmm(k, grad_scores.mT, q, beta=0, alpha=scale)
        return _ungrouped(grad_query, query), _ungrouped(grad_key, key), _ungrouped(grad_value, value), None


def _attention_weights(query: Tensor, key: Tensor, mask: Tensor) -> Tensor:
    """Return softmax(q k^T / sqrt(d) + mask), from heads that `_grouped` has laid out."""
    with torch.amp.autocast(query.device.type, enabled=False):
        scores = query @ key.mT
    by_head = scores.view(len(mask), -1, *mask.shape[2:])
    return torch.add(mask, by_head, alpha=query.size(-1) ** -0.5, out=by_head).softmax(dim=-1).view(scores.shape)


def _grouped(heads: Tensor, kv_heads: int) -> Tensor:
    """Return [rows x kv_heads, positions, head_dim] in float32, with the heads that share a key end to end."""
    converted = heads.to(torch.float32, memory_format=torch.contiguous_format)
    return converted.reshape(len(heads) * kv_heads, -1, heads.size(-1))


def _ungrouped(gradient: Tensor, like: Tensor) -> Tensor:
    """Undo `_grouped` with one copy, into the token-major order that the projections use."""
    token_major = gradient.view(like.shape).transpose(1, 2)
    return token_major.to(like.dtype, memory_format=torch.contiguous_format).transpose(1, 2)


def tried_length(length: int, longest: int = LONGEST_TRIED) -> int:
    """Return the length at which this one is tried: past the next power of two, so that its last tile is partial."""
    return min(longest, max(128, 1 << (length - 1).bit_length())) + 8


def tried_heads(heads: int, kv_heads: int, scores: int) -> tuple[int, int]:
    """Return the numbers of heads to try, in the same ratio, where each head has this many scores."""
    group = heads // kv_heads
    kv_heads = max(min(kv_heads, TRIED_SCORES // (group * scores)), 1 if group > 1 else 2)
    return group * kv_heads, kv_heads


def attention_sizes(
    query: Tensor, key: Tensor, _value: Tensor, mask: Tensor | None, cached: bool = False
) -> dict[str, int]:
    """Return the sizes that choose a kernel. For a few queries over a KV cache, devices have kernels of their own."""
    _, heads, queries, head_dim = query.shape
    _, kv_heads, keys, _ = key.shape
    is_decoding = cached and queries <= 8
    return {
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "queries": queries if is_decoding else tried_length(queries),
        "keys": tried_length(keys, LONGEST_TRIED_CACHE if is_decoding else LONGEST_TRIED),
        "masked": mask is not None,
    }


def _example(
    draw: Draw, heads: int, kv_heads: int, head_dim: int, queries: int, keys: int, masked: bool
) -> tuple[Tensor, Tensor, Tensor, Any]:
    """Heads lie token by token, as the projections leave them. In a masked row, a second sequence starts midway."""
    rows = 2 if heads * queries * keys <= TRIED_SCORES // 2 else 1
    heads, kv_heads = tried_heads(heads, kv_heads, queries * keys)
    shapes = ((queries, heads), (keys, kv_heads), (keys, kv_heads))
    query, key, value = (draw(rows, length, count, head_dim).transpose(1, 2) for length, count in shapes)
    if not masked:
        return query, key, value, None
    mask = causal_mask(queries, keys, query.dtype, query.device).repeat(rows, 1, 1, 1)
    mask[-1, :, queries // 2 :, : keys - queries + queries // 2] = -torch.inf
    return query, key, value, mask


def _keeps_scores(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> str | None:
    """Look at what autograd saves. Where torch has no fused kernel, it silently runs the equation instead."""
    saved: list[Tensor] = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: query):
        _fused_attention(query, key, value, mask)
    scores = query.shape[:3].numel() * key.size(2)
    like_scores = (each for each in saved if each.shape[-2:] == (query.size(2), key.size(2)))
    sizes = (each.untyped_storage().nbytes() // each.itemsize for each in like_scores)  # A mask's heads are a view.
    return "torch would keep every score" if any(size >= scores for size in sizes) else None


FUSED_ATTENTION = FastPath(
    "fused attention", _fused_attention, plain_attention, _example, attention_sizes, _keeps_scores, always_trains=True
)
# Its purpose is to save memory, which is worth a good deal of time.
RECOMPUTED_ATTENTION = FastPath(
    "recomputed attention", _recomputed_attention, plain_attention, _example, attention_sizes, max_slowdown=10
)
INFERENCE_ATTENTION = FastPath(
    "fused attention for inference", _fused_attention, plain_attention, _example, partial(attention_sizes, cached=True)
)
