"""Train with large matrix products in integers. The kernels take the place of torch's own, so they serve every family's
layers, autograd and the compiler alike.

The linear layers' gradients have 8 bits, since a batch's gradient is far noisier than that rounding. In float32, the
forward pass and Muon have 16, which are to a CPU what TF32 is to a GPU. In bfloat16, 16 would be no faster, so those
stay as they are unless a loss asks for `rounding_forward`.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...proof.arithmetic import LEAST_GAIN, layer_case, layer_example, layer_with_gradients
from ...proof.fast_path import FastPath, ledger
from ...proof.trial import UNDER_WAY
from .library import call, has_kernels, takes

OPERATORS = ("mm", "mm.out", "addmm", "addmm.out", "addmm_")
BATCHED_OPERATORS = ("bmm", "bmm.out", "baddbmm")
SHORTEST_SIDE = 64  # In a thinner product, the rounding costs what the integers save.
FEWEST_MULTIPLICATIONS = 1 << 20
NARROWEST_MODEL = 128

_trials_at_start: list[int] = []  # While the kernels are in place, it has how many trials were under way before.
_rounds_forward = ContextVar("rounds_forward", default=False)


def suits_integers(device: torch.device, dtype: torch.dtype, width: int, must_be_faster: bool = True) -> bool:
    """Return whether a model of this width should train in integers. AVX-512 or AMX may be as fast without."""
    if width < NARROWEST_MODEL or not has_kernels(device, dtype):
        return False
    case = layer_case(device, dtype, tokens=512, width=min(width // 8 * 8, 768))
    if dtype is torch.bfloat16:
        proof = BYTE_PRODUCTS.prove(case._replace(training=False))
    elif (proof := FORWARD_PRODUCTS.prove(case._replace(training=False))).outcome == "passed":
        proof = INTEGER_PRODUCTS.prove(case)
    if proof.is_fault:
        ledger(device).report(proof)
    return proof.outcome == "passed" or (proof.outcome == "slow" and not must_be_faster)


@contextmanager
def multiplying_in_integers(dtype: torch.dtype = torch.float32) -> Iterator[None]:
    with ExitStack() as stack:
        library = torch.library.Library("aten", "IMPL")
        stack.callback(library._destroy)
        _trials_at_start.append(len(UNDER_WAY))
        stack.callback(_trials_at_start.pop)
        with warnings.catch_warnings(action="ignore"):  # torch warns that a kernel is replaced.
            for name in OPERATORS + BATCHED_OPERATORS * (dtype is torch.float32):
                original = torch.library.get_kernel(f"aten::{name}", "CPU")
                library.impl(name, partial(_dispatch, original, dtype, name.endswith("_")), "CPU", with_keyset=True)
        yield


@contextmanager
def rounding_forward(is_allowed: bool = True) -> Iterator[None]:
    """Let forward products of bfloat16 have 8 bits too. Keep it on for the backward pass, which may repeat them."""
    token = _rounds_forward.set(is_allowed)
    try:
        yield
    finally:
        _rounds_forward.reset(token)


def uses_integers() -> bool:
    """A trial that begins meanwhile needs torch's own kernels, to have a result to go by."""
    return _trials_at_start[-1:] == [len(UNDER_WAY)]


def symmetric_bmm(a: Tensor, b: Tensor) -> Tensor:
    """Return `torch.bmm` of matrices whose products are symmetric. In integers, only half of each is computed."""
    is_wide = min(a.shape[1:]) >= SHORTEST_SIDE and a.size(1) == b.size(2) and a.size(1) % 8 == 0
    if not (uses_integers() and a.is_cpu and _is_large(a, b, torch.float32) and is_wide):
        return torch.bmm(a, b)
    return _in_integers(a, b, a.new_empty(*a.shape[:2], a.size(1)), 1, 0, is_symmetric=True)


def _dispatch(
    original: Any, dtype: torch.dtype, is_in_place: bool, keys: object, *tensors: Tensor, **options: Any
) -> Any:
    """`tensors` are the two factors, after the addend if the operator has one."""
    *addend, a, b = tensors
    output = addend[0] if is_in_place else options.get("out")
    kernel = _is_large(a, b, dtype) and uses_integers() and _kernel_for(a, b, output)
    if not kernel or any(each.dtype is not dtype for each in addend):
        return original.call_boxed(keys, *tensors, **options)
    output = a.new_empty(*a.shape[:-1], b.size(-1)) if output is None else output
    if addend:
        output.copy_(addend[0])
    return kernel(a, b, output, options.get("alpha", 1), options.get("beta", 1) if addend else 0)


def _kernel_for(a: Tensor, b: Tensor, output: Tensor | None) -> Callable[..., Tensor] | None:
    """Whatever torch would refuse is left to it, and so is an output that it would have to resize or reorder."""
    shape = (*a.shape[:-1], b.size(-1))
    if output is not None and not (output.shape == shape and output.dtype is a.dtype and takes(output)):
        return None
    is_wide = min(*shape[-2:], a.size(-1)) >= SHORTEST_SIDE
    if a.dtype is torch.bfloat16:
        may_round = _rounds_forward.get() or _is_gradient(b)
        return _in_bytes if is_wide and may_round and 1 in a.stride() and 1 in b.stride() else None
    if is_wide:
        return _in_integers
    has_thin_kernel = a.dim() == 2 and b.size(1) % 8 == 0 and (b.is_contiguous() or b.numel() < a.numel())
    return _in_floats if has_thin_kernel else None


def _is_large(a: Tensor, b: Tensor, dtype: torch.dtype) -> bool:
    are_factors = 2 <= a.dim() == b.dim() <= 3 and b.shape[:-1] == (*a.shape[:-2], a.size(-1))
    return are_factors and a.dtype is b.dtype is dtype and a.numel() * b.size(-1) >= FEWEST_MULTIPLICATIONS


def _is_gradient(b: Tensor) -> bool:
    """Return whether this is the right factor of a linear layer's gradient: `upstream @ weight` or `upstream.T @ x`.

    A backward pass also repeats forward products, which must come out as they did. Those have gradients on, or a
    batch, or a transposed weight.
    """
    return torch._C._current_graph_task_id() >= 0 and not torch.is_grad_enabled() and b.dim() == 2 and b.stride(1) == 1


def _in_integers(a: Tensor, b: Tensor, output: Tensor, alpha: float, beta: float, is_symmetric: bool = False) -> Tensor:
    bits = 8 if _is_gradient(b) else 16
    a_strides, b_strides, sizes = (0, *a.stride())[-3:], (0, *b.stride())[-3:], (1, *a.shape, b.size(-1))[-4:]
    call("matmul", a, *a_strides, b, *b_strides, output, *sizes, alpha, beta, bits, is_symmetric)
    return output


def _in_bytes(a: Tensor, b: Tensor, output: Tensor, alpha: float, beta: float) -> Tensor:
    call("matmul", a, *a.stride(), b, *b.stride(), output, *a.shape, b.size(1), alpha, beta, dtype=a.dtype)
    return output


def _in_floats(a: Tensor, b: Tensor, output: Tensor, alpha: float, beta: float) -> Tensor:
    call("thin_matmul", a, *a.stride(), b.contiguous(), output, *a.shape, b.size(1), alpha, beta)
    return output


def _products(x: Tensor, weight: Tensor, dtype: torch.dtype) -> list[Tensor]:
    thin = x @ weight[:8].T @ weight[8:16]
    layer = layer_with_gradients(x, weight, dtype) if x.requires_grad else [x @ weight.T @ weight]
    return [*layer, thin.detach(), symmetric_bmm(x[None].mT, x[None]).detach()]


def _each_layout(x: Tensor, weight: Tensor, _: torch.dtype) -> list[Tensor]:
    """Repeat the products, since putting the kernels in place takes as long as one of them."""
    return [(x @ weight.T @ weight).T @ x for _ in range(4)]


INTEGER_PRODUCTS = FastPath(
    "products in integers",
    multiplying_in_integers()(_products),
    _products,
    layer_example,
    tolerance=12,  # That is for a gradient that has passed through two products in 8 bits.
    max_slowdown=1 / LEAST_GAIN,
)
FORWARD_PRODUCTS = replace(INTEGER_PRODUCTS, tolerance=1, max_slowdown=math.inf)  # These have 16 bits.
BYTE_PRODUCTS = FastPath(
    INTEGER_PRODUCTS.name,
    multiplying_in_integers(torch.bfloat16)(rounding_forward()(_each_layout)),
    _each_layout,
    layer_example,
    max_slowdown=1 / LEAST_GAIN,
)
