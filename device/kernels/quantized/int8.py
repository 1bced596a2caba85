"""Matrices in 8 bits, for torch's own kernels: in a layout for x86 and in one for other devices."""

from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ...proof.fast_path import FastPath
from ...proof.trial import Case, Draw
from ...runtime import Runtime
from .matrix import BLOCK_SIZE, STRIP_HEIGHT, QuantizedMatrix, pad_outputs, padded, slice_height
from .tiles import TiledMatrix, has_tiled_product

LARGEST_TRIED = 4096  # A matrix with more outputs is tried with this many.


class BlockMatrix(QuantizedMatrix):
    """The layout for x86 where Kindling's own kernels cannot be built, as on Windows.

    A block is one input's weights for a strip of 64 outputs, with their own scale and minimum. A strip's outputs are
    the sum of its blocks, each weighted by its input. That is what a quantized embedding bag computes, and torch has no
    faster kernel that multiplies bytes by floats.
    """

    kernel_rows = 7

    def __init__(self, blocks: Tensor, outputs: int, runtime: Runtime) -> None:
        """`blocks` is [strips, inputs, 72] bytes: 64 weights, and then their scale and minimum in float32."""
        strips, inputs, _ = blocks.shape
        super().__init__(outputs, inputs, runtime)
        self._blocks = blocks
        self._table = blocks.flatten(0, 1)
        self._num_strips = strips
        self._indices, self._offsets = _bags(strips, inputs)
        self._sum_bags = torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default

    @classmethod
    def quantize(cls, weight: Tensor, runtime: Runtime) -> "BlockMatrix":
        outputs, inputs = weight.shape
        blocks = torch.empty(padded(outputs) // STRIP_HEIGHT, inputs, STRIP_HEIGHT + 8, dtype=torch.uint8)
        height = slice_height(inputs, runtime)
        for part, target in zip(weight.split(height), blocks.split(height // STRIP_HEIGHT), strict=True):
            values = pad_outputs(part).view(-1, STRIP_HEIGHT, inputs).mT.reshape(-1, STRIP_HEIGHT)
            packed = torch.ops.quantized.embedding_bag_byte_prepack(values.float().contiguous())
            target.copy_(packed.view_as(target))
        return cls(blocks, outputs, runtime)

    @property
    def nbytes(self) -> int:
        return self._blocks.nbytes

    def narrow(self, start: int, outputs: int) -> "BlockMatrix":
        if outputs == self.outputs:
            return self
        blocks = self._blocks[start // STRIP_HEIGHT : padded(start + outputs) // STRIP_HEIGHT]
        return BlockMatrix(blocks, outputs, self.runtime)

    def rows(self, indices: Tensor) -> Tensor:
        strips = indices // STRIP_HEIGHT
        scales, minimums = self._blocks.view(torch.float32)[strips, :, -2:].unbind(-1)
        return torch.addcmul(minimums, scales, self._blocks[strips, :, indices % STRIP_HEIGHT])

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self._strips().mT.flatten(0, 1)[: self.outputs].to(dtype)

    def _kernel_product(self, x: Tensor) -> Tensor:
        by_bag = x.detach().float().repeat(1, self._num_strips)  # Each bag reads its own copy of a row.
        bags = partial(self._sum_bags, self._table, self._indices, self._offsets, include_last_offset=True)
        return torch.stack([bags(per_sample_weights=row).flatten()[: self.outputs] for row in by_bag]).to(x.dtype)

    def _float_product(self, x: Tensor, output: Tensor) -> None:
        strips = self._strips().to(x.dtype)
        products = torch.bmm(x.expand(len(strips), -1, -1), strips)  # [strips, rows, height]
        output.unflatten(1, (-1, STRIP_HEIGHT)).copy_(products.transpose(0, 1))

    def _strips(self) -> Tensor:
        """Return the weights in float32, as [strips, inputs, height]."""
        values: Tensor = torch.ops.quantized.embedding_bag_byte_unpack(self._table)
        return values.view(-1, self.inputs, STRIP_HEIGHT)


class RowMatrix(QuantizedMatrix):
    """The layout for GPUs and Arm. Each output's weights are integers from -127 to 127, with one scale."""

    def __init__(self, codes: Tensor, scales: Tensor, outputs: int, runtime: Runtime) -> None:
        super().__init__(outputs, codes.size(1), runtime)
        self._codes = codes
        self._scales = scales
        has_kernel = runtime.capabilities.int8_kernel and self.inputs % 32 == 0  # Apple's takes no other width.
        self.kernel_rows = 8 if has_kernel else 0

    @classmethod
    def quantize(cls, weight: Tensor, runtime: Runtime) -> "RowMatrix":
        outputs, inputs = weight.shape
        codes = torch.empty(padded(outputs), inputs, dtype=torch.int8, device=runtime.device)
        scales = torch.empty(len(codes), dtype=runtime.dtype, device=runtime.device)
        height = slice_height(inputs, runtime)
        slices = zip(weight.split(height), codes.split(height), scales.split(height), strict=True)
        for part, part_codes, part_scales in slices:
            values = pad_outputs(part).float()
            # The scale is rounded to its type first, so that the integers make up for that rounding.
            scale = (values.abs().amax(dim=1) / 127).clamp(min=torch.finfo(runtime.dtype).tiny).to(runtime.dtype)
            part_codes.copy_((values / scale[:, None]).round_().clamp_(-127, 127).to(torch.int8))
            part_scales.copy_(scale)
        return cls(codes, scales, outputs, runtime)

    @property
    def nbytes(self) -> int:
        return self._codes.nbytes + self._scales.nbytes

    def narrow(self, start: int, outputs: int) -> "RowMatrix":
        end = padded(start + outputs)
        return RowMatrix(self._codes[start:end], self._scales[start:end], outputs, self.runtime)

    def rows(self, indices: Tensor) -> Tensor:
        return self._codes.index_select(0, indices) * self._scales.index_select(0, indices)[:, None]

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return (self._codes * self._scales[:, None].to(dtype))[: self.outputs]

    def _kernel_product(self, x: Tensor) -> Tensor:
        output = ROW_PRODUCT(x.contiguous(), self._codes, self._scales.to(x.dtype), fallback=self._sliced_product)
        return output[:, : self.outputs].contiguous().to(x.dtype)


def quantize(weight: Tensor, runtime: Runtime) -> QuantizedMatrix:
    """Return `weight` [outputs, inputs] on the runtime's device, in the layout that its kernel reads."""
    if weight.size(1) % BLOCK_SIZE == 0 and has_tiled_product(runtime):
        return TiledMatrix.quantize(weight, runtime)
    case = Case(runtime.device, runtime.dtype, (("inputs", weight.size(1)),))
    has_blocks = runtime.capabilities.int8_kernel == "blocks" and BLOCK_PRODUCT.works(case)
    return (BlockMatrix if has_blocks else RowMatrix).quantize(weight.detach(), runtime)


def _row_example(draw: Draw, inputs: int, outputs: int, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    codes = torch.randint(-127, 128, (outputs, inputs), dtype=torch.int8, generator=draw.generator)
    return draw(rows, inputs).detach(), codes, draw(outputs, std=1e-3).detach().abs()


def _row_sizes(x: Tensor, codes: Tensor, _: Tensor) -> dict[str, int]:
    return {"inputs": x.size(1), "outputs": min(len(codes), LARGEST_TRIED), "rows": 1 if len(x) == 1 else 8}


def _block_example(draw: Draw, inputs: int) -> tuple[Tensor, Tensor, QuantizedMatrix]:
    """The weights fill each block's range in whole steps, so that quantizing them changes nothing."""
    weight = torch.randint(-128, 128, (4 * STRIP_HEIGHT, inputs), generator=draw.generator) / 1024
    weight[::STRIP_HEIGHT], weight[1::STRIP_HEIGHT] = -128 / 1024, 127 / 1024
    return draw(8, inputs), weight, BlockMatrix.quantize(weight, Runtime(draw.case.device))


ROW_PRODUCT = FastPath(
    "the 8-bit product",
    lambda x, codes, scales: torch._weight_int8pack_mm(x, codes, scales),
    lambda x, codes, scales: F.linear(x, codes * scales[:, None]),
    _row_example,
    _row_sizes,
    max_slowdown=1.5,  # CUDA's kernel gives each output to one thread, and so can lose to dequantizing.
)
BLOCK_PRODUCT = FastPath(
    "8-bit blocks",
    lambda x, _, matrix: [matrix.linear(x[:1]), matrix.linear(x)],
    lambda x, weight, _: [F.linear(rows.float(), weight) for rows in (x[:1], x)],
    _block_example,
    max_slowdown=20,  # It saves memory too, and in a trial the float matrix stays in the cache.
)


@cache
def _bags(strips: int, inputs: int) -> tuple[Tensor, Tensor]:
    """Return the indices and offsets that make each strip a bag. Matrices of one shape share them."""
    indices = torch.arange(strips * inputs, dtype=torch.int32)
    offsets = torch.arange(strips + 1, dtype=torch.int32) * inputs
    return indices, offsets
