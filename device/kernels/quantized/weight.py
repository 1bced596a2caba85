"""A quantized matrix in the place of a module's parameter, so that the module's own code runs on it unchanged."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .matrix import QuantizedMatrix


class QuantizedWeight:
    """It acts as a tensor [outputs, inputs], or as [experts, outputs, inputs] if it is given a list of matrices.

    Products, embedding lookups and the choice of an expert read the bytes. Whatever else a model does with its weight
    is done with a dequantized copy, which is slow but right.
    """

    requires_grad = False

    def __init__(self, matrices: QuantizedMatrix | list[QuantizedMatrix], dtype: torch.dtype) -> None:
        self._matrices = matrices if isinstance(matrices, list) else [matrices]
        self._is_stack = isinstance(matrices, list)
        first = self._matrices[0]
        experts = [len(self._matrices)] if self._is_stack else []
        self.shape = torch.Size([*experts, first.outputs, first.inputs])
        self.dtype = dtype
        self.device = first.runtime.device

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is F.linear and isinstance(args[1], cls):
            return args[1].linear(args[0], *args[2:], **kwargs or {})
        if function is F.embedding:
            return args[1].lookup(args[0])
        args, kwargs = tree_map_only(cls, cls.dequantize, (args, kwargs or {}))
        return function(*args, **kwargs)

    @property
    def matrix(self) -> QuantizedMatrix:
        (matrix,) = self._matrices
        return matrix

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        outputs, inputs = self.shape
        output = self.matrix.linear(x.reshape(-1, inputs)).view(*x.shape[:-1], outputs)
        return output if bias is None else output.add_(bias)

    def lookup(self, ids: Tensor) -> Tensor:
        return self.matrix.rows(ids.flatten()).to(self.dtype).view(*ids.shape, self.shape[1])

    def dequantize(self) -> Tensor:
        return torch.stack([matrix.dequantize(self.dtype) for matrix in self._matrices]).view(self.shape)

    def unbind(self) -> list[Any]:
        return [self[index] for index in range(len(self))]

    def to(self, target: Any) -> Any:
        if not isinstance(target, torch.dtype):
            return self.dequantize().to(target)
        return QuantizedWeight(self._matrices if self._is_stack else self._matrices[0], target)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    @property
    def data(self) -> "QuantizedWeight":
        return self

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in self._matrices)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Any:
        is_one_index = isinstance(index, int) or (isinstance(index, Tensor) and index.dim() == 0)
        if self._is_stack and is_one_index:
            return QuantizedWeight(self._matrices[index], self.dtype)
        return self.dequantize()[index]

    def __matmul__(self, other: Tensor) -> Tensor:
        return self.dequantize() @ other

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.dequantize(), name)
