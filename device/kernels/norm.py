"""Fast paths for RMSNorm: the device's fused kernel, or else one pass over memory and a handwritten gradient."""

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import torch
from torch import Tensor

from ..capabilities import capabilities
from ..proof.fast_path import FastPath
from ..proof.trial import Case, Draw
from .x86 import library as x86

Norm = Callable[[Tensor, Tensor, float, torch.dtype], Tensor]  # It takes x, the weight, eps and the result's type.


def with_norm_kernels(equation: Norm) -> Norm:
    """Return a function that computes the equation by the fastest path that has been proved against it."""
    fused = FastPath("the fused norm", _fused_norm, equation, _example, _sizes)
    one_pass = FastPath(
        "the one-pass norm", _one_pass_norm, equation, partial(_example, width=64, weight=torch.float32)
    )

    def without_gradient(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        device = x.device
        if capabilities(device).fused_norm:
            return fused(x, weight, eps, dtype)
        case = Case(device, x.dtype, autocast=None if dtype in (x.dtype, torch.float32) else dtype)
        return (_one_pass_norm if one_pass.works(case) else equation)(x, weight, eps, dtype)

    by_hand = partial(_RMSNormFunction.apply, without_gradient)
    handwritten = FastPath("the norm's handwritten gradient", by_hand, equation, _example, _sizes)

    @wraps(equation)
    def norm(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        if torch.compiler.is_compiling():  # The compiler fuses it with its neighbors.
            return equation(x, weight, eps, dtype)
        if not torch.is_grad_enabled():
            return without_gradient(x, weight, eps, dtype)
        if capabilities(x.device).fused_norm_backward:
            return fused(x, weight, eps, dtype, fallback=handwritten)
        return handwritten(x, weight, eps, dtype)

    return norm


def _fused_norm(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    """Call the kernel behind `F.rms_norm`, which under CUDA's autocast would first copy `x` into float32."""
    return torch._fused_rms_norm(x.contiguous(), weight.shape, weight.to(x.dtype), eps)[0].to(dtype)


def _one_pass_norm(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    if _suits_x86(x, weight):
        output = torch.empty_like(x, dtype=dtype if x86.has_kernels(x.device, dtype) else x.dtype)
        x86.call("rms_norm", x, weight, eps, output, x.shape[:-1].numel(), x.size(-1), dtype=output.dtype)
        return output.to(dtype)
    normed = (x * _mean_square(x, eps).rsqrt_()).mul_(weight)
    return normed if dtype is torch.float32 else normed.to(dtype)


def _suits_x86(x: Tensor, weight: Tensor) -> bool:
    return x.dtype is torch.float32 and x86.takes(x, weight) and weight.shape == x.shape[-1:] and len(weight) % 8 == 0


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
    def forward(ctx: Any, norm: Norm, x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return norm(x, weight, eps, dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor, Tensor | None, None, None]:
        x, weight = ctx.saved_tensors
        if _suits_x86(x, weight) and x86.takes(upstream):
            grad_x, scales = torch.empty_like(x), x.new_empty(x.shape[:-1].numel())
            sizes = len(scales), len(weight)
            x86.call("rms_norm_backward", x, weight, ctx.eps, upstream, grad_x, scales, *sizes, dtype=upstream.dtype)
            grad_weight = scales @ (upstream * x).flatten(0, -2) if ctx.needs_input_grad[2] else None
            return None, grad_x, grad_weight, None, None
        weight = weight.float()
        mean_square = _mean_square(x, ctx.eps)
        scaled = upstream * mean_square.rsqrt()
        product = scaled * x
        along_x = (product @ weight).unsqueeze(-1) / mean_square  # The part of the gradient that the norm undoes.
        grad_x = scaled.mul_(weight).addcmul_(x, along_x, value=-1 / x.size(-1))
        grad_weight = product.flatten(0, -2).sum(0) if ctx.needs_input_grad[2] else None
        return None, grad_x, grad_weight, None, None


def _sizes(x: Tensor, weight: Tensor, _eps: float, _dtype: torch.dtype) -> dict[str, object]:
    return {"width": x.shape[-1], "weight": weight.dtype}


def _example(draw: Draw, width: int, weight: torch.dtype) -> tuple[Tensor, Tensor, float, torch.dtype]:
    return draw(67, width, std=3), draw(width, dtype=weight), 0.1, draw.case.autocast or draw.case.dtype
