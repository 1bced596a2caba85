"""Matrices stored in 8 bits, and their products.

Only the weights are quantized. Inputs stay floats, so an outlier among them costs no accuracy, and one row of a batch
cannot affect another. Decoding is limited by reading the weights, so it uses a kernel that reads the bytes directly.
A prompt is limited by arithmetic, so for many rows a slice of the matrix is dequantized and multiplied as floats.
"""

from abc import ABC, abstractmethod
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from ..proof.fast_path import FastPath
from ..proof.trial import Case, Draw
from ..runtime import Runtime

STRIP_HEIGHT = 64  # Matrices are padded to a multiple of this many outputs, and are sliced only there.
FEWEST_PROMPT_ROWS = 128  # From this many rows on, a product is computed in the runtime's `prompt_dtype`.
LARGEST_TRIED = 4096  # A matrix with more outputs is tried with this many.

Floats = NDArray[np.float32]


class Int8Matrix(ABC):
    """A linear layer's matrix [outputs, inputs]."""

    kernel_rows: int  # With more rows than this, dequantizing is faster than the 8-bit kernel.

    def __init__(self, outputs: int, inputs: int, runtime: Runtime) -> None:
        self.outputs = outputs
        self.inputs = inputs
        self.runtime = runtime

    def linear(self, x: Tensor) -> Tensor:
        """Return x @ matrix.T in the type of `x` [rows, inputs]."""
        rows = x.shape[0]
        if 0 < rows <= self.kernel_rows:
            return self._kernel_product(x)
        return self._sliced_product(x)

    def _sliced_product(self, x: Tensor, *_: Tensor) -> Tensor:
        rows = x.shape[0]
        output = x.new_empty(rows, _padded(self.outputs))
        if rows >= FEWEST_PROMPT_ROWS:
            x = x.to(self.runtime.prompt_dtype)
        height = _slice_height(self.inputs, self.runtime)
        for start in range(0, self.outputs, height):
            part = self.narrow(start, min(height, self.outputs - start))
            part._float_product(x, output[:, start : start + height])
        return output[:, : self.outputs].contiguous()

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def narrow(self, start: int, outputs: int) -> "Int8Matrix":
        """Return some of the outputs, without a copy. `start` is a multiple of STRIP_HEIGHT."""

    @abstractmethod
    def rows(self, indices: Tensor) -> Tensor:
        """Return these rows as floats [len(indices), inputs], which is an embedding's lookup."""

    @abstractmethod
    def dequantize(self) -> Tensor: ...

    @abstractmethod
    def _kernel_product(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def _float_product(self, x: Tensor, output: Tensor) -> None:
        """Write the product to `output`, with the padding's outputs."""


class BlockMatrix(Int8Matrix):
    """The layout for x86. A block is one input's weights for a strip of 64 outputs, with their own scale and minimum.

    A strip's outputs are the sum of its blocks, each weighted by its input. That is what a quantized embedding bag
    computes, and torch has no faster kernel that multiplies bytes by floats: it nearly reaches the memory's bandwidth.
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
        blocks = torch.empty(_padded(outputs) // STRIP_HEIGHT, inputs, STRIP_HEIGHT + 8, dtype=torch.uint8)
        height = _slice_height(inputs, runtime)
        for part, target in zip(weight.split(height), blocks.split(height // STRIP_HEIGHT), strict=True):
            values = _pad_outputs(part).view(-1, STRIP_HEIGHT, inputs).mT.reshape(-1, STRIP_HEIGHT)
            packed = torch.ops.quantized.embedding_bag_byte_prepack(values.float().contiguous())
            target.copy_(packed.view_as(target))
        return cls(blocks, outputs, runtime)

    @property
    def nbytes(self) -> int:
        return self._blocks.nbytes

    def narrow(self, start: int, outputs: int) -> "BlockMatrix":
        if outputs == self.outputs:
            return self
        blocks = self._blocks[start // STRIP_HEIGHT : _padded(start + outputs) // STRIP_HEIGHT]
        return BlockMatrix(blocks, outputs, self.runtime)

    def rows(self, indices: Tensor) -> Tensor:
        strips = indices // STRIP_HEIGHT
        scales, minimums = self._blocks.view(torch.float32)[strips, :, -2:].unbind(-1)
        return torch.addcmul(minimums, scales, self._blocks[strips, :, indices % STRIP_HEIGHT])

    def dequantize(self) -> Tensor:
        return self._strips().mT.flatten(0, 1)[: self.outputs]

    def times_vector(self, x: Floats) -> Floats:
        """Multiply one row, [1, inputs]."""
        weights = torch.from_numpy(x.repeat(self._num_strips, axis=0).ravel())  # Each bag reads its own copy.
        # Keywords would slow the call down. The last argument says that the offsets include the last bag's end.
        sums: Tensor = self._sum_bags(self._table, self._indices, self._offsets, False, 0, False, weights, None, True)
        row = sums.numpy().reshape(1, -1)
        return row if row.size == self.outputs else row[:, : self.outputs]

    def _kernel_product(self, x: Tensor) -> Tensor:
        products = [self.times_vector(row) for row in x.detach().float().numpy()[:, None]]
        return torch.from_numpy(np.concatenate(products)).to(x.dtype)

    def _float_product(self, x: Tensor, output: Tensor) -> None:
        strips = self._strips().to(x.dtype)
        products = torch.bmm(x.expand(len(strips), -1, -1), strips)  # [strips, rows, height]
        output.unflatten(1, (-1, STRIP_HEIGHT)).copy_(products.transpose(0, 1))

    def _strips(self) -> Tensor:
        """Return the weights in float32, as [strips, inputs, height]."""
        values: Tensor = torch.ops.quantized.embedding_bag_byte_unpack(self._table)
        return values.view(-1, self.inputs, STRIP_HEIGHT)


class RowMatrix(Int8Matrix):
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
        codes = torch.empty(_padded(outputs), inputs, dtype=torch.int8, device=runtime.device)
        scales = torch.empty(len(codes), dtype=runtime.dtype, device=runtime.device)
        height = _slice_height(inputs, runtime)
        slices = zip(weight.split(height), codes.split(height), scales.split(height), strict=True)
        for part, part_codes, part_scales in slices:
            values = _pad_outputs(part).float()
            # The scale is rounded to its type first, so that the integers make up for that rounding.
            scale = (values.abs().amax(dim=1) / 127).clamp(min=torch.finfo(runtime.dtype).tiny).to(runtime.dtype)
            part_codes.copy_((values / scale[:, None]).round_().clamp_(-127, 127).to(torch.int8))
            part_scales.copy_(scale)
        return cls(codes, scales, outputs, runtime)

    @property
    def nbytes(self) -> int:
        return self._codes.nbytes + self._scales.nbytes

    def narrow(self, start: int, outputs: int) -> "RowMatrix":
        end = _padded(start + outputs)
        return RowMatrix(self._codes[start:end], self._scales[start:end], outputs, self.runtime)

    def rows(self, indices: Tensor) -> Tensor:
        return self._codes.index_select(0, indices) * self._scales.index_select(0, indices)[:, None]

    def dequantize(self) -> Tensor:
        return (self._codes * self._scales[:, None])[: self.outputs]

    def _kernel_product(self, x: Tensor) -> Tensor:
        output = ROW_PRODUCT(x.contiguous(), self._codes, self._scales.to(x.dtype), fallback=self._sliced_product)
        return output[:, : self.outputs].contiguous().to(x.dtype)

    def _float_product(self, x: Tensor, output: Tensor) -> None:
        output.copy_(_plain_row_product(x, self._codes, self._scales.to(x.dtype)))


def quantize(weight: Tensor, runtime: Runtime) -> Int8Matrix:
    """Return `weight` [outputs, inputs] on the runtime's device, in the layout that its kernel reads."""
    case = Case(runtime.device, runtime.dtype, (("inputs", weight.size(1)),))
    has_blocks = runtime.capabilities.int8_kernel == "blocks" and BLOCK_PRODUCT.works(case)
    return (BlockMatrix if has_blocks else RowMatrix).quantize(weight.detach(), runtime)


def _plain_row_product(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return F.linear(x, codes * scales[:, None])


def _row_example(draw: Draw, inputs: int, outputs: int, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    codes = torch.randint(-127, 128, (outputs, inputs), dtype=torch.int8, generator=draw.generator)
    return draw(rows, inputs).detach(), codes, draw(outputs, std=1e-3).detach().abs()


def _row_sizes(x: Tensor, codes: Tensor, _: Tensor) -> dict[str, int]:
    return {"inputs": x.size(1), "outputs": min(len(codes), LARGEST_TRIED), "rows": 1 if len(x) == 1 else 8}


def _block_example(draw: Draw, inputs: int) -> tuple[Tensor, Tensor, Int8Matrix]:
    """The weights fill each block's range in whole steps, so that quantizing them changes nothing."""
    weight = torch.randint(-128, 128, (4 * STRIP_HEIGHT, inputs), generator=draw.generator) / 1024
    weight[::STRIP_HEIGHT], weight[1::STRIP_HEIGHT] = -128 / 1024, 127 / 1024
    return draw(8, inputs), weight, BlockMatrix.quantize(weight, Runtime(draw.case.device))


ROW_PRODUCT = FastPath(
    "the 8-bit product",
    lambda x, codes, scales: torch._weight_int8pack_mm(x, codes, scales),
    _plain_row_product,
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


def _padded(outputs: int) -> int:
    return outputs + -outputs % STRIP_HEIGHT


def _pad_outputs(weight: Tensor) -> Tensor:
    """Repeat the last output up to a whole strip, which widens the range of no block."""
    padding = -len(weight) % STRIP_HEIGHT
    return torch.cat([weight, weight[-1:].expand(padding, -1)]) if padding else weight


def _slice_height(inputs: int, runtime: Runtime) -> int:
    """Return how many outputs to hold as floats at once."""
    return _padded(max(1, runtime.capabilities.working_set // 2 // inputs))
