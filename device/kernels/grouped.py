"""A linear layer with one weight for each expert, where each input goes through only its own expert's."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..capabilities import capabilities
from ..proof.fast_path import FastPath
from ..proof.trial import Case, Draw

LARGEST_PADDING = 512
LARGEST_TRIED = 1024  # A wider expert is tried at this size, with the same alignment.


class ExpertGroups:
    """An order of the inputs in which each expert's are adjacent, so that each expert takes one matrix product."""

    def __init__(self, expert_ids: Tensor, counts: Tensor, one_kernel: bool) -> None:
        """`expert_ids` names each input's expert, and `counts` says how many inputs each expert has."""
        self.order = expert_ids.argsort(stable=True)  # For each place in the groups, which input stands there.
        self.places = self.order.argsort()  # For each input, where it stands in the groups.
        self._offsets = counts.cumsum(0, dtype=torch.int32) if one_kernel else None
        if one_kernel:
            return
        multiple = _size_multiple(len(expert_ids) // len(counts), expert_ids.device)
        padding = -counts % multiple
        self._sizes = (counts + padding).tolist()  # This is the layer's only wait for the device.
        if multiple > 1:  # The padding repeats input 0, and its results are never read.
            self.places = self.places + (padding.cumsum(0) - padding)[expert_ids]
            inputs = torch.arange(len(expert_ids), device=expert_ids.device)
            self.order = self.order.new_zeros(sum(self._sizes)).scatter_(0, self.places, inputs)

    def linear(self, inputs: Tensor, weights: Tensor) -> Tensor:
        """Multiply `inputs`, which are in this order, by their experts' `weights` [experts, outputs, width]."""
        weights = weights.to(inputs.dtype)
        if self._offsets is not None:
            return _grouped_product(inputs, weights, self._offsets)
        return _multiply_each(inputs, weights, self._sizes)


def has_grouped_kernel(inputs: Tensor, weights: Tensor) -> bool:
    """Return whether `F.grouped_mm` is one kernel for these inputs and [experts, inner, width] weights."""
    _, inner, width = weights.shape
    is_offered = inputs.dtype == torch.bfloat16 and capabilities(inputs.device).grouped_matmul
    return (
        is_offered
        and inner % 8 == 0
        and width % 8 == 0
        and grouped_product_works(inputs.device, inputs.dtype, width, inner)
    )


def grouped_product_works(device: torch.device, dtype: torch.dtype, width: int, inner: int) -> bool:
    """Return whether `F.grouped_mm` is right for experts of these sizes, in both directions and with gradients."""
    width, inner = (min(size, LARGEST_TRIED + size % 8) for size in (width, inner))
    cases = ((("inputs", width), ("outputs", inner)), (("inputs", inner), ("outputs", width)))
    return all(GROUPED_PRODUCT.works(Case(device, dtype, sizes, training=True)) for sizes in cases)


def _grouped_product(inputs: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    return F.grouped_mm(inputs, weights.mT, offs=offsets)


def _multiply_each(inputs: Tensor, weights: Tensor, sizes: list[int]) -> Tensor:
    groups = zip(inputs.split(sizes), weights.unbind(), strict=True)
    return torch.cat([F.linear(group, weight) for group, weight in groups if len(group)])


def _uneven_groups(draw: Draw, inputs: int, outputs: int) -> tuple[Tensor, Tensor, Tensor]:
    return draw(128, inputs), draw(4, outputs, inputs), torch.tensor([37, 37, 120, 128], dtype=torch.int32)


GROUPED_PRODUCT = FastPath(
    "grouped products",
    _grouped_product,
    lambda inputs, weights, offsets: _multiply_each(inputs, weights, F.pad(offsets, (1, 0)).diff().tolist()),
    _uneven_groups,
)


def _size_multiple(mean_size: int, device: torch.device) -> int:
    """Return what a group's size is rounded up to, so that an accelerator meets few shapes: about an eighth of it."""
    if not capabilities(device).accelerator:
        return 1
    return min(LARGEST_PADDING, 1 << (mean_size // 8).bit_length())
