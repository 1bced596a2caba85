"""Load a model in 8 or 4 bits. Each matrix is quantized as it is read, so the model is never in memory as floats."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...device.kernels.quantized import int8
from ...device.kernels.quantized.int4 import Int4Matrix, kernel_dtype
from ...device.kernels.quantized.layers import QuantizedLinear, fused_layers
from ...device.kernels.quantized.matrix import STRIP_HEIGHT, QuantizedMatrix
from ...device.kernels.quantized.tiles import TiledMatrix, has_tiled_product
from ...device.kernels.quantized.weight import QuantizedWeight
from ...device.runtime import Runtime
from ...formats.blocks import Blocks
from ...formats.saved_model import SavedModel
from ..backbone import Backbone

log = logging.getLogger(__name__)

QUANTIZATIONS = ("int8", "int4")


def fill_quantized(model: Backbone, saved: SavedModel, runtime: Runtime) -> Backbone:
    """Fill a meta model for generation. Under int4, what has no blocks is in 8 bits, such as most models' head."""
    is_int4 = saved.quantize == "int4"
    if not (kernel_dtype(runtime) if is_int4 else runtime.capabilities.int8_kernel):
        log.warning(
            f"torch has no {4 if is_int4 else 8}-bit kernel for {runtime.device} ({runtime.name}). --quantize will "
            "save memory, but replies will be slower, because each matrix is converted to floats for every token."
        )
    saved = saved.in_4_bits(model.stored_names("matrix")) if is_int4 else replace(saved, blocks={})
    # The embeddings come first. They are the largest tensors, and little else is in memory yet.
    _quantize_parameters(model, "embedding", saved, runtime)
    for names in _layer_groups(model, saved):
        matrix = quantized_matrix(saved, [f"model.{name}.weight" for name in names], runtime)
        biases = [saved.weights.get(f"model.{name}.bias") for name in names]
        sizes = [saved.config.structure.linear_layers[name][0] for name in names]
        layers = fused_layers(matrix, sizes, biases) if names[1:] else [QuantizedLinear(matrix, biases[0])]
        for name, layer in zip(names, layers, strict=True):
            model.decoder.set_submodule(name, layer)
    _quantize_parameters(model, "matrix", saved, runtime)  # Only stacked experts are left.
    return model.fill(saved.weights, runtime.device).requires_grad_(False)


def quantized_matrix(
    saved: SavedModel, names: Sequence[str], runtime: Runtime, training: bool = False
) -> QuantizedMatrix:
    """Return these weights end to end: as their Q4_0 blocks if they have any, and else in 8 bits."""
    parts = [_stored(saved, name) for name in names]
    return _matrix(torch.cat(parts) if parts[1:] else parts[0], runtime, training)


def weight_bytes(model: Backbone) -> int:
    """Return the memory that a model's weights take, whether or not they are quantized."""
    return sum(weight.nbytes for weight in model.tensors())


def _stored(saved: SavedModel, name: str) -> Tensor:
    return saved.blocks[name].data if name in saved.blocks else saved.weights[name]


def _matrix(stored: Tensor, runtime: Runtime, training: bool = False) -> QuantizedMatrix:
    if stored.is_floating_point():
        return int8.quantize(stored, runtime)
    blocks = Blocks("Q4_0", stored)
    if has_tiled_product(runtime):
        return TiledMatrix.pack(blocks.codes, blocks.scales, runtime)
    return Int4Matrix.pack(blocks.codes, blocks.scales, runtime, training)


def _layer_groups(model: Backbone, saved: SavedModel) -> Iterator[list[str]]:
    """Yield the names of the blocks' linear layers, with those that can be fused together."""
    shapes = model.config.structure.linear_layers
    for name in shapes:
        owner, _, kind = name.rpartition(".")
        group = [f"{owner}.{member}" for members in model.fused_layers if kind in members for member in members]
        is_one_type = len({f"model.{member}.weight" in saved.blocks for member in group}) == 1
        if saved.adapter or not is_one_type or any(shapes[member][0] % STRIP_HEIGHT for member in group):
            yield [name]
        elif name == group[0]:
            yield group


def _quantize_parameters(model: Backbone, kind: str, saved: SavedModel, runtime: Runtime) -> None:
    """Put a `QuantizedWeight` in the place of each parameter of this kind. Tied ones stay tied."""
    chosen = {weight: name for name, weight in model.named_parameters() if model.parameter_kind(name) == kind}
    replacements = {weight: _quantized(model, name, saved, runtime) for weight, name in chosen.items()}
    for module in model.modules():
        for attribute, weight in list(module.named_parameters(recurse=False)):
            if weight in replacements:
                delattr(module, attribute)
                setattr(module, attribute, replacements[weight])


def _quantized(model: Backbone, name: str, saved: SavedModel, runtime: Runtime) -> QuantizedWeight:
    parameter = model.get_parameter(name)
    matrices = []
    for stored_name, view in model.named_weights({name: parameter}).items():
        stored = _stored(saved, stored_name)
        matrices += [_matrix(matrix, runtime) for matrix in (stored if view.dim() == 3 else [stored])]
    return QuantizedWeight(matrices if parameter.dim() == 3 else matrices[0], runtime.dtype)
