"""Load a model in 8 bits. Each matrix is quantized as it is read, so the model is never in memory as floats."""

import logging
from collections.abc import Iterable, Iterator

from torch import Tensor

from ...device.kernels.int8 import quantize
from ...device.runtime import Runtime
from ..backbone import Backbone
from ..hf.config import Config, HfConfig
from ..io.weights import Weights, materialize, meta_model, to_hf_weights
from ..linear import Linear
from .linear import quantize_layers
from .weight import Int8Weight

log = logging.getLogger(__name__)

QUANTIZATIONS = ("int8",)
FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))  # In Kindling's own transformer.


def build_int8(config: Config, weights: Weights, runtime: Runtime) -> Backbone:
    """Return the model with its embeddings, head, linear layers and experts in 8 bits. It cannot be trained."""
    if not runtime.capabilities.int8_kernel:
        log.warning(
            f"torch has no 8-bit kernel for {runtime.device} ({runtime.name}). --quantize int8 will save memory, "
            "but replies will be slower, because each matrix is converted to floats for every token."
        )
    model = meta_model(config, runtime.dtype)
    # The embeddings come first. They are the largest tensors, and little else is in memory yet.
    _quantize_parameters(model, "embedding", weights, runtime)
    for names in _layer_groups(model):
        matrices = [weights[f"model.{name}.weight"] for name in names]
        biases = [weights.get(f"model.{name}.bias") for name in names]
        for name, layer in zip(names, quantize_layers(matrices, biases, runtime), strict=True):
            model.decoder.set_submodule(name, layer)
    _quantize_parameters(model, "matrix", weights, runtime)  # Only stacked experts are left.
    return materialize(model, weights, runtime.device).requires_grad_(False)


def weight_bytes(model: Backbone) -> int:
    """Return the memory that a model's weights take, whether or not they are quantized."""
    attributes = (value for module in model.modules() for value in vars(module).values())
    quantized = {value for value in attributes if isinstance(value, Int8Weight)}
    return sum(weight.nbytes for weight in quantized) + sum(weight.nbytes for weight in model.parameters())


def _layer_groups(model: Backbone) -> Iterator[list[str]]:
    """Yield the names of the blocks' linear layers, with those that can be fused together."""
    groups = () if isinstance(model.config, HfConfig) else FUSED
    for name in [name for name, module in model.decoder.named_modules() if isinstance(module, Linear)]:
        owner, _, kind = name.rpartition(".")
        group = next((group for group in groups if kind in group), (kind,))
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
    matrices: Iterable[Tensor]
    if isinstance(model.config, HfConfig):
        matrices = weights[name] if parameter.dim() == 3 else [weights[name]]
    else:
        matrices = (weights[stored] for stored in to_hf_weights({name: parameter}))
    quantized = [quantize(matrix, runtime) for matrix in matrices]
    return Int8Weight(quantized if parameter.dim() == 3 else quantized[0], runtime.dtype)
