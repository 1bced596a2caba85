"""Cross-entropy over the vocabulary, without ever holding every position's logits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..device.kernels import add_product, compute_dtype

IGNORED = -100  # The label of a position that is not trained on.


def cross_entropy_sum(hidden: Tensor, head: Tensor, labels: Tensor, chunk: int) -> Tensor:
    """The sum of -log softmax(hidden @ head.T)[label] over `hidden` [tokens, width], `chunk` positions at a time."""
    dtype = compute_dtype(hidden)
    with torch.amp.autocast(hidden.device.type, enabled=False):
        total: Tensor = _CrossEntropy.apply(hidden.to(dtype), head, labels, chunk, torch.is_grad_enabled())
    return total


def label_log_probs(hidden: Tensor, head: Tensor, labels: Tensor, chunk: int) -> Tensor:
    """log softmax(hidden @ head.T)[label] at each position, in float32; 0 where the label is IGNORED."""
    head = head.to(compute_dtype(hidden))

    def log_probs(part: Tensor, wanted: Tensor) -> Tensor:
        return -F.cross_entropy((part @ head.T).float(), wanted, reduction="none")

    return in_chunks(log_probs, chunk, hidden.to(head.dtype), labels)


def in_chunks(function: Callable[..., Tensor], chunk: int, *inputs: Tensor) -> Tensor:
    """`function` of a few positions at a time. Only the last chunk's logits are kept for the backward pass."""
    *earlier, last = zip(*(tensor.split(chunk) for tensor in inputs), strict=True)
    run = partial(checkpoint, function, use_reentrant=False) if torch.is_grad_enabled() else function
    return torch.cat([*(run(*parts) for parts in earlier), function(*last)])


class _CrossEntropy(torch.autograd.Function):
    """The gradient with respect to the logits is softmax - one_hot(label).

    It is used while each chunk's logits are at hand, so the backward pass has only to scale the result.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, labels: Tensor, chunk: int, training: bool) -> Tensor:
        total = torch.zeros((), device=hidden.device)
        grad_hidden = torch.empty_like(hidden) if training else None
        grad_head = torch.zeros_like(head, dtype=torch.float32) if training and head.requires_grad else None
        head = head.to(hidden.dtype)
        for start in range(0, len(hidden), chunk):
            part, wanted = hidden[start : start + chunk], labels[start : start + chunk, None]
            counted, wanted = (wanted != IGNORED).float(), wanted.clamp(min=0)
            log_probs = (part @ head.T).log_softmax(dim=-1, dtype=torch.float32)
            total -= (log_probs.gather(1, wanted) * counted).sum()
            if grad_hidden is not None:
                grad_logits = log_probs.exp_().scatter_add_(1, wanted, -counted).to(hidden.dtype)
                grad_hidden[start : start + chunk] = (grad_logits @ head) * counted
                if grad_head is not None:
                    add_product(grad_head, grad_logits.T, part * counted.to(part.dtype))
                del grad_logits
            del log_probs  # Before the next chunk's are made.
        ctx.save_for_backward(grad_hidden, grad_head)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None, None, None]:
        grad_hidden, grad_head = ctx.saved_tensors
        return grad_hidden.float() * upstream, None if grad_head is None else grad_head.mul_(upstream), None, None, None
