"""Linear layers whose matrices are in 8 bits."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from ..runtime import Runtime
from .int8 import STRIP_HEIGHT, Int8Matrix, quantize
from .int8_weight import Int8Weight


class Int8Linear(nn.Module):
    def __init__(self, matrix: Int8Matrix, bias: Tensor | None) -> None:
        super().__init__()
        runtime = matrix.runtime
        self.matrix = matrix
        self.weight = Int8Weight(matrix, runtime.dtype)
        self.bias = None if bias is None else bias.to(runtime.device, runtime.dtype, copy=True)
        self.fused: FusedLayers | None = None  # Set on the first of several layers that take the same input.

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() != 2:
            return self.weight.linear(x, self.bias)
        output = self.matrix.linear(x)
        return output if self.bias is None else output.add_(self.bias)


class FusedLayers:
    """Layers that take the same input, with their matrices end to end, so that one product serves them all."""

    def __init__(self, whole: Int8Linear, sizes: list[int]) -> None:
        self.whole = whole
        self.sizes = sizes

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        return self.whole.forward(x).split_with_sizes(self.sizes, dim=-1)


def quantize_layers(weights: Sequence[Tensor], biases: Sequence[Tensor | None], runtime: Runtime) -> list[Int8Linear]:
    """Return a layer for each weight. They take the same input, and are fused if their sizes allow it."""
    sizes = [len(weight) for weight in weights]
    if len(weights) == 1 or any(size % STRIP_HEIGHT for size in sizes):
        return [Int8Linear(quantize(weight, runtime), bias) for weight, bias in zip(weights, biases, strict=True)]
    matrix = quantize(torch.cat(list(weights)), runtime)
    parts = zip(accumulate(sizes, initial=0), sizes, biases, strict=False)
    layers = [Int8Linear(matrix.narrow(start, size), bias) for start, size, bias in parts]
    present = [bias for bias in biases if bias is not None]
    layers[0].fused = FusedLayers(Int8Linear(matrix, torch.cat(present) if present else None), sizes)
    return layers
