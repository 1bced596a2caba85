"""Rotary position embedding (Su et al. 2021): pair i of a query or key is turned by position x frequency i."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from ..device.choice import HOST
from .config import ModelConfig, Yarn

Rotation = tuple[Tensor, Tensor]  # cos and signed sin, each [rows or 1, length, 1, head_dim]


class Rope(nn.Module):
    frequencies: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.register_buffer("frequencies", frequencies(config), persistent=False)
        self.gain = attention_gain(config)

    def forward(self, positions: Tensor, dtype: torch.dtype) -> Rotation:
        angles = positions[:, :, None, None] * self.frequencies
        cos, sin = angles.cos() * self.gain, angles.sin() * self.gain
        return torch.cat([cos, cos], dim=-1).to(dtype), torch.cat([-sin, sin], dim=-1).to(dtype)


def rotate(heads: Tensor, rotation: Rotation) -> Tensor:
    """Pair i is (i, i + head_dim / 2), as in transformers. `heads` is [rows, length, heads, head_dim]."""
    cos, signed_sin = rotation
    if torch.compiler.is_compiling():
        return heads * cos + heads.roll(heads.size(-1) // 2, dims=-1) * signed_sin
    turned: Tensor = _Rotation.apply(heads, cos, signed_sin)
    return turned


class _Rotation(torch.autograd.Function):
    """Its gradient is the rotation back. Autograd's own takes three times the passes over memory."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, signed_sin)
        return _turn(heads, cos, signed_sin, 1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        cos, signed_sin = ctx.saved_tensors
        return _turn(upstream, cos, signed_sin, -1), None, None


def _turn(heads: Tensor, cos: Tensor, signed_sin: Tensor, way: int) -> Tensor:
    turned = heads * cos
    for half, other, sin in zip(turned.chunk(2, -1), heads.chunk(2, -1)[::-1], signed_sin.chunk(2, -1), strict=True):
        half.addcmul_(other, sin, value=way)
    return turned


def frequencies(config: ModelConfig) -> Tensor:
    """Radians per position, for each pair."""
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
    """YaRN sharpens attention to make up for the longer context, by scaling queries and keys alike."""
    scaling = config.rope_scaling
    if not isinstance(scaling, Yarn):
        return 1.0
    return scaling.attention_factor or 0.1 * math.log(max(scaling.factor, 1)) + 1
