"""QLoRA's 4-bit NormalFloat (Dettmers et al. 2023), in the layout of bitsandbytes, whose kernels are the fast path.

Each 4 bits choose one of 16 levels, which is scaled by the largest magnitude in its block of 64 weights.
"""

import logging
import math
from functools import cache
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from ....base.extras import import_extra
from ...proof.fast_path import FastPath
from ...proof.trial import Draw

BLOCK_SIZE = 64
MOST_TRIED = 1 << 20  # The kernels treat every block alike, so a matrix is tried at no more than this many weights.
# The quantiles of a normal distribution, from appendix E of the paper.
LEVELS = (
    *(-1.0, -0.6961928010, -0.5250730515, -0.3949174881, -0.2844413817, -0.1847734302, -0.0910500363, 0.0),
    *(0.0795802996, 0.1609302014, 0.2461123019, 0.3379152417, 0.4407098293, 0.5626170039, 0.7229568362, 1.0),
)

# On some CPUs, importing bitsandbytes warns that it lacks a matrix product, which is not used here.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


def bitsandbytes() -> ModuleType:
    return import_extra("bitsandbytes.functional", extra="qlora", needed_by="--base_dtype nf4")


def plain_quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the bytes [weights / 2, 1], each with its first weight in its high half, and the blocks' scales."""
    blocks = F.pad(weight.flatten().float(), (0, -weight.numel() % BLOCK_SIZE)).view(-1, BLOCK_SIZE)
    scales = blocks.abs().amax(dim=1)
    levels = _levels(weight.device)
    codes = torch.bucketize(blocks / scales.clamp(min=1e-30)[:, None], (levels[1:] + levels[:-1]) / 2, out_int32=True)
    high, low = codes.view(-1, 2)[: math.ceil(weight.numel() / 2)].unbind(1)
    return (16 * high + low).to(torch.uint8)[:, None], scales


def plain_dequantize(scales: Tensor, packed: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """Return the first `size` weights, flattened."""
    levels = _levels(scales.device)
    values = torch.cartesian_prod(levels, levels).index_select(0, packed.flatten().int()).flatten()
    blocks = F.pad(values, (0, -len(values) % BLOCK_SIZE)).view(-1, BLOCK_SIZE)
    return (blocks * scales[:, None]).flatten()[:size].to(dtype)


@cache
def _levels(device: torch.device) -> Tensor:
    """They are copied only once, since a CUDA graph cannot hold a copy from the host."""
    return torch.tensor(LEVELS, device=device)


def _quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    packed, state = bitsandbytes().quantize_4bit(weight, blocksize=BLOCK_SIZE, quant_type="nf4")
    return packed, state.absmax


def _dequantize(scales: Tensor, packed: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    library = bitsandbytes()
    state = library.QuantState(scales, torch.Size([size]), blocksize=BLOCK_SIZE, quant_type="nf4", dtype=dtype)
    weights: Tensor = library.dequantize_4bit(packed, state)
    return weights.flatten()


def _weights_on_the_levels(draw: Draw, size: int) -> tuple[Tensor]:
    """Between two levels, rounding could choose either, and two right results would differ."""
    codes = torch.randint(16, (math.ceil(size / BLOCK_SIZE), BLOCK_SIZE), generator=draw.generator)
    codes[:, 0] = 0
    weights = torch.tensor(LEVELS)[codes] * (1 + torch.rand(len(codes), 1, generator=draw.generator))
    return (weights.flatten()[:size].to(draw.case.dtype),)


def _packed_example(draw: Draw, size: int, result: torch.dtype) -> tuple[Tensor, Tensor, int, torch.dtype]:
    packed, scales = plain_quantize(draw(size).detach())
    return scales, packed, size, result


quantize_nf4 = FastPath(
    "bitsandbytes' quantizer",
    _quantize,
    plain_quantize,
    _weights_on_the_levels,
    lambda weight: {"size": min(weight.numel(), MOST_TRIED)},
)
dequantize_nf4 = FastPath(
    "bitsandbytes' dequantizer",
    _dequantize,
    plain_dequantize,
    _packed_example,
    lambda _scales, _packed, size, dtype: {"size": min(size, MOST_TRIED), "result": dtype},
    tolerance=1.5,  # The result may be rounded to bfloat16, though the scales are in float32.
    max_slowdown=2,
)
