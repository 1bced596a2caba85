"""Decode a lone sequence in 8 or 4 bits on an x86 CPU, with as few calls as possible.

There, a small model's products take half of a token's time. The rest goes to calling modules and tensor operations,
each on a few hundred numbers. So the blocks' own `forward` methods are run on NumPy arrays, as plain functions.
"""

import math
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor, nn

from ...device.kernels.quantized.layers import QuantizedLinear
from ...device.kernels.quantized.matrix import Floats
from ...device.kernels.quantized.single_token import numpy_attend, numpy_linear, numpy_norm, numpy_swiglu
from ...device.kernels.quantized.weight import QuantizedWeight
from ...device.proof.fast_path import FastPath
from ...device.proof.trial import Case
from ...device.runtime import Runtime
from ..backbone import Backbone
from ..kv_cache import KVCache
from ..runner import ModelRunner
from ..transformer import RMSNorm, Transformer, swiglu

ROTATIONS_AT_ONCE = 32


def has_single_token_path(backbone: Backbone, runtime: Runtime) -> bool:
    is_on_x86 = runtime.capabilities.int8_kernel == "blocks"
    return is_on_x86 and backbone.dtype == torch.float32 and not backbone.config.num_experts


def in_numpy(part: Any) -> Any:
    """Return a module as a function of NumPy arrays. Only its leaves are replaced."""
    if isinstance(part, QuantizedLinear):
        return numpy_linear(part)
    if isinstance(part, RMSNorm):
        return partial(numpy_norm, part.weight.numpy()[None], part.eps)
    if isinstance(part, nn.Module):
        attributes = (vars(part) | part._modules).items()
        members = {name: in_numpy(member) for name, member in attributes if not name.startswith("_")}
        return partial(type(part).forward, SimpleNamespace(**members))
    return numpy_swiglu if part is swiglu else part


class SingleTokenRunner(ModelRunner):
    """Prompts and batches take the usual path, and share the KV cache with this one."""

    _backbone: Transformer
    cache: KVCache

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._blocks = [in_numpy(block) for block in self._backbone.blocks]
        self._norm = in_numpy(self._backbone.norm)
        self._lm_head = cast(QuantizedWeight, self._backbone.head).matrix.times_vector
        self._case = Case(self._runtime.device, sizes=(("model", str(self._backbone.config)),))
        self._rotations: dict[int, Floats] = {}

    def decode(self, tokens: Sequence[int], positions: Sequence[int]) -> Tensor:
        if len(tokens) > 1 or self.cache.prefix_len or not positions[0]:  # A first token could not prove attention.
            return super().decode(tokens, positions)
        self.reserve(1, positions[0] + 1)  # A cache that grew in inference mode could not take another prompt.
        return SINGLE_TOKEN.run(self._case, self, tokens, positions)

    @torch.inference_mode()
    def _decode_in_numpy(self, tokens: Sequence[int], positions: Sequence[int]) -> Tensor:
        (position,) = positions
        cache = self.cache.block[:, :, :1, :, : position + 1]  # [layers, key or value, 1, kv_heads, length, head_dim]
        keys, values = cache.unbind(1)
        rotate = self._rotation(position).__rmatmul__
        x = self._backbone.embed_tokens(torch.tensor(tokens)).numpy()
        layers = zip(self._blocks, keys.unbind(), values.unbind(), cache.numpy()[..., position, :], strict=True)
        for block, layer_keys, layer_values, slot in layers:
            x, _ = block(x, rotate, partial(numpy_attend, layer_keys, layer_values, slot))
        return torch.from_numpy(self._lm_head(self._norm(x))[:, : self._vocab_size])

    def _rotation(self, position: int) -> Floats:
        """Return RoPE at this position as a matrix."""
        if position not in self._rotations:
            positions = range(position, position + ROTATIONS_AT_ONCE)
            identity = torch.eye(self._backbone.config.head_dim).expand(len(positions), -1, -1)
            rotate = self._backbone.rope(torch.tensor(positions)[:, None], torch.float32)
            self._rotations = dict(zip(positions, rotate(identity).numpy(), strict=True))
        return self._rotations[position]


SINGLE_TOKEN = FastPath(
    "decoding in NumPy", SingleTokenRunner._decode_in_numpy, ModelRunner.decode, None, max_slowdown=math.inf
)
