"""Run a transformers model's attention with Kindling's kernels, which pack sequences and read the KV cache."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from ...device.kernels.packed import Attend
from ...device.precision import compute_dtype

IMPLEMENTATION = "kindling"  # transformers makes no mask for an implementation that has no mask function.
UNSUPPORTED_OPTIONS = ("softcap", "s_aux", "position_bias", "alibi")  # s_aux holds attention sinks.

# It takes an attention module and its sliding window, if it has one.
ChooseAttend = Callable[[nn.Module, int | None], Attend]


class UnsupportedAttention(NotImplementedError):
    """The model's attention is more than the plain causal kind, which is all that Kindling's kernels compute."""


class AttentionLayer(NamedTuple):
    module: nn.Module
    kv_heads: int
    head_dim: int
    window: int | None


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    choose_attend: ChooseAttend,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Take heads as [rows, heads, length, head_dim], and return [rows, length, heads, head_dim]."""
    if attention_mask is not None or any(options.get(name) is not None for name in UNSUPPORTED_OPTIONS):
        raise UnsupportedAttention
    rows, _, length, head_dim = query.shape
    value_dim = value.size(-1)
    if scaling is not None and not math.isclose(scaling, head_dim**-0.5):  # The kernels divide by sqrt(head_dim).
        query = query * (scaling * head_dim**0.5)
    if value_dim < head_dim:
        value = F.pad(value, (0, head_dim - value_dim))
    dtype = compute_dtype(value)
    query, key, value = (heads.transpose(1, 2).to(dtype).flatten(0, 1) for heads in (query, key, value))
    output = choose_attend(module, sliding_window)(query, key, value)
    if value_dim < head_dim:
        output = output[..., :value_dim]
    return output.unflatten(0, (rows, length)).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, attention)
