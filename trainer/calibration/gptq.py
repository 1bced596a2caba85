"""GPTQ (Frantar et al. 2022) rounds a matrix so that its outputs change least, rather than its weights.

It rounds one column at a time, and moves the columns that are left to make up for the error. The Hessian of the
outputs' squared error is X^T X, for the layer's inputs X [tokens, inputs].
"""

from functools import cache

import torch
from torch import Tensor

from ...device.choice import HOST
from ...formats.blocks import BLOCK_SIZE, Blocks, largest_weights, levels_of

COLUMNS_AT_ONCE = 64
ROWS_AT_ONCE = 16384
WEIGHTS_AT_ONCE = 1 << 17  # In the search for scales, this many stay in a CPU's cache.
# A block's largest weight is tried at these multiples of the lowest level. Beyond 1 it is clipped, for finer steps.
STRETCHES = (1.0, 0.88, 0.91, 0.94, 0.97, 1.03, 1.06, 1.1, 1.15)


def damped(hessian: Tensor, share: float) -> Tensor:
    """Add a share of the Hessian's mean diagonal to it, so that inputs which were rarely seen keep their weights."""
    return hessian + torch.eye(len(hessian)) * (share * hessian.diagonal().mean()).clamp(min=1e-12)


def gptq(weight: Tensor, hessian: Tensor, block_type: str) -> Blocks:
    """Round `weight` [outputs, inputs]. The inputs that vary most go first, while others can still make up for them."""
    order = hessian.diagonal().argsort(descending=True)
    factor = _inverse_factor(hessian[order][:, order])
    parts = [_round_in_order(rows, order, factor, block_type).data for rows in weight.split(ROWS_AT_ONCE)]
    return Blocks(block_type, torch.cat(parts))


def _round_in_order(weight: Tensor, order: Tensor, factor: Tensor, block_type: str) -> Blocks:
    # An error in a column costs its square over that of the factor's diagonal, once the later columns have moved.
    scales = search_scales(weight, block_type, factor.diagonal()[order.argsort()] ** -2)
    columns, by_block = weight.T[order].float(), scales[..., 0].T.contiguous()
    levels, inverses = levels_of(block_type, weight.device), _inverse(by_block)
    codes = torch.empty(columns.shape, dtype=torch.uint8)
    factor = factor / factor.diagonal()[:, None]
    for start in range(0, len(columns), COLUMNS_AT_ONCE):
        end = start + COLUMNS_AT_ONCE
        for index, column in enumerate(order[start:end].tolist(), start):
            error, block = columns[index], column // BLOCK_SIZE
            codes[column] = nearest = nearest_codes(error * inverses[block], block_type)
            error.addcmul_(levels.index_select(0, nearest), by_block[block], value=-1)
            columns[index + 1 : end].addr_(factor[index, index + 1 : end], error, alpha=-1)
        columns[end:].addmm_(factor[start:end, end:].T, columns[start:end], alpha=-1)
    return Blocks.pack(block_type, codes.T.unflatten(1, (-1, BLOCK_SIZE)), scales)


def round_to_nearest(weight: Tensor, block_type: str) -> Blocks:
    """Round a matrix, or a stack of them, whose inputs are not known."""
    scales = search_scales(weight, block_type, torch.ones(weight.size(-1)))
    codes = nearest_codes(weight.unflatten(-1, (-1, BLOCK_SIZE)) * _inverse(scales), block_type)
    return Blocks.pack(block_type, codes, scales)


def search_scales(weight: Tensor, block_type: str, importance: Tensor) -> Tensor:
    """Return each block's scale [..., blocks, 1] with the least squared error, weighted by its input's `importance`."""
    levels, importance = levels_of(block_type, weight.device), importance.view(-1, BLOCK_SIZE)
    found = []
    for rows in weight.flatten(0, -2).split(max(1, WEIGHTS_AT_ONCE // weight.size(-1))):
        blocks = rows.float().unflatten(-1, (-1, BLOCK_SIZE))
        relative, weighted = blocks * _inverse(largest_weights(blocks)), blocks * importance
        scales, gains = [], []
        for stretch in STRETCHES:
            codes = nearest_codes(relative * (levels[0] * stretch), block_type)
            rounded = levels.index_select(0, codes.flatten()).view_as(blocks)
            overlap, size = (weighted * rounded).sum(dim=-1), rounded.square_().mul_(importance).sum(dim=-1)
            scales.append(overlap * _inverse(size))  # These levels are scaled by least squares.
            gains.append(overlap * scales[-1])
        found.append(torch.stack(scales, dim=-1).gather(-1, torch.stack(gains, dim=-1).argmax(dim=-1, keepdim=True)))
    return torch.cat(found).half().float().view(*weight.shape[:-1], -1, 1)


def nearest_codes(values: Tensor, block_type: str) -> Tensor:
    """Return the index of the level that is nearest to each value."""
    lowest, table = _nearest_by_half_step(block_type)
    steps = values.sub(lowest).mul_(2).clamp_(0, len(table) - 1).int()
    return table.index_select(0, steps.flatten()).view(values.shape)


@cache
def _nearest_by_half_step(block_type: str) -> tuple[float, Tensor]:
    """The levels are integers, so the nearest one changes only at a half step. A table is faster than a search."""
    levels = levels_of(block_type, HOST)
    middles = torch.arange(levels[0].item() + 0.25, levels[-1].item(), 0.5)
    return levels[0].item(), (middles[:, None] - levels).abs().argmin(dim=1).int()


def _inverse_factor(hessian: Tensor) -> Tensor:
    """Return the upper triangular U whose U^T U is the Hessian's inverse."""
    upper = torch.linalg.cholesky(hessian.flip(0, 1)).flip(0, 1)
    factor: Tensor = torch.linalg.solve_triangular(upper, torch.eye(len(upper)), upper=True)
    return factor.contiguous()


def _inverse(values: Tensor) -> Tensor:
    return torch.where(values == 0, 0, 1 / values)
