"""Load a model in 8 bits. Each matrix is quantized as it is read, so the model is never in memory as floats."""

import logging
from collections.abc import Iterator

from ...device.kernels.int8 import quantize
from ...device.kernels.int8_linear import quantize_layers
from ...device.kernels.int8_weight import Int8Weight
from ...device.runtime import Runtime
from ...formats.weights import Weights
from ..backbone import Backbone

log = logging.getLogger(__name__)

QUANTIZATIONS = ("int8",)


def fill_int8(model: Backbone, weights: Weights, runtime: Runtime) -> Backbone:
    """Fill a meta model, with its embeddings, head, linear layers and experts in 8 bits. It cannot be trained."""
    if not runtime.capabilities.int8_kernel:
        log.warning(
            f"torch has no 8-bit kernel for {runtime.device} ({runtime.name}). --quantize int8 will save memory, "
            "but replies will be slower, because each matrix is converted to floats for every token."
        )
    # The embeddings come first. They are the largest tensors, and little else is in memory yet.
    _quantize_parameters(model, "embedding", weights, runtime)
    for names in _layer_groups(model):
        matrices = [weights[f"model.{name}.weight"] for name in names]
        biases = [weights.get(f"model.{name}.bias") for name in names]
        for name, layer in zip(names, quantize_layers(matrices, biases, runtime), strict=True):
            model.decoder.set_submodule(name, layer)
    _quantize_parameters(model, "matrix", weights, runtime)  # Only stacked experts are left.
    return model.fill(weights, runtime.device).requires_grad_(False)


def weight_bytes(model: Backbone) -> int:
    """Return the memory that a model's weights take, whether or not they are quantized."""
    return sum(weight.nbytes for weight in model.tensors())


def _layer_groups(model: Backbone) -> Iterator[list[str]]:
    """Yield the names of the blocks' linear layers, with those that can be fused together."""
    for name in model.config.structure.linear_layers:
        owner, _, kind = name.rpartition(".")
        group = next((group for group in model.fused_layers if kind in group), (kind,))
        if kind == group[0]:
            yield [f"{owner}.{member}" for member in group]


def _quantize_parameters(model: Backbone, kind: str, weights: Weights, runtime: Runtime) -> None:
    """Put an `Int8Weight` in the place of each parameter of this kind. Tied ones stay tied."""
    chosen = {weight: name for name, weight in model.named_parameters() if model.parameter_kind(name) == kind}
    replacements = {weight: _quantized(model, name, weights, runtime) for weight, name in chosen.items()}
    for module in model.modules():
        for attribute, weight in list(module.named_parameters(recurse=False)):
            if weight in replacements:
                delattr(module, attribute)
                setattr(module, attribute, replacements[weight])


def _quantized(model: Backbone, name: str, weights: Weights, runtime: Runtime) -> Int8Weight:
    parameter = model.get_parameter(name)
    stored = (weights[stored_name] for stored_name in model.named_weights({name: parameter}))
    matrices = (matrix for tensor in stored for matrix in (tensor if tensor.dim() == 3 else [tensor]))
    quantized = [quantize(matrix, runtime) for matrix in matrices]
    return Int8Weight(quantized if parameter.dim() == 3 else quantized[0], runtime.dtype)
