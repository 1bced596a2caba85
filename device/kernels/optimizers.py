"""The kernels of an optimizer's step: those that work on a whole list of tensors at once, and fused AdamW."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..capabilities import capabilities
from ..proof.fast_path import FastPath
from ..proof.trial import Case, Draw

MOST_TRIED = 1 << 18  # These kernels treat every element alike, so a weight is tried at no more than this many.


def foreach(operation: str, tensors: Sequence[Tensor], *operands: Any, **options: Any) -> None:
    """Apply an in-place method such as "lerp_" to each tensor. An operand may be a list, with one value for each."""
    apply = _at_once if tensors and FOREACH.works(Case(tensors[0].device)) else _one_by_one
    apply(operation, tensors, *operands, **options)


def has_foreach(device: torch.device) -> bool:
    """Return whether one kernel can work on a list of tensors. Elsewhere, torch's functions for lists are loops."""
    return capabilities(device).foreach and FOREACH.works(Case(device))


def has_fused_adamw(weights: Sequence[Tensor]) -> bool:
    device, size = weights[0].device, min(MOST_TRIED, max(weight.numel() for weight in weights))
    return capabilities(device).fused_adamw and FUSED_ADAMW.works(Case(device, sizes=(("size", size),)))


def _at_once(operation: str, tensors: Sequence[Tensor], *operands: Any, **options: Any) -> None:
    getattr(torch, f"_foreach_{operation}")(tensors, *operands, **options)


def _one_by_one(operation: str, tensors: Sequence[Tensor], *operands: Any, **options: Any) -> None:
    for index, tensor in enumerate(tensors):
        getattr(tensor, operation)(
            *(each[index] if isinstance(each, Sequence) else each for each in operands), **options
        )


def _use_lists(*tensors: Tensor, at_once: bool) -> list[Tensor]:
    apply = _at_once if at_once else _one_by_one
    results = [tensor.cos() for tensor in tensors]
    norm = torch.nn.utils.get_total_norm(tensors, foreach=None if at_once else False)
    apply("mul_", results, 100 / norm)
    apply("lerp_", results, tensors, 0.3)
    apply("mul_", results, 0.9)
    apply("add_", results, tensors, alpha=-0.5)
    return [*results, norm]


def _adamw_updates(*weights: Tensor, fused: bool) -> list[Tensor]:
    """Return what two steps change."""
    trained = [weight.clone() for weight in weights]
    optimizer = torch.optim.AdamW(trained, lr=0.1, betas=(0.7, 0.9), weight_decay=0.5, fused=fused, foreach=False)
    for step in (1, 2):
        for new, old in zip(trained, weights, strict=True):
            new.grad = old.roll(step)
        optimizer.step()
    return [new - old for new, old in zip(trained, weights, strict=True)]


def _weights(draw: Draw, size: int = 4096) -> tuple[Tensor, ...]:
    return draw(size), draw(16, 65), draw(3, 8, 64), draw(65)


FOREACH = FastPath("kernels for lists", partial(_use_lists, at_once=True), partial(_use_lists, at_once=False), _weights)
FUSED_ADAMW = FastPath(
    "fused AdamW", partial(_adamw_updates, fused=True), partial(_adamw_updates, fused=False), _weights
)
