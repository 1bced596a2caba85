"""What matrices in 8 bits and in 4 have in common.

Only the weights are quantized. Inputs keep 16 bits or more, so an outlier among them costs no accuracy, and one row of
a batch cannot affect another. Decoding is limited by reading the weights, so it uses a kernel that reads the bytes
directly. A prompt is limited by arithmetic, so for many rows a slice of the matrix is dequantized and multiplied as
floats.
"""

import sys
from abc import ABC, abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor

from ...runtime import Runtime

BLOCK_SIZE = 32  # In 4 bits, this many weights of a row share a scale.
ANY_ROWS = sys.maxsize
STRIP_HEIGHT = 64  # Matrices are padded to a multiple of this many outputs, and are sliced only there.
FEWEST_PROMPT_ROWS = 128  # From this many rows on, a product is computed in the runtime's `prompt_dtype`.


class QuantizedMatrix(ABC):
    """A linear layer's matrix [outputs, inputs]."""

    kernel_rows: int  # With more rows than this, dequantizing is faster than the kernel.

    def __init__(self, outputs: int, inputs: int, runtime: Runtime) -> None:
        self.outputs = outputs
        self.inputs = inputs
        self.runtime = runtime

    def linear(self, x: Tensor) -> Tensor:
        """Return x @ matrix.T in the type of `x` [rows, inputs]."""
        rows = x.shape[0]
        if 0 < rows <= self.kernel_rows:
            return self._kernel_product(x)
        return self._sliced_product(x)

    def _sliced_product(self, x: Tensor, *_: Tensor) -> Tensor:
        rows = x.shape[0]
        output = x.new_empty(rows, padded(self.outputs))
        if rows >= FEWEST_PROMPT_ROWS:
            x = x.to(self.runtime.prompt_dtype)
        height = slice_height(self.inputs, self.runtime)
        for start in range(0, self.outputs, height):
            part = self.narrow(start, min(height, self.outputs - start))
            part._float_product(x, output[:, start : start + height])
        return output[:, : self.outputs].contiguous()

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def narrow(self, start: int, outputs: int) -> "QuantizedMatrix":
        """Return some of the outputs, without a copy. `start` is a multiple of STRIP_HEIGHT."""

    @abstractmethod
    def rows(self, indices: Tensor) -> Tensor:
        """Return these rows as floats [len(indices), inputs], which is an embedding's lookup."""

    @abstractmethod
    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor: ...

    @abstractmethod
    def _kernel_product(self, x: Tensor) -> Tensor: ...

    def _float_product(self, x: Tensor, output: Tensor) -> None:
        """Write the product to `output`, which has room for the padding's outputs."""
        output[:, : self.outputs] = F.linear(x, self.dequantize(x.dtype))


def padded(outputs: int) -> int:
    return outputs + -outputs % STRIP_HEIGHT


def pad_outputs(weight: Tensor) -> Tensor:
    """Repeat the last output up to a whole strip, which widens the range of no block."""
    padding = -len(weight) % STRIP_HEIGHT
    return torch.cat([weight, weight[-1:].expand(padding, *weight.shape[1:])]) if padding else weight


def slice_height(inputs: int, runtime: Runtime) -> int:
    """Return how many outputs to hold as floats at once."""
    return padded(max(1, runtime.capabilities.working_set // 2 // inputs))
