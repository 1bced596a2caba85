"""SwiGLU's activation (Shazeer 2020): silu(gate) x up."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..device.proof.fast_path import FastPath


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return _plain_swiglu(gate, up)
    return SWIGLU_GRADIENT(gate, up)


def _plain_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


class _SwiGLUFunction(torch.autograd.Function):
    """Autograd would also keep silu(gate), which is a sixth of a block's memory and is quickly computed again."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(upstream * up, gate), F.silu(gate).mul_(upstream)


SWIGLU_GRADIENT: FastPath[Tensor, Tensor, Tensor] = FastPath(
    "SwiGLU's handwritten gradient",
    _SwiGLUFunction.apply,
    _plain_swiglu,
    lambda draw, width: (draw(67, width), draw(67, width)),
    lambda gate, _: {"width": gate.shape[-1]},
)
