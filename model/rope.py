"""Rotary position embedding (Su et al. 2021): pair i of a query or key is rotated by position x frequency i."""

import math

import torch
from torch import Tensor, nn

from ..device.choice import HOST
from ..device.kernels.rope import RopeKernels, Rotate
from ..formats.config import ModelConfig, Yarn


@RopeKernels
def rotation(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate each pair (a, b), which is made of the features i and i + head_dim / 2, as in transformers."""
    a, b = heads.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)


class Rope(nn.Module):
    frequencies: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.register_buffer("frequencies", frequencies(config), persistent=False)
        self.gain = attention_gain(config)

    def forward(self, position_ids: Tensor, dtype: torch.dtype) -> Rotate:
        """Return the function that rotates every layer's queries and keys. `position_ids` is [rows, length]."""
        return rotation.by(*self.cos_and_sin(position_ids), dtype, is_decoding=position_ids.size(1) == 1)

    def cos_and_sin(self, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        angles = position_ids.reshape(-1, 1, 1) * self.frequencies  # [tokens, 1, pairs]
        cos, sin = angles.cos(), angles.sin()
        return (cos, sin) if self.gain == 1 else (cos * self.gain, sin * self.gain)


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
        stretched = scaling.ramp(trained)
    return torch.lerp(trained, trained / scaling.factor, stretched.clamp(0, 1))


def attention_gain(config: ModelConfig) -> float:
    """Return the factor on queries and keys by which YaRN sharpens attention over a longer context."""
    scaling = config.rope_scaling
    if not isinstance(scaling, Yarn):
        return 1.0
    return scaling.attention_factor or 0.1 * math.log(max(scaling.factor, 1)) + 1
