"""The network's leaves for one token, in NumPy, whose calls cost a fraction of torch's. Values are [1, ...]."""

import math
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .int8 import BlockMatrix, Floats
from .int8_linear import Int8Linear


def numpy_linear(layer: Int8Linear) -> Callable[[Floats], Floats]:
    product = cast(BlockMatrix, layer.matrix).times_vector
    bias = None if layer.bias is None else layer.bias.numpy()

    def linear(x: Floats) -> Floats:
        return product(x) if bias is None else product(x) + bias

    if layer.fused:
        whole = numpy_linear(layer.fused.whole)
        parts = [np.s_[:, start:end] for start, end in pairwise(accumulate(layer.fused.sizes, initial=0))]
        cast(Any, linear).fused = lambda x: map(whole(x).__getitem__, parts)
    return linear


def numpy_norm(weight: Floats, eps: float, x: Floats) -> Floats:
    if x.size == weight.size:  # One vector takes fewer calls than several heads.
        return x * weight / math.sqrt(float(np.vdot(x, x)) / x.size + eps)
    normed: Floats = x * weight / np.sqrt((x * x).sum(axis=-1, keepdims=True) / weight.size + eps)
    return normed


def numpy_swiglu(gate: Floats, up: Floats) -> Floats:
    half = gate / 2
    silu = half * np.tanh(half) + half  # Unlike gate / (1 + exp(-gate)), this cannot overflow.
    return cast(Floats, silu * up)


def numpy_attend(keys: Tensor, values: Tensor, slot: Floats, query: Floats, key: Floats, value: Floats) -> Floats:
    """Write this token's key and value to its `slot` in the cache's `keys` and `values`, and attend over those."""
    slot[0], slot[1] = key, value
    # The query heads that share a key-value head are treated as its query positions, so the cache is read once.
    grouped = torch.from_numpy(query.reshape(1, key.shape[1], -1, key.shape[2]))
    return F.scaled_dot_product_attention(grouped, keys, values).numpy()
