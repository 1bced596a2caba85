"""A handwritten gradient for SwiGLU's activation."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..proof.fast_path import FastPath
from .x86 import library as x86

Activation = Callable[[Tensor, Tensor], Tensor]


def with_swiglu_gradient(equation: Activation) -> Activation:
    """Return a function that computes the equation, and trains with less memory where that has been proved."""
    handwritten: FastPath[Tensor, Tensor, Tensor] = FastPath(
        "SwiGLU's handwritten gradient",
        _SwiGLUFunction.apply,
        equation,
        lambda draw, width: (draw(67, width), draw(67, width)),
        lambda gate, _: {"width": gate.shape[-1]},
    )

    @wraps(equation)
    def swiglu(gate: Tensor, up: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return equation(gate, up)
        # The kernel for bfloat16 rounds once and the equation twice, and a reference model must round as a policy does.
        by_hand = torch.is_grad_enabled() or (gate.dtype is torch.bfloat16 and x86.takes(gate, up))
        return (handwritten if by_hand else equation)(gate, up)

    return swiglu


class _SwiGLUFunction(torch.autograd.Function):
    """Autograd would also keep silu(gate), which is a sixth of a block's memory and is quickly computed again."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        if gate.shape == up.shape and x86.takes(gate, up):
            x86.call("swiglu", gate, up, output := torch.empty_like(gate), gate.numel(), dtype=gate.dtype)
            return output
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        if gate.shape == up.shape and x86.takes(gate, up, upstream):
            gradients = torch.empty_like(gate), torch.empty_like(up)
            x86.call("swiglu_backward", gate, up, upstream, *gradients, gate.numel(), dtype=gate.dtype)
            return gradients
        return torch.ops.aten.silu_backward(upstream * up, gate), F.silu(gate).mul_(upstream)
