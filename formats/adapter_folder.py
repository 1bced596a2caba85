"""Read and write LoRA adapters in PEFT's folder format, with a record of the base model that each belongs to."""

import math
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..base.errors import UserError
from ..base.files import read_json, write_json
from .adapter import Adapter, BaseModelRef
from .config import Config, Task
from .weights import Weights, check_tensors, read_tensors, write_tensors

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
BASE_FILE = "base_model.json"  # Kindling's own keys go here, because PEFT warns about unknown keys in its config.

PEFT_PREFIX = "base_model.model."
MULTIMODAL_PATHS = ("model.language_model", "language_model.model")  # Where such models have had their decoders.
PEFT_TASK_TYPES: dict[Task, str] = {"text": "CAUSAL_LM", "reward": "SEQ_CLS", "steps": "TOKEN_CLS"}
# These PEFT options change what an adapter computes, and so do those that begin with `use_`.
UNSUPPORTED_OPTIONS = (
    "rank_pattern",
    "alpha_pattern",
    "lora_bias",
    "target_parameters",
    "trainable_token_indices",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
)
# The other initializations, such as PiSSA, also change the base model's weights.
SUPPORTED_INITS = (True, False, "gaussian", "eva", "orthogonal")


def write_adapter(folder: Path, adapter: Adapter, base: BaseModelRef, config: Config, to_share: bool = False) -> None:
    """Write a PEFT folder. adapter_config.json comes last, so a folder that has one is complete.

    A folder `to_share` names a local base by its last part alone, since a path tells about the user's machine.
    """
    relative_path = _relative_path(base, folder)
    if to_share and Path(base.name).is_absolute():
        base = replace(base, name=Path(base.name).name)
        if relative_path != f"../{base.name}":
            relative_path = None
    tensors = {PEFT_PREFIX + name: weight for name, weight in adapter.head.items()}
    for layer, pair in adapter.matrices.items():
        tensors.update(zip(matrix_names(f"{config.structure.peft_prefix}.{layer}"), pair, strict=True))
    write_tensors(folder / ADAPTER_WEIGHTS, {name: tensor.detach() for name, tensor in tensors.items()})
    rounding = {"in_4_bits": True} if base.in_4_bits else {}
    write_json(folder / BASE_FILE, {"relative_path": relative_path, "fingerprint": base.fingerprint} | rounding)
    write_json(
        folder / ADAPTER_CONFIG,
        {
            "peft_type": "LORA",
            "task_type": PEFT_TASK_TYPES[config.task],
            "modules_to_save": ["score"] if adapter.head else None,
            "base_model_name_or_path": base.name,
            "revision": base.revision,
            "r": adapter.rank,
            "lora_alpha": int(adapter.alpha) if adapter.alpha % 1 == 0 else adapter.alpha,
            "lora_dropout": adapter.dropout,
            "target_modules": _target_modules(adapter, config),
            **({"fan_in_fan_out": True} if config.structure.stores_transposed else {}),
            "bias": "none",
            "inference_mode": True,
        },
    )


def read_base(folder: Path) -> BaseModelRef:
    """Return the adapter's base model. One that was moved or copied along with the adapter is found where it is now."""
    fields = read_json(folder / ADAPTER_CONFIG)
    recorded = read_json(folder / BASE_FILE) if (folder / BASE_FILE).is_file() else {}
    name = str(fields.get("base_model_name_or_path") or fields.get("model") or "")
    # mlx-lm records the `model` as it was typed, usually in the folder that holds the adapter.
    relative_path = Path("..", name) if fields.get("model") else recorded.get("relative_path")
    if relative_path and (nearby := (folder / relative_path).resolve()).exists():
        name = str(nearby)
    return BaseModelRef(name, fields.get("revision"), recorded.get("fingerprint"), "in_4_bits" in recorded)


def read_adapter(folder: Path, config: Config) -> Adapter:
    """Read a PEFT folder, and check its tensors against the base model's `config`."""
    fields = read_json(folder / ADAPTER_CONFIG)
    if option := _unsupported_option(fields):
        raise UserError(
            f"{folder}: {option} is {fields.get(option)!r}, but only plain LoRA is supported. Merge it with PEFT first."
        )
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise UserError(f"{folder} has no {ADAPTER_WEIGHTS}. Pickled weights are not read: save them as safetensors.")
    rank = fields["r"]
    alpha = fields["lora_alpha"]
    if fields.get("use_rslora"):
        alpha *= math.sqrt(rank)  # rsLoRA scales by alpha / sqrt(rank), and plain LoRA by alpha / rank.

    tensors = read_tensors(folder / ADAPTER_WEIGHTS)
    expected_head = replace(config, task=read_task(folder)).zero_score_head()
    head = {name: tensors.pop(PEFT_PREFIX + name) for name in expected_head if PEFT_PREFIX + name in tensors}
    check_tensors(expected_head, head, folder, "its task_type")
    adapter = adapter_from_tensors(tensors, rank, alpha, fields.get("lora_dropout") or 0, config, folder)
    return replace(adapter, head=head)


def read_task(folder: Path) -> Task:
    """Return the task that the adapter was trained for. One that names none is for text generation."""
    task_type = read_json(folder / ADAPTER_CONFIG).get("task_type")
    return next((task for task, name in PEFT_TASK_TYPES.items() if name == task_type), "text")


def adapter_from_tensors(
    tensors: Weights, rank: int, alpha: float, dropout: float, config: Config, source: Path
) -> Adapter:
    """Build an adapter from tensors that have PEFT's names, checking each against the layer that it adapts."""
    paths = (config.structure.peft_prefix, *MULTIMODAL_PATHS, "model")
    decoder = next((path for path in paths if any(f"{PEFT_PREFIX}{path}." in name for name in tensors)), paths[0])
    names_of = {}
    expected: dict[str, torch.Tensor] = {}
    for layer, (outputs, inputs) in config.structure.linear_layers.items():
        a, b = matrix_names(f"{decoder}.{layer}")
        if a in tensors or b in tensors:
            names_of[layer] = a, b
            expected |= {a: torch.empty(rank, inputs, device="meta"), b: torch.empty(outputs, rank, device="meta")}
    for name in tensors:
        module = re.sub(r"\.lora_.*|(\.base_layer)?(\.weight)?$", "", name.removeprefix(PEFT_PREFIX))
        in_blocks = any(map(str.isdigit, module.split("."))) and (module.startswith(f"{decoder}.") or not expected)
        if not in_blocks:
            raise UserError(
                f"{source} trains {module}, but Kindling adapts only the blocks' linear layers. "
                "Merge it with PEFT's merge_and_unload() first."
            )
    check_tensors(expected, tensors, source, "this base model")
    if not expected:
        raise UserError(f"{source} has no LoRA matrices. Copy or download it again.")
    return Adapter(rank, alpha, dropout, {layer: (tensors[a], tensors[b]) for layer, (a, b) in names_of.items()})


def matrix_names(layer: str) -> tuple[str, str]:
    """Return PEFT's names for the matrices A and B of a layer, such as model.layers.0.self_attn.q_proj."""
    return f"{PEFT_PREFIX}{layer}.lora_A.weight", f"{PEFT_PREFIX}{layer}.lora_B.weight"


def _relative_path(base: BaseModelRef, folder: Path) -> str | None:
    """Return the path from the adapter's folder to a local base model, or None if there is none."""
    if not Path(base.name).is_absolute():
        return None
    try:
        return Path(os.path.relpath(base.name, folder.resolve())).as_posix()
    except ValueError:  # On Windows, no relative path leads to another drive.
        return None


def _target_modules(adapter: Adapter, config: Config) -> list[str]:
    """Return short names, such as q_proj, if every block is adapted alike, and full layer names otherwise."""
    short_names = {name.rpartition(".")[2] for name in adapter.matrices}
    structure = config.structure
    matched_layers = {name for name in structure.linear_layers if name.rpartition(".")[2] in short_names}
    if matched_layers == set(adapter.matrices) and structure.has_distinct_names:
        return sorted(short_names)
    return [f"{structure.peft_prefix}.{name}" for name in adapter.matrices]


def _unsupported_option(fields: dict[str, Any]) -> str | None:
    """Return the first field of adapter_config.json that asks for something other than plain LoRA."""
    is_unsupported = {
        "peft_type": fields.get("peft_type") != "LORA",
        "r": not isinstance(fields.get("r"), int) or fields["r"] < 1,
        "lora_alpha": not isinstance(fields.get("lora_alpha"), int | float),
        "bias": fields.get("bias", "none") != "none",
        "task_type": fields.get("task_type") not in (None, *PEFT_TASK_TYPES.values()),
        "modules_to_save": bool(set(fields.get("modules_to_save") or ()) - {"score", "classifier"}),
        "init_lora_weights": fields.get("init_lora_weights", True) not in SUPPORTED_INITS,
    }
    for name, value in fields.items():
        if name in UNSUPPORTED_OPTIONS or (name.startswith("use_") and name != "use_rslora"):
            is_unsupported[name] = bool(value)
    return next((name for name in is_unsupported if is_unsupported[name]), None)
