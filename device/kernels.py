"""Products whose best kernel depends on the device."""

import platform
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

FEW_ROWS, STRIP = 24, 32


@cache
def vector_products_are_slow() -> bool:
    """On AMD's processors, Intel's library multiplies a matrix by a single row on one core alone."""
    about = Path("/proc/cpuinfo")
    maker = about.read_text()[:200] if about.is_file() else platform.processor()
    return torch.backends.mkl.is_available() and "AuthenticAMD" in maker


def few_rows_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` of [rows, width]. For several rows a CPU's library first copies the whole weight into a layout of its
    own, which takes twice as long as reading it. Thin strips are multiplied where they lie."""
    fewest = 1 if vector_products_are_slow() else 2
    if not (
        fewest <= inputs.size(0) <= FEW_ROWS and inputs.is_cpu and weight.numel() > 1 << 16 and len(weight) % STRIP == 0
    ):
        return F.linear(inputs, weight, bias)
    strips = weight.view(-1, STRIP, weight.size(1))
    output = torch.bmm(inputs.expand(len(strips), -1, -1), strips.mT).transpose(0, 1).flatten(1)
    return output if bias is None else output + bias


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, where `total` is float32 and large. A CPU would copy all of the product to widen it."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
        return
    rows = max(1, (1 << 21) // total.size(1)) if total.is_cpu else len(total)
    for part, own in zip(total.split(rows), left.split(rows), strict=True):
        part += own @ right


def grouped_linear(inputs: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """Multiply the first `counts[0]` inputs by `weights[0]`, the next `counts[1]` by `weights[1]`, and so on."""
    aligned = weights.size(1) % 8 == 0 and weights.size(2) % 8 == 0
    if inputs.dtype == torch.bfloat16 and aligned and has_flash_kernels(inputs.device):
        return F.grouped_mm(inputs, weights.to(inputs.dtype).mT, offs=counts.cumsum(0, dtype=torch.int32))
    groups = inputs.split(counts.tolist())
    pairs = zip(groups, weights.unbind(), strict=True)
    return torch.cat([F.linear(group, weight.to(group.dtype)) for group, weight in pairs])


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The type that a matrix product with this tensor would run in."""
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype


def has_flash_kernels(device: torch.device) -> bool:
    """torch is built without them for Windows."""
    if device.type != "cuda" or torch.version.hip:
        return False
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device) >= (8, 0)


# What `torch.compiler.assume_constant_result` does, without the two seconds that importing the compiler takes.
has_flash_kernels._dynamo_marked_constant = True  # type: ignore[attr-defined]
