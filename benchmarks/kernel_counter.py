"""Count what bounds a small model on a GPU: kernels launched, waits for the device, and distinct kernel shapes."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..device.runtime import Runtime

aten = torch.ops.aten
VIEWS = (aten._unsafe_view, aten.lift_fresh)  # These launch nothing, though torch does not mark them as views.
READS = (aten._local_scalar_dense, aten.nonzero)


class KernelCounter:
    """A kernel is a call of a torch operator on the device that is not a view.

    A wait is a read from the device, or a blocking copy to it, while kernels are queued.
    """

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.kernels: Counter[str] = Counter()
        self.shapes: set[tuple[object, ...]] = set()
        self.waits = 0
        self._queued = False

    @contextmanager
    def counting(self) -> Iterator[None]:
        with _Operators(self), _Transfers(self):
            yield

    def launch(self, operator: Any, tensors: list[Tensor], first_argument: object) -> None:
        is_a_loop = "_foreach_" in operator.name() and not self.runtime.capabilities.foreach
        self.kernels[operator.name()] += len(tree_leaves(first_argument)) if is_a_loop else 1
        self.shapes.add((operator.name(), *((tensor.shape, tensor.dtype) for tensor in tensors)))
        self._queued = True

    def wait(self) -> None:
        self.waits += self._queued
        self._queued = False

    def is_on_device(self, tensor: Tensor) -> bool:
        return tensor.device.type == self.runtime.device.type


class _Operators(TorchDispatchMode):
    def __init__(self, counter: KernelCounter) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._counter = counter

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.is_inference_mode_enabled():  # There an operator arrives before it is split into its kernels.
            with self:
                if (result := operator.decompose(*args, **kwargs or {})) is not NotImplemented:
                    return result
        result = operator(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, Tensor)]
        is_view = operator.is_view or operator.overloadpacket in VIEWS
        if is_view or not tensors or not all(self._counter.is_on_device(x) for x in tensors if x.dim()):
            return result
        if operator.overloadpacket in READS:
            self._counter.wait()
        elif any(map(self._counter.is_on_device, tensors)):
            self._counter.launch(operator, tensors, args[0])
        return result


class _Transfers(TorchFunctionMode):
    """On a CPU a transfer calls no operator, so transfers are counted by the function that asks for them."""

    def __init__(self, counter: KernelCounter) -> None:
        super().__init__()
        self._counter = counter

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        reads = function in (Tensor.tolist, Tensor.cpu) and self._counter.is_on_device(args[0])
        names_device = any(isinstance(value, torch.device) for value in (*args, *kwargs.values()))
        moves = function is torch.tensor or (function is Tensor.to and args[0].dim() > 0)
        if reads or (moves and names_device and not kwargs.get("non_blocking")):
            self._counter.wait()
        return function(*args, **kwargs)
