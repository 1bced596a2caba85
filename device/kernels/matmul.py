"""Matrix products."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..capabilities import SAFE_REDUCTION, capabilities
from ..precision import compute_dtype
from ..proof.fast_path import FastPath
from .x86 import library as x86

FEW_ROWS = 24
FEW_ROWS_ON_X86 = 64
FEW_ROWS_IF_LARGE = 128
SMALL_WEIGHT = 1 << 16
LARGE_WEIGHT = 1 << 22  # Such a weight is copied through main memory, so strips pay for more rows.
STRIP_HEIGHT = 32
CPU_STRIP_SIZE = 1 << 19  # This many float32 numbers stay in a CPU's cache.

Dequantizer = Callable[[torch.dtype], Tensor]
Product = Callable[[Tensor], Tensor]


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` of `inputs` [..., width], faster when a CPU decodes a few tokens.

    For several rows, a CPU's library first copies the whole weight into a layout of its own, which takes twice as long
    as reading it. So the weight is multiplied where it lies: by our own kernel, or else in thin strips. In half
    precision, that is no faster.
    """
    rows = inputs.shape[0]
    if torch.is_grad_enabled() or not isinstance(weight, Tensor):  # A quantized one has a kernel.
        return F.linear(inputs, weight, bias)
    if rows > FEW_ROWS_IF_LARGE or compute_dtype(inputs) != torch.float32:
        return F.linear(inputs, weight, bias)
    if inputs.dim() != 2:
        return linear(inputs.reshape(-1, inputs.size(-1)), weight, bias).view(*inputs.shape[:-1], -1)
    product = _product_in_place(inputs, weight)
    if product is None:
        return F.linear(inputs, weight, bias)
    output = product(inputs, weight)
    return output if bias is None else output + bias


def _product_in_place(inputs: Tensor, weight: Tensor) -> Callable[[Tensor, Tensor], Tensor] | None:
    device, rows, size = capabilities(inputs.device), len(inputs), weight.numel()
    if device.accelerator or size <= SMALL_WEIGHT or inputs.dtype != torch.float32 or torch.compiler.is_compiling():
        return None
    if 0 < rows <= FEW_ROWS_ON_X86 and suits_x86(weight) and x86.has_kernels(inputs.device):
        return X86_PRODUCT
    is_few = rows <= FEW_ROWS or size >= LARGE_WEIGHT
    gains = is_few and (rows > 1 or device.slow_vector_products)
    return STRIP_PRODUCT if gains and len(weight) % STRIP_HEIGHT == 0 else None


def suits_x86(weight: Tensor) -> bool:
    return weight.dtype is torch.float32 and weight.size(0) % 4 == weight.size(1) % 8 == 0 and weight.is_contiguous()


def _run_linear(inputs: Tensor, weight: Tensor) -> Tensor:
    (rows, width), outputs = inputs.shape, len(weight)
    assert width == weight.size(1)
    output = inputs.new_empty(rows, outputs)
    x86.call("linear", inputs, weight, output, rows, width, outputs)
    return output


def _multiply_strips(inputs: Tensor, weight: Tensor) -> Tensor:
    rows, (outputs, width) = len(inputs), weight.shape
    strips = weight.view(-1, STRIP_HEIGHT, width).mT
    products = torch.bmm(inputs.expand(outputs // STRIP_HEIGHT, rows, width), strips)  # [strips, rows, height]
    return (products if rows == 1 else products.transpose(0, 1)).reshape(rows, outputs)


STRIP_PRODUCT = FastPath(
    "products in strips",
    _multiply_strips,
    F.linear,
    lambda draw, width, lone_row: (draw(1 if lone_row else 8, width), draw(8 * STRIP_HEIGHT, width)),
    lambda inputs, _: {"width": inputs.shape[1], "lone_row": inputs.shape[0] == 1},
)
X86_PRODUCT = FastPath(
    "the product of a few rows for x86",
    lambda inputs, weight: _run_linear(inputs.contiguous(), weight),
    F.linear,
    lambda draw, width: (draw(8, width), draw(8 * STRIP_HEIGHT, width)),
    lambda inputs, _: {"width": inputs.shape[1]},
)


def add_low_rank(output: Tensor, low_rank: Tensor, b: Tensor, scale: float) -> Tensor:
    """Add `scale * low_rank @ b.T` to `output`, in place."""
    b = b.T.to(low_rank.dtype)
    if not capabilities(output.device).accelerator and torch.is_grad_enabled():
        b = b.contiguous()  # Autograd follows this layout, in which a CPU's thin products are three times as fast.
    return output.addmm_(low_rank, b, alpha=scale)


def dequantized_linear(inputs: Tensor, dequantize: Dequantizer, product: Product | None = None) -> Tensor:
    """Compute `F.linear` with a frozen weight, which is dequantized again for the backward pass and not kept.

    `product` is a faster way to compute the forward pass.
    """
    output: Tensor = _DequantizedLinear.apply(inputs, dequantize, product)
    return output


class _DequantizedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, dequantize: Dequantizer, product: Product | None) -> Tensor:
        ctx.dequantize = dequantize
        if product:
            return product(inputs).detach()  # As a view, it could not take an adapter's share in place.
        return F.linear(inputs, dequantize(inputs.dtype))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return upstream @ ctx.dequantize(upstream.dtype), None, None


def sliced_matmul(left: Tensor, right: Tensor) -> Tensor:
    """Compute `left @ right` as a sum of products that are each short enough for every device to get right."""
    if left.size(-1) <= SAFE_REDUCTION:
        return left @ right
    slices = zip(left.split(SAFE_REDUCTION, dim=-1), right.split(SAFE_REDUCTION, dim=-2), strict=True)
    first, *others = (left_slice @ right_slice for left_slice, right_slice in slices)
    total: Tensor = sum(others, first)
    return total


def strip_height(matrix: Tensor) -> int:
    """Return how many of a large matrix's rows to work on at once. An accelerator takes them all."""
    return max(1, len(matrix) if capabilities(matrix.device).accelerator else CPU_STRIP_SIZE // matrix.size(1))


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to `total`, which is large and float32, in place."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
        return
    # A CPU would copy the whole product to convert it to float32, so there it is made a strip at a time.
    height = strip_height(total)
    for total_strip, left_strip in zip(total.split(height), left.split(height), strict=True):
        total_strip += left_strip @ right


def frobenius_norms(matrices: Tensor) -> Tensor:
    """Return the norm of each matrix in [..., rows, columns].

    The rows' norms come first, because an Apple GPU gives each result of a reduction to only one of its cores.
    """
    norms: Tensor = torch.linalg.vector_norm(torch.linalg.vector_norm(matrices, dim=-1), dim=-1)
    return norms
