"""Fast paths for RoPE: one matrix product when decoding, and otherwise two passes and a handwritten gradient."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..proof.fast_path import FastPath
from ..proof.trial import Case, Draw

Rotate = Callable[[Tensor], Tensor]  # It takes and returns [tokens, heads, head_dim].


class RopeKernels:
    """It computes `equation(heads, cos, sin)` for many layers, with the work that they share done once."""

    def __init__(self, equation: Callable[[Tensor, Tensor, Tensor], Tensor]) -> None:
        self._equation = equation
        self._handwritten: FastPath[Tensor, Tensor, Tensor] = FastPath(
            "RoPE's handwritten gradient",
            _RotateFunction.apply,
            self._plain,
            _example,
            lambda heads, _: {"head_dim": heads.shape[-1]},
        )

    def by(self, cos: Tensor, sin: Tensor, dtype: torch.dtype, is_decoding: bool) -> Rotate:
        """Return the rotation by these angles, which are [tokens, 1, pairs], for heads of this type."""
        head_dim = 2 * cos.size(-1)
        if is_decoding:  # Launching kernels costs more than arithmetic there. A rotation is linear, so it is a product.
            identity = torch.eye(head_dim, dtype=cos.dtype, device=cos.device)
            return partial(torch.bmm, mat2=self._equation(identity, cos, sin).to(dtype))
        matrices = _pair_matrices(cos, sin).to(dtype)
        if not torch.is_grad_enabled() and self._handwritten.works(Case(cos.device, dtype, (("head_dim", head_dim),))):
            return partial(_multiply_pairs, matrices=matrices)
        return partial(self._rotate, matrices)

    def _rotate(self, matrices: Tensor, heads: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return self._plain(heads, matrices)
        return self._handwritten(heads, matrices)

    def _plain(self, heads: Tensor, matrices: Tensor) -> Tensor:
        return self._equation(heads, *matrices[:, :, 0].unbind(2))


def _pair_matrices(cos: Tensor, sin: Tensor) -> Tensor:
    """Return [tokens, 1, 2, 2, pairs]. A pair (a, b) becomes a times the first row, plus b times the second."""
    return torch.unflatten(torch.stack([cos, sin, -sin, cos], dim=2), 2, (2, 2))


def _multiply_pairs(heads: Tensor, matrices: Tensor) -> Tensor:
    a, b = heads.unsqueeze(2).chunk(2, dim=-1)
    first_row, second_row = matrices.unbind(2)
    return (a * first_row).addcmul_(b, second_row).flatten(2)


class _RotateFunction(torch.autograd.Function):
    """The gradient of a rotation is the inverse rotation. Autograd's own takes three times the memory traffic."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, matrices: Tensor) -> Tensor:
        ctx.save_for_backward(matrices)
        return _multiply_pairs(heads, matrices)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        (matrices,) = ctx.saved_tensors
        return _multiply_pairs(upstream, matrices.transpose(2, 3)), None


def _example(draw: Draw, head_dim: int) -> tuple[Tensor, Tensor]:
    angles = draw(67, 1, head_dim // 2, std=3).detach()
    return draw(67, 3, head_dim), _pair_matrices(angles.cos(), angles.sin())
