"""Store LoRA's frozen base model in half precision, in Q4_0's blocks, or in QLoRA's NormalFloat (Dettmers et al. 2023).

A matrix is dequantized just before each product, in the forward and the backward pass. No dequantized copy is kept.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ...device.kernels.matmul import dequantized_linear, linear
from ...device.kernels.quantized.layers import QuantizedLinear
from ...device.kernels.quantized.nf4 import bitsandbytes, dequantize_nf4, quantize_nf4
from ...device.precision import DTYPES, compute_dtype
from ...device.runtime import Runtime
from ...formats.saved_model import SavedModel
from ...formats.weights import Weights
from ..backbone import Backbone
from .filling import quantized_matrix

STORAGES = (*DTYPES, "int4", "nf4")

LayerMaker = Callable[[SavedModel, Runtime, str, str], nn.Module]  # It takes the arguments of `frozen_layer`.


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


def frozen_layer(saved: SavedModel, runtime: Runtime, storage: str, name: str) -> nn.Module:
    weight, bias = f"model.{name}.weight", saved.weights.get(f"model.{name}.bias")
    if storage == "int4":
        return QuantizedLinear(quantized_matrix(saved, [weight], runtime, training=True), bias)
    return FrozenLinear(saved.weights[weight], bias, storage, runtime)


def fill_frozen(
    model: Backbone, weights: Weights, runtime: Runtime, storage: str, make_layer: Callable[[str], nn.Module]
) -> Backbone:
    """Fill a meta model, with a linear layer from `make_layer` for each name, and its norms and routers in float32.

    Embeddings and experts are held as `storage`, or in half precision if that has 4 bits.
    """
    for name in model.config.structure.linear_layers:
        model.decoder.set_submodule(name, make_layer(name))
    half = torch.float16 if runtime.dtype == torch.float16 else torch.bfloat16
    for name, weight in model.named_parameters():
        if model.parameter_kind(name) in ("matrix", "embedding"):
            weight.data = weight.data.to(DTYPES.get(storage, half))
    return model.fill(weights, runtime.device)
