"""Matrices in 4 bits, for torch's int4 product. As in GGUF's Q4_0, a weight is (code - 8) times its block's scale.

Each device's kernel wants the codes in an order of its own, which torch does not document. It is found by packing the
codes' own positions, so that one copy of the weights serves the kernel, prompts and training alike.
"""

import math
from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from ...proof.fast_path import FastPath
from ...proof.trial import Case, Draw
from ...runtime import Runtime
from .matrix import BLOCK_SIZE, STRIP_HEIGHT, QuantizedMatrix, pad_outputs, padded

KERNEL_ROWS = 64

Packer = Callable[[Tensor], Tensor]  # It packs codes [outputs, inputs], and keeps each strip's together.


class Int4Matrix(QuantizedMatrix):
    def __init__(self, packed: Tensor, scales: Tensor, outputs: int, runtime: Runtime, packer: Packer) -> None:
        """`scales` is [blocks, outputs, 1], or the kernel's table, which has a zero beside each scale."""
        super().__init__(outputs, len(scales) * BLOCK_SIZE, runtime)
        self._packed, self._scales, self._packer = packed, scales, packer
        self._strips = packed.view(torch.uint8).view(scales.size(1) // STRIP_HEIGHT, -1)
        self._places = _places(packer, self.inputs, runtime.device)
        self.kernel_rows = 0 if packer is _in_order else KERNEL_ROWS

    @classmethod
    def pack(cls, codes: Tensor, scales: Tensor, runtime: Runtime, training: bool = False) -> "Int4Matrix":
        """Take `codes` [outputs, blocks, 32] and `scales` [outputs, blocks, 1].

        The kernel's table adds half a bit to each weight. So for `training` it is made for each product, and not kept.
        Rollouts must see what training sees, so the kernel is then used only if it computes in the runtime's type.
        """
        dtype = kernel_dtype(runtime)
        is_usable = dtype == runtime.dtype or not training
        if dtype and not (is_usable and INT4_PRODUCT.works(Case(runtime.device, dtype, (("blocks", codes.size(1)),)))):
            dtype = None
        packer = _kernel_packer(runtime) if dtype else _in_order
        packed = packer(pad_outputs(codes).flatten(1).to(runtime.device))
        scales = pad_outputs(scales).transpose(0, 1).contiguous().to(runtime.device)
        if dtype and not training:
            scales = _table(scales, dtype)
        return cls(packed, scales, len(codes), runtime, packer)

    @property
    def nbytes(self) -> int:
        return self._packed.nbytes + self._scales.nbytes

    def narrow(self, start: int, outputs: int) -> "Int4Matrix":
        end = padded(start + outputs)
        strips = self._packed.unflatten(0, (len(self._strips), -1))[start // STRIP_HEIGHT : end // STRIP_HEIGHT]
        return Int4Matrix(strips.flatten(0, 1), self._scales[:, start:end], outputs, self.runtime, self._packer)

    def rows(self, indices: Tensor) -> Tensor:
        places, size = self._places[indices % STRIP_HEIGHT], self._strips.size(1)
        pairs = self._strips[(indices // STRIP_HEIGHT)[:, None], places % size]
        return _scaled(torch.where(places < size, pairs & 15, pairs >> 4), self._scales[:, indices], torch.float32)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        codes = _nibbles(self._strips)
        if self._packer is not _in_order:
            codes = codes.gather(1, self._places.view(1, -1).expand_as(codes))
        return _scaled(codes.view(-1, self.inputs), self._scales, dtype)[: self.outputs]

    def _kernel_product(self, x: Tensor) -> Tensor:
        table = self._scales
        if table.size(2) == 1:
            table = _table(table, kernel_dtype(self.runtime) or x.dtype)
        product = torch._weight_int4pack_mm if self.runtime.is_accelerator else torch._weight_int4pack_mm_for_cpu
        output = product(x.to(table.dtype).contiguous(), self._packed, BLOCK_SIZE, table.contiguous())
        return output[:, : self.outputs].to(x.dtype).contiguous()


def kernel_dtype(runtime: Runtime) -> torch.dtype | None:
    """Return the type that the device's int4 product takes its inputs in, or None if it has no such product."""
    dtypes = runtime.capabilities.int4_dtypes
    return runtime.dtype if runtime.dtype in dtypes else next(iter(dtypes), None)


def _in_order(codes: Tensor) -> Tensor:
    """With no kernel to serve, a strip's `_nibbles` are its codes as they stand."""
    low, high = codes.view(len(codes) // STRIP_HEIGHT, 2, -1).unbind(1)
    return low | high << 4


def _for_accelerator(codes: Tensor) -> Tensor:
    pairs = codes[:, ::2] << 4 | codes[:, 1::2]
    return torch._convert_weight_to_int4pack(pairs, 2)  # Two tiles of 16 inputs divide every row.


def _for_cpu(codes: Tensor) -> Tensor:
    return torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1)


def _kernel_packer(runtime: Runtime) -> Packer:
    return _for_accelerator if runtime.is_accelerator else _for_cpu


def _nibbles(strips: Tensor) -> Tensor:
    return torch.cat([strips & 15, strips >> 4], dim=-1)


@cache
def _places(packer: Packer, inputs: int, device: torch.device) -> Tensor:
    """Return where each code of a strip is among its `_nibbles`, as [STRIP_HEIGHT, inputs]."""
    positions = torch.arange(STRIP_HEIGHT * inputs).view(STRIP_HEIGHT, inputs)
    held = torch.zeros(positions.numel(), dtype=torch.int64)
    for shift in range(0, positions.numel().bit_length(), 4):
        digits = (positions >> shift & 15).to(device, torch.uint8)
        held |= _nibbles(packer(digits).view(torch.uint8).flatten()).cpu().long() << shift
    return held.argsort().view_as(positions).to(device)


def _scaled(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    levels: Tensor = (codes.view(torch.int8) - 8).to(dtype).unflatten(1, (-1, BLOCK_SIZE))
    return levels.mul_(scales[..., :1].transpose(0, 1).contiguous().to(dtype)).flatten(1)


def _table(scales: Tensor, dtype: torch.dtype) -> Tensor:
    return F.pad(scales.to(dtype), (0, 1))


def random_blocks(draw: Draw, blocks: int) -> tuple[Tensor, Tensor, Tensor]:
    shape = (3 * STRIP_HEIGHT, blocks * BLOCK_SIZE)
    codes = torch.randint(16, shape, dtype=torch.uint8, generator=draw.generator)
    return draw(9, shape[1]), codes, draw(blocks, shape[0], 1, std=0.02)


def sliced_products(whole: QuantizedMatrix, x: Tensor) -> list[Tensor]:
    """The last strips are used alone, which shows that a packed matrix can be sliced, and can be unpacked."""
    matrix = whole.narrow(STRIP_HEIGHT, whole.outputs - STRIP_HEIGHT)
    return [matrix.linear(x[:1]), matrix.linear(x), matrix.dequantize(x.dtype)]


def plain_products(x: Tensor, codes: Tensor, scales: Tensor) -> list[Tensor]:
    weight = _scaled(codes, scales, x.dtype)[STRIP_HEIGHT:]
    return [F.linear(x[:1], weight), F.linear(x, weight), weight]


def _packed_products(x: Tensor, codes: Tensor, scales: Tensor) -> list[Tensor]:
    packer = _kernel_packer(runtime := Runtime(x.device, x.dtype))
    return sliced_products(Int4Matrix(packer(codes), scales, len(codes), runtime, packer), x)


INT4_PRODUCT = FastPath("the 4-bit product", _packed_products, plain_products, random_blocks, max_slowdown=math.inf)
