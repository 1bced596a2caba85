"""Matrices in GGUF's Q4_0 and Q8_0, laid out for the kernel in x86/tiles.cpp.

A tile has 16 outputs and one block of inputs: the codes, and then the 16 scales in float16. In 8 bits, each 16 bits of
codes are two neighboring inputs of one output. In 4 bits, each 32 bits are 8 inputs of one output: the even ones in the
low half, and the odd ones in the high half.
"""

import math
from functools import partial

import torch
from torch import Tensor

from ...proof.fast_path import FastPath
from ...proof.trial import Case
from ...runtime import Runtime
from ..x86.library import call, has_kernels
from .int4 import KERNEL_ROWS, plain_products, random_blocks, sliced_products
from .matrix import ANY_ROWS, BLOCK_SIZE, QuantizedMatrix, pad_outputs, padded, slice_height

TILE_HEIGHT = 16
SCALE_BYTES = 2 * TILE_HEIGHT


class TiledMatrix(QuantizedMatrix):
    def __init__(self, tiles: Tensor, outputs: int, runtime: Runtime) -> None:
        """`tiles` is [outputs / 16, blocks, bytes]."""
        super().__init__(outputs, tiles.size(1) * BLOCK_SIZE, runtime)
        self.tiles = tiles
        # It outruns a product in float32 at any size, but not one in bfloat16.
        self.kernel_rows = ANY_ROWS if runtime.prompt_dtype == torch.float32 else KERNEL_ROWS

    @classmethod
    def pack(cls, codes: Tensor, scales: Tensor, runtime: Runtime) -> "TiledMatrix":
        """Take Q4_0's `codes` [outputs, blocks, 32], or Q8_0's as signed bytes, and `scales` [outputs, blocks, 1]."""
        by_tile = (-1, TILE_HEIGHT, codes.size(1))
        if codes.dtype == torch.int8:
            pairs = pad_outputs(codes).contiguous().view(torch.int16).view(*by_tile, 16).permute(0, 2, 3, 1)
        else:
            low, high = pad_outputs(codes).view(*by_tile, 4, 2, 2, 2).unbind(-2)
            pairs = (low | high << 4).permute(0, 2, 3, 1, 5, 4)
        parts = pairs, pad_outputs(scales).half().reshape(by_tile).mT
        as_bytes = [part.flatten().view(torch.uint8).view(*part.shape[:2], -1) for part in parts]
        return cls(torch.cat(as_bytes, dim=-1), len(codes), runtime)

    @classmethod
    def quantize(cls, weight: Tensor, runtime: Runtime) -> "TiledMatrix":
        """Round to Q8_0, a slice at a time."""
        slices = []
        for part in weight.detach().split(slice_height(weight.size(1), runtime)):
            values = part.float().unflatten(1, (-1, BLOCK_SIZE))
            scales = (values.abs().amax(dim=-1, keepdim=True) / 127).clamp(min=2**-24).half()
            slices.append(cls.pack((values / scales).round_().clamp_(-127, 127).char(), scales, runtime).tiles)
        return cls(torch.cat(slices), len(weight), runtime)

    @property
    def nbytes(self) -> int:
        return self.tiles.nbytes

    def narrow(self, start: int, outputs: int) -> "TiledMatrix":
        tiles = self.tiles[start // TILE_HEIGHT : padded(start + outputs) // TILE_HEIGHT]
        return TiledMatrix(tiles, outputs, self.runtime)

    def rows(self, indices: Tensor) -> Tensor:
        tiles, within = indices // TILE_HEIGHT, indices % TILE_HEIGHT
        codes = self.tiles[..., :-SCALE_BYTES]
        if bits_of(self.tiles) == 8:
            levels = codes.view(torch.int8).unflatten(2, (16, TILE_HEIGHT, 2))[tiles, :, :, within].flatten(2).float()
        else:
            pairs = codes.unflatten(2, (4, TILE_HEIGHT, 2, 2))[tiles, :, :, within].mT
            levels = torch.stack([pairs & 15, pairs >> 4], dim=-2).flatten(2).float() - 8
        scales = self.tiles[..., -SCALE_BYTES:].view(torch.float16)[tiles, :, within, None]
        return torch.flatten(levels * scales, 1)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        transposed: Tensor = torch.ops.kindling.tiles_transposed(self.tiles)
        return transposed[:, : self.outputs].to(dtype).T

    def _kernel_product(self, x: Tensor) -> Tensor:
        product = torch.ops.kindling.tiles_product if torch.compiler.is_compiling() else _product
        output: Tensor = product(self.tiles, x.float())
        return (output if self.outputs == output.size(1) else output[:, : self.outputs].contiguous()).to(x.dtype)


def has_tiled_product(runtime: Runtime) -> bool:
    return has_kernels(runtime.device) and TILED_PRODUCT.works(Case(runtime.device))


def bits_of(tiles: Tensor) -> int:
    return 8 * (tiles.size(2) - SCALE_BYTES) // (TILE_HEIGHT * BLOCK_SIZE)


def _product(tiles: Tensor, x: Tensor) -> Tensor:
    (count, blocks, _), (rows, inputs), x = tiles.shape, x.shape, x.contiguous()
    assert inputs == blocks * BLOCK_SIZE
    output = x.new_empty(rows, outputs := count * TILE_HEIGHT)
    call("tiles_product", tiles, bits_of(tiles), x, output, rows, blocks, outputs)
    return output


def _room_for_transposed(tiles: Tensor) -> Tensor:
    return tiles.new_empty(tiles.size(1) * BLOCK_SIZE, tiles.size(0) * TILE_HEIGHT, dtype=torch.float32)


def _transposed(tiles: Tensor) -> Tensor:
    output = _room_for_transposed(tiles)
    call("tiles_transposed", tiles, bits_of(tiles), output, tiles.size(1), output.size(1))
    return output


# As operators, the kernels can stand in a compiled block. The compiler takes a result's shape from the "Meta" form.
OPERATORS = torch.library.Library("kindling", "FRAGMENT")
OPERATORS.define("tiles_product(Tensor tiles, Tensor x) -> Tensor")
OPERATORS.impl("tiles_product", _product, "CPU")
OPERATORS.impl("tiles_product", lambda tiles, x: x.new_empty(x.size(0), tiles.size(0) * TILE_HEIGHT), "Meta")
OPERATORS.define("tiles_transposed(Tensor tiles) -> Tensor")
OPERATORS.impl("tiles_transposed", _transposed, "CPU")
OPERATORS.impl("tiles_transposed", _room_for_transposed, "Meta")


def _tiled_products(x: Tensor, codes: Tensor, scales: Tensor) -> list[Tensor]:
    """The weights are tried in 4 bits, and then the same ones in 8."""
    blocks, runtime = codes.unflatten(1, (-1, BLOCK_SIZE)), Runtime(x.device)
    narrow = TiledMatrix.pack(blocks, scales.transpose(0, 1), runtime)
    wide = TiledMatrix.pack((blocks.char() - 8) * 16, scales.transpose(0, 1) / 16, runtime)
    return sliced_products(narrow, x) + sliced_products(wide, x)


TILED_PRODUCT = FastPath(
    "quantized products for x86",
    _tiled_products,
    lambda *inputs: 2 * plain_products(*inputs),
    partial(random_blocks, blocks=3),
    max_slowdown=math.inf,
)
