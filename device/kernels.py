"""Products whose best kernel depends on the device."""

import torch
import torch.nn.functional as F
from torch import Tensor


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


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def has_flash_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 0)
