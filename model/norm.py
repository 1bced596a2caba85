"""RMSNorm (Zhang and Sennrich 2019): x / sqrt(mean(x^2) + eps) * weight, computed in float32."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..device.capabilities import capabilities
from ..device.precision import compute_dtype
from ..device.proof.fast_path import FastPath
from ..device.proof.trial import Draw


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        """Return the result in the type of the products that follow, so that each of them need not cast it again."""
        weight = self.weight
        dtype = compute_dtype(x)
        if torch.compiler.is_compiling():  # The compiler fuses it with its neighbors.
            return F.rms_norm(x.float(), weight.shape, weight.float(), self.eps).to(dtype)
        if not torch.is_grad_enabled():
            return _normalize(x, weight, self.eps, dtype)
        if capabilities(x.device).fused_norm_backward:
            return FUSED_NORM(x, weight, self.eps, dtype, fallback=NORM_GRADIENT)
        return NORM_GRADIENT(x, weight, self.eps, dtype)


def rms_norm(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    x = x.float()
    return (x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + eps) * weight).to(dtype)


def _fused_norm(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    """Call the kernel behind `F.rms_norm`, which under CUDA's autocast would first copy `x` into float32."""
    return torch._fused_rms_norm(x.contiguous(), weight.shape, weight.to(x.dtype), eps)[0].to(dtype)


def _normalize(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    if capabilities(x.device).fused_norm:
        return FUSED_NORM(x, weight, eps, dtype)
    normed = (x * _mean_square(x, eps).rsqrt_()).mul_(weight)
    return normed if dtype is torch.float32 else normed.to(dtype)


def _mean_square(x: Tensor, eps: float) -> Tensor:
    """Return mean(x^2) + eps in float32, with one pass over `x`."""
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return torch.addcmul(_scalar(eps, x.device), norm, norm, value=1 / x.shape[-1])


@cache
def _scalar(value: float, device: torch.device) -> Tensor:
    return torch.full((), value, device=device)


class _RMSNormFunction(torch.autograd.Function):
    """A handwritten backward pass, for devices with no fused one. Autograd's takes twice the memory traffic."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return _normalize(x, weight, eps, dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        x, weight = ctx.saved_tensors
        weight = weight.float()
        mean_square = _mean_square(x, ctx.eps)
        scaled = upstream * mean_square.rsqrt()
        product = scaled * x
        along_x = (product @ weight).unsqueeze(-1) / mean_square  # The part of the gradient that the norm undoes.
        grad_x = scaled.mul_(weight).addcmul_(x, along_x, value=-1 / x.size(-1))
        grad_weight = product.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        return grad_x, grad_weight, None, None


def _sizes(x: Tensor, weight: Tensor, _eps: float, _dtype: torch.dtype) -> dict[str, object]:
    return {"width": x.shape[-1], "weight": weight.dtype}


def _example(draw: Draw, width: int, weight: torch.dtype) -> tuple[Tensor, Tensor, float, torch.dtype]:
    return draw(67, width, std=3), draw(width, dtype=weight), 0.1, draw.case.autocast or draw.case.dtype


FUSED_NORM = FastPath("the fused norm", _fused_norm, rms_norm, _example, _sizes)
NORM_GRADIENT = FastPath("the norm's handwritten gradient", _RMSNormFunction.apply, rms_norm, _example, _sizes)
