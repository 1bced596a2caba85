"""Linear layers whose matrices are in 8 or 4 bits, for generation and as the frozen base of LoRA."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from ...precision import compute_dtype
from ..matmul import dequantized_linear
from .matrix import ANY_ROWS, QuantizedMatrix
from .weight import QuantizedWeight


class QuantizedLinear(nn.Module):
    def __init__(self, matrix: QuantizedMatrix, bias: Tensor | None) -> None:
        super().__init__()
        runtime = matrix.runtime
        self.matrix = matrix
        self.weight = QuantizedWeight(matrix, runtime.dtype)
        self.bias = None if bias is None else bias.to(runtime.device, runtime.dtype, copy=True)
        self.fused: FusedLayers | None = None  # Set on the first of several layers that take the same input.

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(compute_dtype(x))
        if torch.is_grad_enabled():  # The kernels have no gradient.
            product = self._product if self.matrix.kernel_rows == ANY_ROWS else None
            output = dequantized_linear(x, self.matrix.dequantize, product)
        else:
            output = self._product(x)
        return output if self.bias is None else output + self.bias.to(output.dtype)

    def _product(self, x: Tensor) -> Tensor:
        if x.dim() == 2:
            return self.matrix.linear(x)
        return self.matrix.linear(x.flatten(0, -2)).view(*x.shape[:-1], self.matrix.outputs)


class FusedLayers:
    """Layers that take the same input, with their matrices end to end, so that one product serves them all."""

    def __init__(self, whole: QuantizedLinear, sizes: list[int]) -> None:
        self.whole = whole
        self.sizes = sizes

    def __call__(self, x: Tensor) -> Sequence[Tensor]:
        return self.whole.forward(x).split_with_sizes(self.sizes, dim=-1)


def fused_layers(matrix: QuantizedMatrix, sizes: list[int], biases: Sequence[Tensor | None]) -> list[QuantizedLinear]:
    """Return the layers whose matrices stand end to end in `matrix`. Each size is a multiple of STRIP_HEIGHT."""
    parts = zip(accumulate(sizes, initial=0), sizes, biases, strict=False)
    layers = [QuantizedLinear(matrix.narrow(start, size), bias) for start, size, bias in parts]
    present = [bias for bias in biases if bias is not None]
    layers[0].fused = FusedLayers(QuantizedLinear(matrix, torch.cat(present) if present else None), sizes)
    return layers
