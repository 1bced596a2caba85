"""Round a model's matrices in the order in which it runs them, with one block in memory at a time.

The text goes through the model twice, side by side: with the float weights, and with those rounded so far. Each matrix
is first fitted to give its float outputs from the inputs that it will really get, and so makes up for the errors of
the layers before it (Li et al. 2025).
"""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from ...device.choice import HOST
from ...device.runtime import Runtime
from ...formats.blocks import Blocks
from ...formats.rounding import round_to_nearest
from ...formats.saved_model import SavedModel
from ...model.layer_by_layer import run_with_products
from .gptq import damped, gptq

ROUNDING_DAMPING = 0.01
FITTING_DAMPING = 0.1
LARGEST_TOKEN = 4  # A token's squared input counts for at most this many times the median one.
TOKENS_AT_ONCE = 4096


def round_model(saved: SavedModel, types: Mapping[str, str], ids: Tensor, runtime: Runtime) -> dict[str, Blocks]:
    """Return the blocks of each weight in `types`, given text as `ids` [rows, length]."""
    blocks: dict[str, Blocks] = {}
    statistics: InputStatistics | None = None

    def product(name: str, x: Tensor) -> Tensor:
        nonlocal statistics
        weight = rounded = saved.weights[name].float()
        if name in types:
            if not (statistics and statistics.inputs is x):  # Several layers may take one input.
                statistics = InputStatistics(x)
            blocks[name] = statistics.round(weight, types[name])
            rounded = blocks[name].dequantize()
        return torch.cat([F.linear(*pair) for pair in zip(x.chunk(2), (weight.to(x), rounded.to(x)), strict=True)])

    hidden = run_with_products(saved, ids.repeat(2, 1), runtime, product)
    if (head := saved.config.structure.head_name) in types:  # It is not fitted, since it may be the embedding too.
        blocks[head] = gptq(saved.weights[head], InputStatistics(hidden).hessian, types[head])
    # An untied embedding and stacked experts are left.
    return blocks | {name: round_to_nearest(saved.weights[name], types[name]) for name in types if name not in blocks}


def mean_squares(saved: SavedModel, ids: Tensor, runtime: Runtime) -> dict[str, Tensor]:
    """Return the mean square of each input of each matrix, which llama.cpp calls an importance matrix."""
    found = {}

    def product(name: str, x: Tensor) -> Tensor:
        found[name] = x.flatten(0, -2).float().square().mean(dim=0).to(HOST)
        return F.linear(x, saved.weights[name].to(x))

    hidden = run_with_products(saved, ids, runtime, product)
    return found | {saved.config.structure.head_name: hidden.flatten(0, -2).float().square().mean(dim=0).to(HOST)}


class InputStatistics:
    """The first half of `inputs` is what the float model gives a layer, and the second what the rounded one does."""

    def __init__(self, inputs: Tensor) -> None:
        self.inputs = inputs
        exact, actual = inputs.flatten(0, -2).chunk(2)
        # A few tokens, such as a text's first, have inputs a thousand times as large, which would drown all others.
        sizes = torch.linalg.vector_norm(exact, dim=1, keepdim=True, dtype=torch.float32).square()
        weights = (LARGEST_TOKEN * sizes.median() / sizes.clamp(min=1e-30)).clamp(max=1)
        hessian, drift = torch.zeros(2, exact.size(1), exact.size(1), device=inputs.device)
        with torch.amp.autocast(inputs.device.type, enabled=False):
            for part in zip(*(each.split(TOKENS_AT_ONCE) for each in (exact, actual, weights)), strict=True):
                wanted, got, weight = (each.float() for each in part)
                weighted = (got * weight).T
                hessian.addmm_(weighted, got)
                drift.addmm_(weighted, wanted - got)
        hessian, drift = hessian.to(HOST), drift.to(HOST)
        self.hessian = damped(hessian, ROUNDING_DAMPING)
        # By ridge regression, the float model's input is about x + x @ correction.
        self.correction = torch.cholesky_solve(drift, torch.linalg.cholesky(damped(hessian, FITTING_DAMPING)))

    def round(self, weight: Tensor, block_type: str) -> Blocks:
        with torch.amp.autocast(HOST.type, enabled=False):
            return gptq(weight + weight @ self.correction.T, self.hessian, block_type)
