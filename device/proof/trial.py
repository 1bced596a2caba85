"""A trial compares a fast path's results and gradients with the plain form's on the CPU, and then times the two."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar, TypeVarTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...base.errors import UserError
from ..choice import HOST
from ..memory import is_out_of_memory
from ..precision import dtype_name
from .ledger import Outcome, Proof

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")

# The largest relative error of a result. In float32 it leaves room for TF32, which has float16's digits.
TOLERANCE = {torch.float32: 0.003, torch.float16: 0.004, torch.bfloat16: 0.025}
ROW_TOLERANCE = 4  # As a multiple of that, for the worst row. It finds a fault that touches only a few tokens.
PLAIN_TOLERANCE = 4  # As a multiple too. A plain form that fails ends the run, so rounding must never explain it.
TIMING_ROUNDS = 10
TIMING_SECONDS = 1.0
TIMER_NOISE = 2e-5  # In seconds.


class Case(NamedTuple):
    """All that decides which kernel a call runs."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    sizes: tuple[tuple[str, object], ...] = ()
    training: bool = False
    autocast: torch.dtype | None = None

    def __str__(self) -> str:
        dtypes = " under autocast to ".join(dtype_name(dtype) for dtype in (self.dtype, self.autocast) if dtype)
        sizes = (
            name if size is True else f"{name} {size}".replace("torch.", "")
            for name, size in self.sizes
            if size is not False
        )
        return ", ".join([dtypes, *["training"] * self.training, *sizes])


class Draw:
    """A source of a trial's random inputs, on the CPU. It leaves torch's own generator, and so the run, alone."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape: int, std: float = 1, dtype: torch.dtype | None = None) -> Tensor:
        """Return normal values in the case's type. In training their gradient is checked, unless they are detached."""
        values = torch.empty(shape).normal_(std=std, generator=self.generator)
        return values.to(dtype or self.case.dtype).requires_grad_(self.case.training)


@dataclass(frozen=True, eq=False)
class Claim(Generic[*Arguments, Result]):
    """The claim that `fast` gives the result of `plain`, and how to try it."""

    name: str
    fast: Callable[[*Arguments], Result]
    plain: Callable[..., Result]
    # It makes a trial's arguments from a `Draw` and the sizes. With None, the trial uses the call's own arguments,
    # and the plain form's result on the device.
    example: Callable[..., tuple[Any, ...]] | None
    sizes: Callable[..., dict[str, Any]] = lambda *_: {}
    obstacle: Callable[..., str | None] = lambda *_: None  # Why the device does not have this path at all.
    tolerance: float = 1  # As a multiple of TOLERANCE.
    max_slowdown: float = 5  # The most that it may take, as a multiple of the plain form's time.
    reference_dtype: torch.dtype = torch.float32
    always_trains: bool = False  # Whether a call without gradients goes by the trial with them.


UNDER_WAY: list[Any] = []  # The claims that are being tried. One trial may lead to another.


@contextmanager
def _under_way(path: object) -> Iterator[None]:
    UNDER_WAY.append(path)
    try:
        yield
    finally:
        UNDER_WAY.pop()


class Trial:
    def __init__(self, path: Claim[*tuple[Any, ...], Any], case: Case, arguments: tuple[Any, ...]) -> None:
        self.path = path
        self.case = case
        self.arguments = arguments
        self.tolerance = path.tolerance * max(TOLERANCE[dtype] for dtype in (case.dtype, case.autocast) if dtype)
        self.expected: list[Tensor] = []
        self.fault_of_plain: str | None = None
        self._directions: dict[tuple[torch.Size, torch.device], Tensor] = {}

    def run(self) -> Proof:
        """Run the trial. It may begin in the middle of a forward pass, so it sets aside that pass's modes and hooks."""
        with (
            _under_way(self.path),
            torch.inference_mode(self.path.example is None and torch.is_inference_mode_enabled()),
            torch.set_grad_enabled(self.case.training),
            torch.amp.autocast(HOST.type, enabled=False),
            torch.amp.autocast(self.case.device.type, enabled=False),
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        ):
            return Proof(self.path.name, str(self.case), *self._judge())

    def _judge(self) -> tuple[Outcome, str]:
        """Return the outcome and its reason. Raise `UserError` if the device gets the plain form wrong as well."""
        try:
            outcome, reason = self._judge_fast()
        except Exception as error:
            if isinstance(error, UserError) or (isinstance(error, RuntimeError) and is_out_of_memory(error)):
                raise
            outcome, reason = "raised", describe_error(error)
        if outcome in ("raised", "wrong") and self.fault_of_plain:
            raise UserError(
                f"{self.case.device} cannot be trusted: even the plain form of {self.path.name} fails ({self.case}): "
                f"{self.fault_of_plain}. Try a newer driver or torch, or --device cpu, and see `kindling doctor`."
            )
        return outcome, reason

    def _judge_fast(self) -> tuple[Outcome, str]:
        path, case = self.path, self.case
        if path.example:
            example = path.example(Draw(case), **dict(case.sizes))
            self.arguments = tuple(_moved(argument, case.device) for argument in example)
            exact = tuple(_moved(argument, HOST, path.reference_dtype) for argument in example)
            self.expected = self._compute(path.plain, exact, autocast=None)
            # The plain form goes first, since a bad kernel may leave the device unable to run anything.
            if (case.device, case.dtype, case.autocast) != (HOST, path.reference_dtype, None):
                self.fault_of_plain = self._try_plain()
            if obstacle := path.obstacle(*self.arguments):
                return "unavailable", obstacle
        else:
            self.expected = self._on_device(path.plain)
            if not all(result.isfinite().all() for result in self.expected):
                return "unavailable", "the plain form's result was not finite, so nothing could be compared"
        first_seconds, found = self._timed(path.fast)
        if not (error := _largest_error(found, self.expected)) <= self.tolerance:
            return "wrong", _describe_difference(error)
        is_timed = path.max_slowdown < math.inf and not self.fault_of_plain
        if is_timed and (slowdown := self._slowdown(first_seconds)) > path.max_slowdown:
            return "slow", f"it takes {slowdown:.1f} times as long as the plain form"
        return "passed", ""

    def _try_plain(self) -> str | None:
        """Return why the plain form is of no use on the device, or None. It may need more memory than there is."""
        try:
            error = _largest_error(self._on_device(self.path.plain), self.expected)
        except RuntimeError as failure:
            return describe_error(failure)
        return None if error <= PLAIN_TOLERANCE * self.tolerance else _describe_difference(error)

    def _slowdown(self, fast_seconds: float) -> float:
        """Return the ratio of the best times. A path that seems slow is timed again, in case the machine was busy."""
        fewest_rounds = 1 if self.path.max_slowdown > 2 else 3
        plain_seconds, deadline = math.inf, time.perf_counter() + TIMING_SECONDS
        for rounds in range(1, TIMING_ROUNDS + 1):
            if rounds > 1:
                fast_seconds = min(fast_seconds, self._timed(self.path.fast)[0])
            plain_seconds = min(plain_seconds, self._timed(self.path.plain)[0])
            slowdown = (fast_seconds + TIMER_NOISE) / (plain_seconds + TIMER_NOISE)
            is_late = rounds >= 3 and time.perf_counter() > deadline
            if is_late or (rounds >= fewest_rounds and slowdown <= self.path.max_slowdown):
                break
        return slowdown

    def _timed(self, function: Callable[..., Any]) -> tuple[float, list[Tensor]]:
        synchronize = torch.get_device_module(self.case.device).synchronize
        synchronize()
        start = time.perf_counter()
        results = self._on_device(function)
        synchronize()
        return time.perf_counter() - start, results

    def _on_device(self, function: Callable[..., Any]) -> list[Tensor]:
        return self._compute(function, self.arguments, self.case.autocast)

    def _compute(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], autocast: torch.dtype | None
    ) -> list[Tensor]:
        """Return the function's results, and the gradients of their projection on a random direction."""
        with torch.amp.autocast(self.case.device.type, autocast, enabled=bool(autocast), cache_enabled=False):
            results: list[Tensor] = tree_leaves(function(*arguments))
        if terms := [(result * self._direction(result)).sum() for result in results if result.requires_grad]:
            inputs = [argument for argument in arguments if isinstance(argument, Tensor) and argument.requires_grad]
            results += torch.autograd.grad(torch.stack(terms).sum(), inputs)
        return results

    def _direction(self, result: Tensor) -> Tensor:
        key = (result.shape, result.device)
        if key not in self._directions:
            values = torch.randn(result.shape, generator=torch.Generator().manual_seed(1))
            self._directions[key] = values.to(result.device)
        return self._directions[key]


def describe_error(error: Exception) -> str:
    cause = getattr(error, "inner_exception", error)  # The compiler's own message only names the backend that raised.
    first_line = str(cause).strip().partition("\n")[0]
    return f"it raised {type(cause).__name__}: {first_line[:200].rstrip('.')}"


def _moved(argument: Any, device: torch.device, dtype: torch.dtype | None = None) -> Any:
    """Return an argument on the device. With `dtype`, that replaces every floating-point type, also a named one."""
    if isinstance(argument, torch.dtype):
        return dtype or argument
    if not isinstance(argument, Tensor):
        return argument
    moved = argument.detach().to(device, dtype if argument.is_floating_point() else None)
    return moved.requires_grad_(argument.requires_grad)


def _largest_error(found: list[Tensor], expected: list[Tensor]) -> float:
    """Return the largest error of any result, or of any row beside its own length or a typical one."""
    errors = []
    for one, other in zip(found, expected, strict=True):
        if one.shape != other.shape:
            return math.inf
        one, other = (torch.atleast_1d(tensor.detach().cpu().float()) for tensor in (one, other))
        lengths = other.norm(dim=-1)
        typical = float(lengths.square().mean().sqrt()) + 1e-30
        distances = (one - other).norm(dim=-1)
        errors += [
            distances.square().mean().sqrt() / typical,
            (distances / lengths.clamp(min=typical)).max() / ROW_TOLERANCE,
        ]
    return float(torch.stack(errors).max())


def _describe_difference(error: float) -> str:
    return (
        f"its result is {error:.1%} away from the right one" if math.isfinite(error) else "its result is not a number"
    )
