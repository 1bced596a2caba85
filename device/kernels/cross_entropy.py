"""Compute logits and cross-entropy over the vocabulary, without ever holding every position's logits.

The backward pass sums over the vocabulary, which can be more terms than an M1 or M2 sums correctly. So every gradient
here is taken over slices of the vocabulary, on every device.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..precision import compute_dtype
from ..proof.fast_path import FastPath
from ..proof.trial import Draw
from .accumulation import gradient_buffer
from .matmul import add_product, sliced_matmul, strip_height
from .quantized.weight import QuantizedWeight
from .x86 import library as x86

IGNORED = -100  # The label of a position that is not trained on.
KEPT_CHUNKS = 2  # The logits' gradients of this many chunks are kept for the backward pass.


def vocabulary_logits(hidden: Tensor, head: Tensor) -> Tensor:
    """Return hidden @ head.T in float32, from `hidden` [..., width] and `head` [vocabulary, width]."""
    dtype = compute_dtype(hidden)
    if isinstance(head, QuantizedWeight):
        return head.linear(hidden.to(dtype)).float()
    logits: Tensor = _LogitsFunction.apply(hidden.reshape(-1, head.size(1)).to(dtype), head.to(dtype))
    return logits.float().view(*hidden.shape[:-1], len(head))


def cross_entropy_sum(hidden: Tensor, head: Tensor, labels: Tensor, chunk: int) -> Tensor:
    """Return the sum of -log softmax(hidden @ head.T)[label] over `hidden` [tokens, width], `chunk` at a time."""
    # Only the backward pass knows the gradient's scale, so only it can add the head's gradient in place. That is the
    # faster way as long as it has no logits to compute again.
    adds_in_place = gradient_buffer(head) is not None and len(hidden) <= KEPT_CHUNKS * chunk
    if adds_in_place or isinstance(head, QuantizedWeight):
        return -label_log_probs(hidden, head, labels, chunk).sum()
    return FUSED_LOSS(hidden, head, labels, chunk)


def label_log_probs(hidden: Tensor, head: Tensor, labels: Tensor, chunk: int) -> Tensor:
    """Return log softmax(hidden @ head.T)[label] at each position in float32, and 0 where the label is IGNORED."""
    return (_plain_log_probs if isinstance(head, QuantizedWeight) else FUSED_LOG_PROBS)(hidden, head, labels, chunk)


def _plain_log_probs(hidden: Tensor, head: Tensor, labels: Tensor, chunk: int) -> Tensor:
    def log_probs(hidden_chunk: Tensor, label_chunk: Tensor) -> Tensor:
        return -F.cross_entropy(vocabulary_logits(hidden_chunk, head), label_chunk, reduction="none")

    return in_chunks(log_probs, chunk, hidden, labels)


def _fused_loss(hidden: Tensor, head: Tensor, labels: Tensor, chunk: int) -> Tensor:
    dtype = compute_dtype(hidden)
    with torch.amp.autocast(hidden.device.type, enabled=False):
        total: Tensor = _CrossEntropyFunction.apply(hidden.to(dtype), head, labels, chunk, torch.is_grad_enabled())
    return total


def _fused_log_probs(hidden: Tensor, head: Tensor, labels: Tensor, chunk: int) -> Tensor:
    hidden = hidden.to(compute_dtype(hidden))
    buffer = gradient_buffer(head)
    with torch.amp.autocast(hidden.device.type, enabled=False):
        log_probs: Tensor = _LogProbsFunction.apply(hidden, head, labels, chunk, buffer, torch.is_grad_enabled())
    return log_probs


def in_chunks(function: Callable[..., Tensor], chunk: int, *inputs: Tensor) -> Tensor:
    """Apply `function` to `chunk` positions at a time. The backward pass recomputes all but the last chunk's logits."""
    *earlier, last = zip(*(tensor.split(chunk) for tensor in inputs), strict=True)
    run = partial(checkpoint, function, use_reentrant=False) if torch.is_grad_enabled() else function
    return torch.cat([*(run(*parts) for parts in earlier), function(*last)])


def _score_chunk(hidden: Tensor, head: Tensor, targets: Tensor, needs_gradient: bool) -> tuple[Tensor, Tensor | None]:
    """Return the targets' log-probabilities in float32, and cross-entropy's gradient with respect to the logits.

    That gradient is softmax - one_hot, and it is written over the logits. Only one strip at a time is held in float32.
    """
    logits = F.linear(hidden, head)
    if len(logits) and x86.takes(logits):
        return _score_on_x86(logits, targets.long().contiguous()), logits if needs_gradient else None
    height = strip_height(logits)
    target_log_probs = []
    for strip, strip_targets in zip(logits.split(height), targets.split(height), strict=True):
        log_probs = strip.log_softmax(dim=-1, dtype=torch.float32)
        target_log_probs.append(log_probs.gather(1, strip_targets))
        if needs_gradient:
            strip.copy_(log_probs.exp_().scatter_(1, strip_targets, target_log_probs[-1].expm1()))
    return torch.cat(target_log_probs), logits if needs_gradient else None


def _score_on_x86(logits: Tensor, targets: Tensor) -> Tensor:
    if targets.max() >= logits.size(1):
        raise IndexError("A label is outside the vocabulary.")
    log_probs = torch.empty_like(targets, dtype=torch.float32)
    x86.call("cross_entropy", logits, targets, log_probs, *logits.shape, dtype=logits.dtype)
    return log_probs


def _targets_and_mask(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the labels as indices [tokens, 1], with 0 in place of IGNORED, and the mask that is false there."""
    column = labels.unsqueeze(1)
    return column.clamp(min=0), column != IGNORED


class _LogitsFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor) -> Tensor:
        ctx.save_for_backward(hidden, head)
        return hidden @ head.T

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, Tensor | None]:
        hidden, head = ctx.saved_tensors
        grad_hidden = sliced_matmul(upstream, head) if ctx.needs_input_grad[0] else None
        grad_head = sliced_matmul(upstream.T, hidden) if ctx.needs_input_grad[1] else None
        return grad_hidden, grad_head


class _CrossEntropyFunction(torch.autograd.Function):
    """The gradient is computed while each chunk's logits are at hand, so the backward pass has only to scale it."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, labels: Tensor, chunk: int, training: bool) -> Tensor:
        trains_head = training and head.requires_grad
        grad_head = torch.zeros_like(head, dtype=torch.float32) if trains_head else None
        head = head.to(hidden.dtype)
        targets, loss_mask = _targets_and_mask(labels)
        hidden = hidden * loss_mask  # An ignored position then adds nothing to the head's gradient.
        label_log_probs = []
        grad_hidden = []
        for hidden_chunk, target_chunk in zip(hidden.split(chunk), targets.split(chunk), strict=True):
            log_probs, grad_logits = _score_chunk(hidden_chunk, head, target_chunk, training)
            label_log_probs.append(log_probs)
            if grad_logits is not None:
                grad_hidden.append(sliced_matmul(grad_logits, head))
                if grad_head is not None:
                    add_product(grad_head, grad_logits.T, hidden_chunk)
            del grad_logits  # Free it before the next chunk's logits are made.
        ctx.save_for_backward(torch.cat(grad_hidden) if training else None, grad_head, loss_mask)
        return -(torch.cat(label_log_probs) * loss_mask).sum()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None, None, None]:
        grad_hidden, grad_head, loss_mask = ctx.saved_tensors
        grad_head = None if grad_head is None else grad_head.mul_(upstream)
        return grad_hidden * (loss_mask * upstream), grad_head, None, None, None


class _LogProbsFunction(torch.autograd.Function):
    """Each position has its own upstream gradient, so the backward pass needs the logits. It recomputes most."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, labels: Tensor, chunk: int, buffer: Tensor | None, training: bool
    ) -> Tensor:
        head = head.to(hidden.dtype)
        targets, loss_mask = _targets_and_mask(labels)
        chunks = list(zip(hidden.split(chunk), targets.split(chunk), strict=True))
        kept = []
        label_log_probs = []
        for index, (hidden_chunk, target_chunk) in enumerate(chunks):
            is_kept = training and index >= len(chunks) - KEPT_CHUNKS
            log_probs, grad_logits = _score_chunk(hidden_chunk, head, target_chunk, is_kept)
            label_log_probs.append(log_probs)
            if is_kept:
                kept.append(grad_logits)
        if training:
            ctx.save_for_backward(hidden, head, targets, loss_mask)
            ctx.chunk, ctx.kept, ctx.buffer = chunk, kept, buffer
        return (torch.cat(label_log_probs) * loss_mask).squeeze(1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, head, targets, loss_mask = ctx.saved_tensors
        grad_head = ctx.buffer
        if grad_head is None and ctx.needs_input_grad[1]:
            grad_head = torch.zeros_like(head, dtype=torch.float32)
        # Each position's scale multiplies its hidden state and that state's gradient, as they are smaller than logits.
        scales = -upstream.unsqueeze(1) * loss_mask
        scaled_hidden = (hidden * scales).to(hidden.dtype)
        chunks = list(zip(*(tensor.split(ctx.chunk) for tensor in (hidden, targets, scaled_hidden)), strict=True))
        grad_hidden = []
        for hidden_chunk, target_chunk, scaled_chunk in reversed(chunks):
            grad_logits = ctx.kept.pop() if ctx.kept else _score_chunk(hidden_chunk, head, target_chunk, True)[1]
            assert grad_logits is not None
            grad_hidden.append(sliced_matmul(grad_logits, head))
            if grad_head is not None:
                add_product(grad_head, grad_logits.T, scaled_chunk)
            del grad_logits
        return torch.cat(grad_hidden[::-1]) * scales, grad_head if ctx.buffer is None else None, None, None, None, None


def _sizes(_hidden: Tensor, head: Tensor, _labels: Tensor, _chunk: int) -> dict[str, object]:
    return {"vocabulary": len(head), "head": head.dtype, "frozen": not head.requires_grad}


def _example(draw: Draw, vocabulary: int, head: torch.dtype, frozen: bool) -> tuple[Tensor, Tensor, Tensor, int]:
    """There are more chunks than are kept. The model's width would only make the trial slow."""
    labels = torch.randint(vocabulary, (8 * (KEPT_CHUNKS + 1),), generator=draw.generator)
    labels[3] = IGNORED
    matrix = draw(vocabulary, 32, std=0.3, dtype=head)
    return draw(len(labels), 32), matrix.detach() if frozen else matrix, labels, 8


FUSED_LOSS = FastPath("the fused loss", _fused_loss, lambda *inputs: -_plain_log_probs(*inputs).sum(), _example, _sizes)
FUSED_LOG_PROBS = FastPath("fused log-probabilities", _fused_log_probs, _plain_log_probs, _example, _sizes)
