"""Store LoRA's frozen base model in half precision, or in QLoRA's 4-bit NormalFloat (Dettmers et al. 2023).

A matrix is dequantized just before each product, in the forward and the backward pass. No dequantized copy is kept.
"""

import torch
from torch import Tensor, nn

from ...device.kernels.matmul import dequantized_linear, linear
from ...device.kernels.nf4 import bitsandbytes, dequantize_nf4, quantize_nf4
from ...device.precision import DTYPES, compute_dtype
from ...device.runtime import Runtime
from ...formats.weights import Weights
from ..backbone import Backbone

STORAGES = (*DTYPES, "nf4")


class FrozenLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None, storage: str, runtime: Runtime) -> None:
        super().__init__()
        self.bias = None if bias is None else bias.to(runtime.device, torch.float32, copy=True)
        self.scales: Tensor | None = None  # In 4 bits, each 64 weights have one.
        self._shape, self._dtype = weight.shape, runtime.dtype
        if storage == "nf4":
            bitsandbytes()
            self.stored, self.scales = quantize_nf4(weight.to(runtime.device, runtime.dtype))
        else:
            self.stored = weight.to(runtime.device, DTYPES[storage], copy=True)

    @property
    def weight(self) -> Tensor:
        """The matrix, for a transformers model that reads a layer's weight instead of calling the layer."""
        return self.dequantize(torch.float32)

    def dequantize(self, dtype: torch.dtype) -> Tensor:
        if self.scales is None:
            return self.stored.to(dtype)
        with torch.no_grad(), torch.amp.autocast(self.stored.device.type, enabled=False):
            return (
                dequantize_nf4(self.scales, self.stored, self._shape.numel(), self._dtype).view(self._shape).to(dtype)
            )

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(compute_dtype(x))
        output = linear(x, self.stored) if self.stored.dtype == x.dtype else dequantized_linear(x, self.dequantize)
        return output if self.bias is None else output + self.bias.to(output.dtype)


def fill_frozen(model: Backbone, weights: Weights, runtime: Runtime, storage: str) -> Backbone:
    """Fill a meta model, with its matrices held as `storage`, and its norms and routers in float32.

    Under nf4, embeddings and experts are held in half precision.
    """
    for name in model.config.structure.linear_layers:
        weight = weights[f"model.{name}.weight"]
        bias = weights.get(f"model.{name}.bias")
        model.decoder.set_submodule(name, FrozenLinear(weight, bias, storage, runtime))
    half = torch.float16 if runtime.dtype == torch.float16 else torch.bfloat16
    for name, weight in model.named_parameters():
        if model.parameter_kind(name) in ("matrix", "embedding"):
            weight.data = weight.data.to(DTYPES.get(storage, half))
    return model.fill(weights, runtime.device)
