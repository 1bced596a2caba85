"""GPTQ (Frantar et al. 2022) rounds a matrix so that its outputs change least, rather than its weights.

It rounds one column at a time, and moves the columns that are left to make up for the error. The Hessian of the
outputs' squared error is X^T X, for the layer's inputs X [tokens, inputs].
"""

import torch
from torch import Tensor

from ...formats.blocks import BLOCK_SIZE, Blocks, levels_of
from ...formats.rounding import inverse, nearest_codes, search_scales

COLUMNS_AT_ONCE = 64
ROWS_AT_ONCE = 16384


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
    levels, inverses = levels_of(block_type, weight.device), inverse(by_block)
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


def _inverse_factor(hessian: Tensor) -> Tensor:
    """Return the upper triangular U whose U^T U is the Hessian's inverse."""
    upper = torch.linalg.cholesky(hessian.flip(0, 1)).flip(0, 1)
    factor: Tensor = torch.linalg.solve_triangular(upper, torch.eye(len(upper)), upper=True)
    return factor.contiguous()
