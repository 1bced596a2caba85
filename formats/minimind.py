"""Read MiniMind's .pth files. They have Qwen3's tensor names and no config, so the config is inferred from shapes."""

import glob
import logging
import pickle
import re
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ..base.errors import UserError
from ..device.choice import HOST
from ..text.tokenizer import Tokenizer
from .adapter import Adapter, BaseModelRef
from .adapter_folder import PEFT_PREFIX, adapter_from_tensors
from .config import Config, ModelConfig
from .lineage import Lineage
from .saved_model import SavedModel
from .weights import EMBEDDING, LM_HEAD, Weights

log = logging.getLogger(__name__)

# These cannot be inferred from the tensors, and MiniMind's scripts have no flags to change them.
ROPE_THETA = 1e6
MAX_POSITIONS = 32768
EXPERTS_PER_TOKEN = 1


def find_pth(name: str, save_dir: Path) -> Path | None:
    """Find a .pth file by its path, or by the stage name that MiniMind gives it: full_sft_768.pth for full_sft."""
    if name.endswith(".pth"):
        return next((path for path in (Path(name).expanduser(), save_dir / name) if path.is_file()), None)
    if Path(name).name != name:
        return None
    candidates = sorted(save_dir.glob(f"{glob.escape(name)}_*.pth"))
    found = [path for path in candidates if re.fullmatch(r"_\d+(_moe)?", path.stem.removeprefix(name))]
    if len(found) > 1:
        raise UserError(f"{name} could be {' or '.join(map(str, found))}. Give the full file name.")
    return found[0] if found else None


def open_pth(path: Path, tokenizer: Tokenizer | None) -> SavedModel:
    """Open and check a model's file. Without a `tokenizer`, the one in MiniMind's checkout is used."""
    tensors = _read_state_dict(path)
    config = _infer_config(tensors, path)
    weights = config.from_checkpoint(tensors, path)
    if tokenizer is None:
        default_folder = path.resolve().parent.parent / "model"
        if not (default_folder / "tokenizer.json").is_file():
            raise UserError(f"{path} holds no tokenizer. Add --tokenizer DIR, which in MiniMind's checkout is model/.")
        log.info(f"{path} holds no tokenizer, so the one in {default_folder} is used.")
        tokenizer = Tokenizer.load(default_folder)
    # MiniMind's scripts put BOS and EOS around each document, though its files do not say so. Its <|endoftext|> is
    # only padding, which the model was never trained on.
    if tokenizer.role_id("bos") is not None:
        roles = tokenizer.roles
        around = {"document_start_token": roles["bos_token"], "document_end_token": roles["eos_token"]}
        tokenizer = replace(tokenizer, roles=roles | around)
    lineage = Lineage(origin=path.name, chats=bool(tokenizer.template) and not path.name.startswith("pretrain"))
    return SavedModel(path, config, weights, tokenizer, lineage, BaseModelRef(str(path.resolve())))


def _infer_config(tensors: Weights, path: Path) -> ModelConfig:
    def size(name: str, axis: int = 0) -> int:
        if name not in tensors or tensors[name].dim() <= axis:
            is_adapter = any(".lora." in key for key in tensors)
            hint = " It is an adapter: give it as --lora_weight." if is_adapter else ""
            raise UserError(f"{path} lacks the tensor {name}, so it is not a MiniMind 3 model.{hint}")
        return tensors[name].size(axis)

    block = "model.layers.0"
    vocab_size = size(EMBEDDING)
    head_dim = size(f"{block}.self_attn.q_norm.weight")
    experts = size(f"{block}.mlp.gate.weight") if f"{block}.mlp.gate.weight" in tensors else 0
    mlp = f"{block}.mlp.experts.0" if experts else f"{block}.mlp"
    return ModelConfig(
        model_type="qwen3_moe" if experts else "qwen3",
        vocab_size=vocab_size,
        hidden_size=size(EMBEDDING, 1),
        num_hidden_layers=len({name.split(".")[2] for name in tensors if name.startswith("model.layers.")}),
        num_attention_heads=size(f"{block}.self_attn.q_proj.weight") // head_dim,
        num_key_value_heads=size(f"{block}.self_attn.k_proj.weight") // head_dim,
        head_dim=head_dim,
        intermediate_size=size(f"{mlp}.up_proj.weight"),
        num_experts=experts,
        num_experts_per_tok=EXPERTS_PER_TOKEN if experts else 0,
        max_position_embeddings=MAX_POSITIONS,
        rope_theta=ROPE_THETA,
        tie_word_embeddings=torch.equal(tensors.get(LM_HEAD, tensors[EMBEDDING]), tensors[EMBEDDING]),
    )


def read_lora(path: Path, config: Config) -> Adapter:
    """Read a MiniMind adapter. MiniMind adds B @ A without scaling, so alpha equals the rank."""
    stored = _read_state_dict(path)
    tensors = {(PEFT_PREFIX + name).replace(".lora.", ".lora_"): tensor for name, tensor in stored.items()}
    rank = next((len(tensor) for name, tensor in tensors.items() if ".lora_A." in name and tensor.dim() == 2), 1)
    return adapter_from_tensors(tensors, rank, alpha=rank, dropout=0, config=config, source=path)


def _read_state_dict(path: Path) -> dict[str, Tensor]:
    try:
        stored = torch.load(path, map_location=HOST, weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError):
        raise UserError(f"{path} is damaged, or holds objects other than tensors, which are never loaded.") from None
    if isinstance(stored, dict) and isinstance(stored.get("model"), dict):  # This is a training checkpoint.
        stored = stored["model"]
    if not isinstance(stored, dict) or not all(isinstance(k, str) and isinstance(v, Tensor) for k, v in stored.items()):
        raise UserError(f"{path} does not hold a state dict, as MiniMind's files do.")
    # DistributedDataParallel and torch.compile each add a prefix to the names.
    return {re.sub(r"^(module\.|_orig_mod\.)+", "", name): tensor for name, tensor in stored.items()}
