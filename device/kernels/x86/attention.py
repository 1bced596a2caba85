"""Causal attention in bfloat16 over sequences that lie end to end. It is to a CPU what FlashAttention is to a GPU."""

from typing import Any

import torch
from torch import Tensor

from .library import call, has_kernels


def suits_x86(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype is torch.bfloat16 and has_kernels(device, dtype)


suits_x86._dynamo_marked_constant = True  # type: ignore[attr-defined]


class X86Attention(torch.autograd.Function):
    """It takes heads [tokens, heads, head_dim], and the sequences' bounds in int32."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, offsets: Tensor, _max_length: int) -> Tensor:
        assert key.shape == value.shape and key.shape[::2] == query.shape[::2] and offsets[-1] == len(query)
        heads = [each.to(torch.bfloat16).contiguous() for each in (query, key, value)]
        ctx.save_for_backward(*heads, offsets)
        ctx.sizes = len(offsets) - 1, query.size(1), *key.shape[1:]
        output = torch.empty_like(heads[0])
        call("attend", *heads, output, 0, 0, 0, offsets, *ctx.sizes, dtype=torch.bfloat16)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        query, key, value, offsets = ctx.saved_tensors
        gradients = query.new_empty(3, *query.shape)
        call("attend", query, key, value, upstream.contiguous(), *gradients, offsets, *ctx.sizes, dtype=torch.bfloat16)
        grad_key, grad_value = gradients[1:].unflatten(2, (key.size(1), -1)).sum(3)
        return gradients[0], grad_key, grad_value, None, None
