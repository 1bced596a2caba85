"""MiniMind's .pth files. They hold tensors under Qwen3's names and no config, so the shape is read from the tensors."""

import glob
import pickle
import re
from pathlib import Path

import torch
from torch import Tensor

from ..device.choice import HOST
from ..device.errors import UserError
from .adapter_folder import adapter_from_tensors
from .config import ModelConfig
from .lora import Adapter
from .weights import Weights, check_weights

# What the tensors cannot tell, and MiniMind's scripts have no flag for.
ROPE_THETA, CONTEXT, EXPERTS_PER_TOKEN = 1e6, 32768, 1


def find_pth(name: str, save_dir: Path) -> Path | None:
    """A file named outright, or the one that MiniMind would save that stage as, such as full_sft_768.pth."""
    if name.endswith(".pth"):
        return next((path for path in (Path(name).expanduser(), save_dir / name) if path.is_file()), None)
    if Path(name).name != name:
        return None
    candidates = sorted(save_dir.glob(f"{glob.escape(name)}_*.pth"))
    found = [path for path in candidates if re.fullmatch(r"_\d+(_moe)?", path.stem.removeprefix(name))]
    if len(found) > 1:
        raise UserError(f"{name} could be {' or '.join(map(str, found))}. Name the file.")
    return found[0] if found else None


def read_model(path: Path) -> tuple[ModelConfig, Weights]:
    tensors = _read(path)

    def size(name: str, axis: int = 0) -> int:
        if name not in tensors or tensors[name].dim() <= axis:
            hint = " It is an adapter: give it as --lora_weight." if any(".lora." in name for name in tensors) else ""
            raise UserError(f"{path} lacks the tensor {name}, so it is not a MiniMind 3 model.{hint}")
        return tensors[name].size(axis)

    embedding, block = "model.embed_tokens.weight", "model.layers.0"
    vocabulary, head_dim = size(embedding), size(f"{block}.self_attn.q_norm.weight")
    experts = size(f"{block}.mlp.gate.weight") if f"{block}.mlp.gate.weight" in tensors else 0
    config = ModelConfig(
        model_type="qwen3_moe" if experts else "qwen3",
        vocab_size=vocabulary,
        hidden_size=size(embedding, 1),
        num_hidden_layers=len({name.split(".")[2] for name in tensors if name.startswith("model.layers.")}),
        num_attention_heads=size(f"{block}.self_attn.q_proj.weight") // head_dim,
        num_key_value_heads=size(f"{block}.self_attn.k_proj.weight") // head_dim,
        head_dim=head_dim,
        intermediate_size=size(f"{block}.mlp.{'experts.0.' if experts else ''}up_proj.weight"),
        num_experts=experts,
        num_experts_per_tok=EXPERTS_PER_TOKEN if experts else 0,
        max_position_embeddings=CONTEXT,
        rope_theta=ROPE_THETA,
        tie_word_embeddings=torch.equal(tensors.get("lm_head.weight", tensors[embedding]), tensors[embedding]),
    )
    return config, check_weights(config, tensors, path)


def read_lora(path: Path, config: ModelConfig) -> Adapter:
    """MiniMind adds B A unscaled."""
    tensors = {f"base_model.model.{name}".replace(".lora.", ".lora_"): tensor for name, tensor in _read(path).items()}
    rank = next((len(tensor) for name, tensor in tensors.items() if ".lora_A." in name and tensor.dim() == 2), 1)
    return adapter_from_tensors(tensors, rank, rank, 0, config, path)


def _read(path: Path) -> dict[str, Tensor]:
    try:
        stored = torch.load(path, map_location=HOST, weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError):
        raise UserError(f"{path} is damaged, or holds objects other than tensors, which are never loaded.") from None
    if isinstance(stored, dict) and isinstance(stored.get("model"), dict):  # A file made for resuming.
        stored = stored["model"]
    if not isinstance(stored, dict) or not all(isinstance(k, str) and isinstance(v, Tensor) for k, v in stored.items()):
        raise UserError(f"{path} does not hold tensors by name, as MiniMind's files do.")
    return {re.sub(r"^(module\.|_orig_mod\.)+", "", name): tensor for name, tensor in stored.items()}
