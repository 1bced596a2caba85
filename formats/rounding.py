"""Round a matrix to blocks, with each block's scale found by a search."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from .blocks import BLOCK_SIZE, LEVELS, Blocks, levels_of

WEIGHTS_AT_ONCE = 1 << 17  # This many stay in a CPU's cache.
# A block's largest weight is tried at these multiples of the lowest level. Beyond 1 it is clipped, for finer steps.
STRETCHES = (1.0, 0.88, 0.91, 0.94, 0.97, 1.03, 1.06, 1.1, 1.15)
Q4_0_STRETCHES = (1.0, 0.93, 0.965, 1.05)  # Loading a model in 4 bits waits for these. More gain 2% of the error.


def round_to_nearest(weight: Tensor, block_type: str = "Q4_0") -> Blocks:
    """Round a matrix, or a stack of them, whose inputs are not known.

    An input whose weights are small tends to be large, so its errors count for more. The base of an adapter that was
    trained in 4 bits is rounded anew at each load, so what this gives for Q4_0 is a part of the stored format.
    """
    rows = weight.flatten(0, -2).split(max(1, WEIGHTS_AT_ONCE // weight.size(-1)))
    squares = sum((part.float().square().sum(dim=0) for part in rows), torch.zeros(weight.size(-1)))
    importance = 1 / (squares * inverse(squares.mean())).clamp(min=0.01)
    parts = []
    for part in rows:
        scales = search_scales(part, block_type, importance, Q4_0_STRETCHES if block_type == "Q4_0" else STRETCHES)
        codes = nearest_codes(part.unflatten(-1, (-1, BLOCK_SIZE)) * inverse(scales), block_type)
        parts.append(Blocks.pack(block_type, codes, scales).data)
    return Blocks(block_type, torch.cat(parts).unflatten(0, weight.shape[:-1]))


def search_scales(
    weight: Tensor, block_type: str, importance: Tensor, stretches: Sequence[float] = STRETCHES
) -> Tensor:
    """Return each block's scale [rows, blocks, 1] with the least squared error, weighted by each `importance`."""
    importance, found = importance.view(-1, BLOCK_SIZE), []
    for rows in weight.split(max(1, WEIGHTS_AT_ONCE // weight.size(-1))):
        blocks = rows.float().unflatten(-1, (-1, BLOCK_SIZE))
        least, most = blocks.amin(dim=-1, keepdim=True), blocks.amax(dim=-1, keepdim=True)
        relative, weighted = blocks * inverse(torch.where(most > -least, most, least)), blocks * importance
        scales, gains = [], []
        for stretch in stretches:
            rounded = _nearest_levels(relative * (LEVELS[block_type][0] * stretch), block_type)
            overlap, size = (weighted * rounded).sum(dim=-1), rounded.square_().mul_(importance).sum(dim=-1)
            scales.append(overlap * inverse(size))  # These levels are scaled by least squares.
            gains.append(overlap * scales[-1])
        found.append(torch.stack(scales, dim=-1).gather(-1, torch.stack(gains, dim=-1).argmax(dim=-1, keepdim=True)))
    return torch.cat(found).half().float()


def nearest_codes(values: Tensor, block_type: str) -> Tensor:
    """Return the index of the level that is nearest to each value."""
    table = _nearest_by_half_step(block_type)
    steps = values.sub(LEVELS[block_type][0]).mul_(2).clamp_(0, len(table) - 1).int()
    return table.index_select(0, steps.flatten()).view(values.shape)


def inverse(values: Tensor) -> Tensor:
    return torch.where(values == 0, 0, 1 / values)


def _nearest_levels(values: Tensor, block_type: str) -> Tensor:
    if isinstance(levels := LEVELS[block_type], range):
        return values.round().clamp_(levels[0], levels[-1])
    codes = nearest_codes(values, block_type)
    return levels_of(block_type, values.device).index_select(0, codes.flatten()).view_as(values)


@cache
def _nearest_by_half_step(block_type: str) -> Tensor:
    """The levels are integers, so the nearest one changes only at a half step. A table is faster than a search."""
    levels = LEVELS[block_type]
    middles = torch.arange(levels[0] + 0.25, levels[-1], 0.5)
    return (middles[:, None] - torch.tensor(levels)).abs().argmin(dim=1).int()
