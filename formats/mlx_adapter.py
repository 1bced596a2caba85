"""Read the LoRA adapters that `mlx_lm.lora` writes. They hold PEFT's matrices, transposed and under other names."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from ..base.errors import UserError
from ..base.files import read_json
from .adapter import Adapter
from .adapter_folder import ADAPTER_CONFIG, adapter_from_tensors, matrix_names
from .config import Config
from .quantized.mlx_layout import FUSED, GATE, UP, transformers_name
from .weights import read_tensors

ADAPTER_WEIGHTS = "adapters.safetensors"
FUSE_REMEDY = "Merge it with `mlx_lm.fuse`, and load the folder that it writes."

Matrices = dict[str, tuple[Tensor, Tensor]]  # By layer: A [rank, inputs] and B [outputs, rank].


def is_mlx_adapter(folder: Path) -> bool:
    fields = read_json(folder / ADAPTER_CONFIG)
    return "peft_type" not in fields and bool(fields.keys() & {"lora_parameters", "fine_tune_type"})


def read_adapter(folder: Path, config: Config) -> Adapter:
    """Read the adapter, and check its tensors against the base model's `config`."""
    fields = read_json(folder / ADAPTER_CONFIG)
    if (kind := fields.get("fine_tune_type", "lora")) != "lora":
        raise UserError(f"{folder}: fine_tune_type is {kind!r}, but only plain LoRA is supported. {FUSE_REMEDY}")
    options = fields.get("lora_parameters")
    if not isinstance(options, dict) or not isinstance(options.get("scale"), int | float):
        raise UserError(f"{folder / ADAPTER_CONFIG} gives no scale in lora_parameters. Copy or download it again.")
    matrices = _fuse_gate_and_up(_read_matrices(folder, config.model_type))
    rank = max((len(a) for a, _ in matrices.values()), default=1)
    tensors: dict[str, Tensor] = {}
    for layer, (a, b) in matrices.items():  # Zeros bring every layer to the same rank, and change no product.
        pair = F.pad(a, (0, 0, 0, rank - len(a))).contiguous(), F.pad(b, (0, rank - len(a))).contiguous()
        tensors.update(zip(matrix_names(layer), pair, strict=True))
    return adapter_from_tensors(tensors, rank, options["scale"] * rank, options.get("dropout") or 0, config, folder)


def _read_matrices(folder: Path, family: str) -> Matrices:
    tensors = read_tensors(folder / ADAPTER_WEIGHTS)
    matrices = {}
    for name, tensor in tensors.items():
        layer = name.rpartition(".")[0]
        a, b = tensors.get(f"{layer}.lora_a"), tensors.get(f"{layer}.lora_b")
        if a is None or b is None or tensor.dim() != 2 or layer.endswith(("embed_tokens", "lm_head", "mlp.gate")):
            raise UserError(
                f"{folder} trains {name}, but Kindling adapts only the blocks' linear layers. {FUSE_REMEDY}"
            )
        # Of a multimodal checkpoint, only the text model is loaded.
        matrices[transformers_name(layer.removeprefix("language_model."), family)] = (a.T, b.T)
    return matrices


def _fuse_gate_and_up(matrices: Matrices) -> Matrices:
    """Where mlx-lm splits one of transformers' layers in two, join their adapters into one of twice the rank."""
    fused = dict(matrices)
    for gate in [layer for layer in matrices if layer.endswith(GATE) and layer.replace(GATE, UP) in matrices]:
        gate_a, gate_b = fused.pop(gate)
        up_a, up_b = fused.pop(gate.replace(GATE, UP))
        fused[gate.replace(GATE, FUSED)] = (torch.cat([gate_a, up_a]), torch.block_diag(gate_b, up_b))
    return fused
