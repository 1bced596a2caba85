"""GGUF's simplest quantized types, in which 32 weights of a row share a scale, and each picks one of a few levels."""

from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

BLOCK_SIZE = 32
LEVELS = {
    "Q4_0": range(-8, 8),
    "IQ4_NL": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),  # Most are near zero.
    "Q5_0": range(-16, 16),
    "Q8_0": range(-127, 128),
}


@cache
def levels_of(block_type: str, device: torch.device) -> Tensor:
    return torch.tensor(LEVELS[block_type], dtype=torch.float32, device=device)


def block_bytes(block_type: str) -> int:
    """Return the size of a block, which is a float16 scale and then the codes."""
    return 2 + BLOCK_SIZE * (len(LEVELS[block_type]) - 1).bit_length() // 8


@dataclass(frozen=True)
class Blocks:
    """A matrix, or a stack of them, in the bytes that a GGUF file has for it."""

    block_type: str
    data: Tensor  # [..., outputs, blocks, bytes]

    @classmethod
    def pack(cls, block_type: str, codes: Tensor, scales: Tensor) -> "Blocks":
        """`codes` [..., blocks, 32] are indices into the levels, and `scales` is [..., blocks, 1]."""
        codes = codes.to(torch.uint8)
        if block_type == "Q8_0":
            parts = [codes - 127]  # It wraps around to a signed byte.
        else:
            low, high = (codes & 15).chunk(2, dim=-1)
            parts = [low | high << 4]
        if block_type == "Q5_0":
            fifth_bits = (codes >> 4).unflatten(-1, (4, 8)) << _shifts(codes.device)
            parts.insert(0, fifth_bits.sum(dim=-1, dtype=torch.uint8))
        return cls(block_type, torch.cat([_scale_bytes(scales), *parts], dim=-1))

    @classmethod
    def from_rows(cls, block_type: str, rows: Tensor) -> "Blocks":
        return cls(block_type, rows.unflatten(-1, (-1, block_bytes(block_type))))

    @property
    def scales(self) -> Tensor:
        return self.data[..., :2].contiguous().view(torch.float16)

    @property
    def codes(self) -> Tensor:
        if self.block_type == "Q8_0":
            return self.data[..., 2:] + 127
        nibbles = self.data[..., -16:]
        codes = torch.cat([nibbles & 15, nibbles >> 4], dim=-1)
        if self.block_type == "Q5_0":
            codes |= (self.data[..., 2:6, None] >> _shifts(codes.device) & 1).flatten(-2) << 4
        return codes

    def levels(self) -> Tensor:
        """Return the weights before they are scaled, as [..., blocks, 32]."""
        codes, levels = self.codes, LEVELS[self.block_type]
        if isinstance(levels, range):
            return codes.float().add_(levels.start)
        return levels_of(self.block_type, codes.device).index_select(0, codes.flatten().int()).view(codes.shape)

    def dequantize(self) -> Tensor:
        return self.levels().mul_(self.scales).flatten(-2)

    def with_scales(self, scales: Tensor) -> "Blocks":
        return replace(self, data=torch.cat([_scale_bytes(scales), self.data[..., 2:]], dim=-1))

    def to(self, device: torch.device) -> "Blocks":
        return replace(self, data=self.data.to(device))


def _scale_bytes(scales: Tensor) -> Tensor:
    return scales.half().contiguous().view(torch.uint8)


def _shifts(device: torch.device) -> Tensor:
    return torch.arange(8, dtype=torch.uint8, device=device)
