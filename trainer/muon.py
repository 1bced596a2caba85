"""Muon (Jordan et al. 2024): momentum, with each matrix's update replaced by the nearest orthogonal matrix.

`torch.optim.Muon` takes one matrix at a time, no stacked experts, and always bfloat16, which most CPUs emulate.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import reduce

import torch
from torch import Tensor

from ..device.capabilities import capabilities
from ..device.kernels.matmul import frobenius_norms
from ..device.kernels.optimizers import foreach
from ..device.kernels.x86.products import symmetric_bmm, uses_integers
from ..device.proof.fast_path import FastPath
from ..device.runtime import Runtime

# Each step maps every singular value s to a s + b s^3 + c s^5. The coefficients are the minimax fit to 1 over the range
# that the step before leaves, starting from [0.02, 1] (Amsel et al. 2025). Three train as well as Muon's five.
NEWTON_SCHULZ = [(7.6369, -21.4705, 15.4644), (3.2004, -2.3580, 0.4808), (2.2185, -1.5741, 0.3975)]


def orthogonalize(x: Tensor) -> Tensor:
    """Return about U V^T for each U S V^T in [count, rows, columns], by Newton-Schulz iteration."""
    is_tall = x.size(1) > x.size(2)  # The Gram matrix is that of the shorter side, which is cheaper.
    x = x / _norm_bound(frobenius_norms(x))
    for a, b, c in NEWTON_SCHULZ:
        gram = x.mT @ x if is_tall else x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, polynomial, beta=a) if is_tall else torch.baddbmm(x, polynomial, x, beta=a)
    return x


def _orthogonalize_quickly(x: Tensor) -> Tensor:
    """Iterate in the type of `x`, which may be bfloat16, and on the Gram matrix alone where that is cheaper."""
    is_narrow = max(x.shape[1:]) >= 2 * min(x.shape[1:])
    if (is_narrow or uses_integers()) and x.dtype == torch.float32 and not capabilities(x.device).accelerator:
        if x.size(1) > x.size(2):
            return x @ _inverse_square_root(symmetric_bmm(x.mT, x))
        return _inverse_square_root(symmetric_bmm(x, x.mT)) @ x
    return orthogonalize(x)


def _tried_sizes(x: Tensor) -> dict[str, int]:
    """A large matrix is tried in the same proportions, since the work grows with the cube of its size."""
    shrinking = math.ceil(min(x.shape[1:]) / 128)
    return {"rows": x.size(1) // shrinking, "columns": x.size(2) // shrinking}


QUICK_ITERATION = FastPath(
    "Muon's quick iteration",
    _orthogonalize_quickly,
    lambda x: orthogonalize(x.float()),
    lambda draw, rows, columns: (draw(2, rows, columns),),
    _tried_sizes,
    tolerance=2,  # The first step's large coefficients cancel, which magnifies rounding.
)


def _inverse_square_root(gram: Tensor) -> Tensor:
    """Return the product of all the iteration's polynomials, which is about gram^(-1/2).

    The iteration then stays on the small Gram matrix, and takes less arithmetic. But it takes more kernels, and it
    squares the range of the numbers, so it suits only float32 on a CPU. Polynomials of one symmetric matrix commute, so
    all of these products are symmetric.
    """
    bound = _norm_bound(gram.diagonal(dim1=1, dim2=2).sum(dim=1).sqrt())  # The trace is the squared Frobenius norm.
    gram = gram / bound.square()
    polynomials: list[Tensor] = []
    for a, b, c in NEWTON_SCHULZ:
        if polynomials:
            gram = symmetric_bmm(symmetric_bmm(polynomials[-1], gram), polynomials[-1])
        polynomial = symmetric_bmm(gram, gram).mul_(c).add_(gram, alpha=b)
        polynomial.diagonal(dim1=1, dim2=2).add_(a)
        polynomials.append(polynomial)
    return reduce(symmetric_bmm, polynomials).div_(bound)


def _norm_bound(norms: Tensor) -> Tensor:
    """Return what to divide each matrix by, as [count, 1, 1], so that its singular values are safely below 1."""
    return norms[:, None, None] * 1.01 + 1e-12


class Muon(torch.optim.Optimizer):
    """Updates are scaled to the size of AdamW's (Liu et al. 2025), so that one learning rate serves both.

    A matrix whose shorter side is over `block_size` is cut across that side, and each block is orthogonalized alone.
    Half the side takes a quarter to a half of the arithmetic, and gives a slightly worse direction.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float,
        weight_decay: float,
        runtime: Runtime,
        block_size: int = 0,
        momentum: float = 0.85,
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})
        self._block_size = block_size or math.inf
        self.dtype = runtime.matmul_dtype
        self._stack_size = runtime.capabilities.working_set

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            for shape, weights in by_shape.items():
                count = max(1, self._stack_size // shape.numel())
                for start in range(0, len(weights), count):
                    self._update(weights[start : start + count], group["lr"], group["weight_decay"], group["momentum"])

    def _update(self, weights: list[Tensor], lr: float, weight_decay: float, momentum: float) -> None:
        """Matrices of one shape are stacked, so that a few large products replace many small ones."""
        rows, columns = weights[0].shape[-2:]
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        averages = [self.state[weight]["momentum"] for weight in weights]
        foreach("lerp_", averages, gradients, 1 - momentum)
        foreach("lerp_", gradients, averages, momentum)  # This is Nesterov's look ahead.
        directions = torch.stack(self._blocks(gradients)).to(self.dtype)
        updates = QUICK_ITERATION(directions.flatten(0, -3)).view(directions.shape).float()
        foreach("mul_", weights, 1 - lr * weight_decay)
        foreach("add_", self._blocks(weights), updates.unbind(), alpha=-lr * 0.2 * math.sqrt(max(rows, columns)))

    def _blocks(self, matrices: list[Tensor]) -> list[Tensor]:
        """Return views of the matrices' blocks, which all have one shape."""
        rows, columns = matrices[0].shape[-2:]
        side, dim = (rows, -2) if rows <= columns else (columns, -1)
        while side > self._block_size and side % 2 == 0:
            side //= 2
        return [block for matrix in matrices for block in matrix.split(side, dim)]
