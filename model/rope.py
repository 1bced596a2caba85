"""Rotary position embedding (Su et al. 2021): pair i of a query or key is rotated by position x frequency i.

Pair i is made of the features i and i + head_dim / 2, as in transformers.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..device.choice import HOST
from ..device.proof.fast_path import FastPath
from .config import ModelConfig, Yarn

Rotate = Callable[[Tensor], Tensor]  # Takes and returns [tokens, heads, head_dim].


class Rope(nn.Module):
    frequencies: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.register_buffer("frequencies", frequencies(config), persistent=False)
        self.gain = attention_gain(config)

    def forward(self, position_ids: Tensor, dtype: torch.dtype) -> Rotate:
        """Return the function that rotates every layer's queries and keys. `position_ids` is [rows, length]."""
        angles = position_ids.reshape(-1, 1, 1) * self.frequencies
        cos = angles.cos()
        sin = angles.sin()
        matrices = torch.stack([cos, sin, -sin, cos], dim=2).unflatten(2, (2, 2))  # [tokens, 1, 2, 2, pairs]
        if self.gain != 1:
            matrices = matrices * self.gain
        rotate = partial(rotate_pairs, matrices=matrices.to(dtype))
        if position_ids.size(1) > 1:
            return rotate
        # In decoding, kernel launches cost more than arithmetic. So the rotation is done as one matrix product.
        identity = torch.eye(2 * angles.size(-1), dtype=dtype, device=angles.device)
        return partial(torch.bmm, mat2=rotate(identity.expand(len(angles), -1, -1)))


def rotate_pairs(heads: Tensor, matrices: Tensor) -> Tensor:
    """Turn each pair (a, b) into a (cos, sin) + b (-sin, cos), where `matrices` holds those two rows."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return _multiply_pairs(heads, matrices)
    return ROTATION_GRADIENT(heads, matrices)


def _multiply_pairs(heads: Tensor, matrices: Tensor) -> Tensor:
    a, b = heads.unsqueeze(2).chunk(2, dim=-1)
    first_row, second_row = matrices.unbind(2)
    return (a * first_row).addcmul_(b, second_row).flatten(2)


class _RotateFunction(torch.autograd.Function):
    """The gradient of a rotation is the inverse rotation. Autograd's own takes three times the memory traffic."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, matrices: Tensor) -> Tensor:
        ctx.save_for_backward(matrices)
        return _multiply_pairs(heads, matrices)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (matrices,) = ctx.saved_tensors
        return _multiply_pairs(upstream, matrices.transpose(2, 3)), None


ROTATION_GRADIENT: FastPath[Tensor, Tensor, Tensor] = FastPath(
    "RoPE's handwritten gradient",
    _RotateFunction.apply,
    _multiply_pairs,
    lambda draw, head_dim: (draw(67, 3, head_dim), draw(67, 1, 2, 2, head_dim // 2).detach()),
    lambda heads, _: {"head_dim": heads.shape[-1]},
)


def frequencies(config: ModelConfig) -> Tensor:
    """Return each pair's angle per position in radians, with the slow ones stretched if the config scales RoPE."""
    pairs = torch.arange(config.head_dim // 2, dtype=torch.float32, device=HOST)
    trained = 1 / config.rope_theta ** (2 * pairs / config.head_dim)
    scaling = config.rope_scaling
    if scaling is None:
        return trained
    length = scaling.original_max_position_embeddings
    if isinstance(scaling, Yarn):

        def pair_that_turns(turns: float) -> float:
            return config.head_dim * math.log(length / (2 * math.pi * turns)) / (2 * math.log(config.rope_theta))

        fast = max(math.floor(pair_that_turns(scaling.beta_fast)), 0)
        slow = min(math.ceil(pair_that_turns(scaling.beta_slow)), config.head_dim - 1)
        stretched = (pairs - fast) / (slow - fast or 1e-3)
    else:
        turns = length * trained / (2 * math.pi)
        stretched = (scaling.high_freq_factor - turns) / (scaling.high_freq_factor - scaling.low_freq_factor)
    return torch.lerp(trained, trained / scaling.factor, stretched.clamp(0, 1))


def attention_gain(config: ModelConfig) -> float:
    """Return the factor on queries and keys by which YaRN sharpens attention over a longer context."""
    scaling = config.rope_scaling
    if not isinstance(scaling, Yarn):
        return 1.0
    return scaling.attention_factor or 0.1 * math.log(max(scaling.factor, 1)) + 1
