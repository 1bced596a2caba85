"""Trials of a device's arithmetic itself: in float32, which has to be right, and in the faster precisions."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..capabilities import capabilities
from .fast_path import FastPath
from .ledger import Proof
from .trial import Case, Draw

LARGEST_SIZES = (2048, 4096)  # A wider layer is tried at these, since its trial has to fit beside the model.
LEAST_GAIN = 1.1  # How much faster a rounder arithmetic has to be, where only a trial can tell whether it is.


def _layer(x: Tensor, weight: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """Compute a feed-forward layer, a softmax, and the product of a lone row. Under autocast if `x` is wider."""
    with torch.amp.autocast(x.device.type, dtype, enabled=dtype != x.dtype, cache_enabled=False):
        output = F.silu(F.linear(x, weight, weight[:, 0])) @ weight
        heads = output[:64, :32].unflatten(0, (2, -1))
        return [output, (heads @ heads.mT / 8).softmax(dim=-1) @ heads, F.linear(x[:1], weight)]


def _layer_in_float32(x: Tensor, weight: Tensor, _: torch.dtype) -> list[Tensor]:
    return _layer(x.float(), weight.float(), torch.float32)


def layer_example(draw: Draw, tokens: int, width: int, inner: int) -> tuple[Tensor, Tensor, torch.dtype]:
    """In training the weights are float32, and for generation they are in the type that is computed in."""
    stored = torch.float32 if draw.case.training else draw.case.dtype
    return (
        draw(tokens, width, dtype=stored),
        draw(inner, width, std=max(width, inner) ** -0.5, dtype=stored),
        draw.case.dtype,
    )


def _plain_operators(x: Tensor, weight: Tensor, ids: Tensor) -> list[Tensor]:
    """Use the operators that have no slower form: those of a layer, of embeddings, of the KV cache and of sampling."""
    output, *others = _layer(x + F.embedding(ids, weight), weight, x.dtype)
    log_probs = output.index_select(0, ids.flip(0)).log_softmax(dim=-1)
    with torch.no_grad():
        cache = torch.zeros_like(x).scatter_(0, ids[:8, None].expand(8, x.size(1)), x[:8])
        cache[ids[8:16]] = x[8:16]
        cumulative = ids.to(x.dtype).cumsum(dim=0)  # Whole numbers, so that rounding cannot change what is chosen.
        chosen = [torch.searchsorted(cumulative, cumulative + 0.5), x.topk(4).indices, x.argmax(dim=-1)]
    return [*others, log_probs, log_probs.gather(1, ids[:, None]).T, cache, *chosen]


def _plain_example(draw: Draw) -> tuple[Tensor, Tensor, Tensor]:
    return draw(64, 128), draw(256, 128, std=1 / 16), torch.randperm(64, generator=draw.generator)


@contextmanager
def allowing_tf32() -> Iterator[None]:
    with ExitStack() as stack:
        matmul = torch.backends.cuda.matmul
        stack.callback(setattr, matmul, "allow_tf32", matmul.allow_tf32)
        matmul.allow_tf32 = True
        yield


def layer_with_gradients(x: Tensor, weight: Tensor, dtype: torch.dtype) -> list[Tensor]:
    output = _layer(x, weight, dtype)[0]
    return [output.detach(), *torch.autograd.grad(output.square().sum(), (x, weight))]


def _scale_and_unscale(gradient: Tensor) -> Tensor:
    weight, scaler = torch.zeros_like(gradient), torch.amp.GradScaler(gradient.device.type)
    weight.grad = scaler.scale(gradient)
    scaler.step(torch.optim.SGD([weight], lr=1))
    scaler.update()
    return weight


FLOAT32 = FastPath(
    "float32 arithmetic",
    _plain_operators,
    _plain_operators,
    _plain_example,
    max_slowdown=math.inf,
    reference_dtype=torch.float64,
)
HALF_PRECISION = FastPath("half precision", _layer, _layer_in_float32, layer_example, max_slowdown=math.inf)
TF32 = FastPath("TF32", allowing_tf32()(layer_with_gradients), layer_with_gradients, layer_example)
LOSS_SCALING = FastPath(
    "loss scaling", _scale_and_unscale, torch.neg, lambda draw: (draw(8, 64),), max_slowdown=math.inf
)


def layer_case(device: torch.device, dtype: torch.dtype, tokens: int = 128, width: int = 512) -> Case:
    """Return the case of a layer that is large enough for its time to be its arithmetic's."""
    tokens = 2048 if capabilities(device).accelerator else tokens
    return Case(device, dtype, (("tokens", tokens), ("width", width), ("inner", 2 * width)), training=True)


def prove_float32(device: torch.device) -> None:
    """Raise `UserError` if the device gets plain float32 wrong."""
    FLOAT32.prove(Case(device, training=True))


def prove_half_is_worthwhile(device: torch.device, dtype: torch.dtype) -> Proof:
    """Try a half precision that Kindling would choose, for its results and its speed."""
    must_gain = dtype == torch.bfloat16 and capabilities(device).native_bfloat16 is None
    proof = replace(HALF_PRECISION, max_slowdown=1 / LEAST_GAIN if must_gain else 2).prove(layer_case(device, dtype))
    if must_gain and proof.outcome == "slow":
        return proof._replace(outcome="unavailable", reason="it is no faster here")
    return proof


def prove_half_is_right(device: torch.device, dtype: torch.dtype, width: int, inner: int, training: bool) -> Proof:
    """Try a half precision at the sizes of a model's feed-forward layer."""
    sizes = (("tokens", 64), ("width", min(width, LARGEST_SIZES[0])), ("inner", min(inner, LARGEST_SIZES[1])))
    proof = HALF_PRECISION.prove(Case(device, dtype, sizes, training))
    if proof.outcome == "passed" and training and dtype == torch.float16:
        return LOSS_SCALING.prove(Case(device))
    return proof
