"""Add a weight's gradient straight to its `.grad`, which Megatron-LM calls gradient accumulation fusion.

Autograd makes each gradient as a new tensor, and then adds it. On a CPU, that costs a pass over memory, and leaves
holes in the heap. An embedding's is the worst, since it is as large as the vocabulary and nearly all zeros.

Autograd never sees a gradient that is added in this way, so hooks and `torch.autograd.grad` would miss it. That is why
it happens only inside `accumulating_in_place`.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..proof.fast_path import FastPath
from ..proof.trial import Case, Draw

_weights: ContextVar[frozenset[Tensor]] = ContextVar("weights", default=frozenset())


@contextmanager
def accumulating_in_place(weights: Iterable[Tensor]) -> Iterator[None]:
    """Give each weight a `.grad`, and let the forward passes that start here add to it in their backward pass."""
    chosen = [weight for weight in weights if IN_PLACE_GRADIENTS.works(Case(weight.device, training=True))]
    for weight in chosen:
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
    token = _weights.set(frozenset(chosen))
    try:
        yield
    finally:
        _weights.reset(token)


def gradient_buffer(weight: Tensor) -> Tensor | None:
    """Return the tensor to add this weight's gradient to, or None if the gradient is left to autograd."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return None
    return weight.grad if weight in _weights.get() else None


class AccumulatingLinear(torch.autograd.Function):
    """It computes `F.linear` of inputs [tokens, width] that have the weight's type."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, buffer: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.buffer = buffer
        return F.linear(inputs, weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        inputs, weight = ctx.saved_tensors
        ctx.buffer.addmm_(upstream.T, inputs)
        return upstream @ weight, None, None


class AccumulatingEmbedding(torch.autograd.Function):
    """It computes `F.embedding`. Its backward pass touches only the rows that were looked up."""

    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, buffer: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.buffer = buffer
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, None, None]:
        (ids,) = ctx.saved_tensors
        ctx.buffer.index_add_(0, ids.flatten(), upstream.flatten(0, -2))
        return None, None, None


def _gradient_in_place(weight: Tensor, ids: Tensor) -> Tensor:
    buffer = torch.ones_like(weight)
    output = AccumulatingLinear.apply(AccumulatingEmbedding.apply(ids, weight, buffer), weight, buffer)
    output.square().sum().backward()
    return buffer


def _plain_gradient(weight: Tensor, ids: Tensor) -> Tensor:
    return 1 + torch.autograd.grad(F.linear(F.embedding(ids, weight), weight).square().sum(), weight)[0]


def _tied_table(draw: Draw) -> tuple[Tensor, Tensor]:
    return draw(256, 64), torch.randint(256, (128,), generator=draw.generator)


IN_PLACE_GRADIENTS = FastPath("gradients added in place", _gradient_in_place, _plain_gradient, _tied_table)
