"""Prove `torch.compile` on a model's first block, with the very inputs that training gives it."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..device.proof.fast_path import FastPath
from ..device.proof.ledger import Proof
from ..device.proof.trial import Case
from ..model.language_model import LanguageModel
from ..model.lora import AdaptedLinear


class _Reached(Exception):
    """It ends a forward pass that has come as far as the first block."""


def prove_compiling(model: LanguageModel, forward: Callable[[], object]) -> Proof:
    """Compare the compiled block's output and gradients with the uncompiled one's. `forward` starts a training pass."""
    block, runtime = model.backbone.blocks[0], model.runtime
    inputs: list[Any] = []

    def note_inputs(_: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        inputs.extend((arguments, options))
        raise _Reached

    with block.register_forward_pre_hook(note_inputs, with_kwargs=True), suppress(_Reached), runtime.autocast():
        forward()
    (x, *others), options = inputs
    sizes = {
        "model": str(model.backbone.config),
        "LoRA": bool(model.lora),
        "tokens": 1 << x.shape[:-1].numel().bit_length() - 1,
    }
    case = Case(
        runtime.device, x.dtype, tuple(sizes.items()), True, None if runtime.dtype == x.dtype else runtime.dtype
    )
    with ExitStack() as stack:
        for layer in block.modules():
            if isinstance(layer, AdaptedLinear):  # The compiler draws other random numbers.
                stack.callback(setattr, layer, "dropout", layer.dropout)
                layer.dropout = 0
        return COMPILING.prove(case, x, block, lambda x: block(x, *others, **options))


def _output_and_gradients(x: Tensor, block: nn.Module, run: Callable[[Tensor], Any], stance: str) -> list[Tensor]:
    """Each is flattened, so that it is compared as a whole: rounding may send a few tokens to other experts."""
    x = x.detach().requires_grad_()
    # At this size, float16 neither loses the gradient of one token nor overflows in the sum over all of them.
    direction = torch.randn(x.shape, device=x.device, generator=torch.Generator(x.device).manual_seed(0)) / 64
    with torch.compiler.set_stance(stance):
        update = tree_leaves(run(x))[0] - x
        weights = [weight for weight in block.parameters() if weight.requires_grad]
        with torch.amp.autocast(x.device.type, enabled=False):
            gradients = torch.autograd.grad((update * direction).sum(), [x, *weights], allow_unused=True)
    weight_gradients = [gradient.flatten() for gradient in gradients[1:] if gradient is not None]
    return [update.detach().flatten(), gradients[0].flatten(), *([torch.cat(weight_gradients)] if weights else [])]


COMPILING = FastPath(
    "torch.compile",
    partial(_output_and_gradients, stance="default"),
    partial(_output_and_gradients, stance="force_eager"),
    None,
    tolerance=5,
    max_slowdown=2,
)
