"""The network's leaves for one token, in NumPy, whose calls cost a fraction of torch's. Values are [1, ...]."""

import math
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .layers import QuantizedLinear
from .matrix import Floats

HALF = np.array(0.5, np.float32)  # A Python number would be converted in every call.


def numpy_linear(layer: QuantizedLinear) -> Callable[[Floats], Floats]:
    product = layer.matrix.times_vector
    bias = None if layer.bias is None else layer.bias.numpy()
    linear = partial(product) if bias is None else lambda x: product(x) + bias  # Either can take an attribute.
    if layer.fused:
        whole = numpy_linear(layer.fused.whole)
        bounds = pairwise(accumulate(layer.fused.sizes, initial=0))
        split = itemgetter(*(np.s_[:, start:end] for start, end in bounds))
        cast(Any, linear).fused = lambda x: split(whole(x))
    return linear


def numpy_norm(weight: Floats, eps: float, x: Floats) -> Floats:
    """`weight` is [1, width]. One vector takes fewer calls than several heads."""
    width = weight.size
    if x.size == width:
        vector = x.ravel()
        return x * weight / math.sqrt(float(vector.dot(vector)) / width + eps)
    normed: Floats = x * weight / np.sqrt((x * x).sum(axis=-1, keepdims=True) / width + eps)
    return normed


def numpy_swiglu(gate: Floats, up: Floats) -> Floats:
    """silu(x) is (tanh(x / 2) + 1) x / 2, which unlike x / (1 + exp(-x)) cannot overflow."""
    half = gate * HALF
    activation: Floats = np.tanh(half)
    activation *= half
    activation += half
    activation *= up
    return activation


def numpy_attend(keys: Tensor, values: Tensor, slot: Floats, query: Floats, key: Floats, value: Floats) -> Floats:
    """Write this token's key and value to its `slot` in the cache's `keys` and `values`, and attend over those."""
    slot[0], slot[1] = key, value
    # The query heads that share a key-value head are treated as its query positions, so the cache is read once.
    grouped = torch.from_numpy(query.reshape(1, key.shape[1], -1, key.shape[2]))
    return F.scaled_dot_product_attention(grouped, keys, values).numpy()
