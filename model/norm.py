"""RMSNorm (Zhang and Sennrich 2019): x / sqrt(mean(x^2) + eps) * weight, computed in float32."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..device.kernels import compute_dtype


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        """The result has the type of the products that follow, so that each of them need not cast it again."""
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            normed: Tensor = _RMSNorm.apply(x, self.weight.float(), self.eps, compute_dtype(x))
            return normed
        return F.rms_norm(x.float(), self.weight.shape, self.weight.float(), self.eps).to(compute_dtype(x))


class _RMSNorm(torch.autograd.Function):
    """The gradient written out. Autograd's own takes twice the passes over memory, and keeps more copies."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        wide = x.float()
        scale: Tensor = (torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_() / x.size(-1) + eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (wide * scale).mul_(weight).to(dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        x, weight, scale = ctx.saved_tensors
        upstream, unit = upstream.float(), x.float() * scale
        product = upstream * unit
        along_x = (product @ weight).unsqueeze(-1) / x.size(-1)  # The part of the gradient that the norm undoes.
        grad_x = (upstream * weight).addcmul_(unit, along_x, value=-1).mul_(scale)
        return grad_x, product.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None, None, None
