"""A `Transformer`'s weights to and from safetensors files, under transformers' names and checked key by key."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from ..device.errors import UserError
from .config import ModelConfig
from .storage import read_json, read_tensors
from .transformer import Transformer

WEIGHTS_FILE = "model.safetensors"


def stock_weights(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Views of a state dict as transformers stores it: under `model.`, and with one matrix for each expert."""
    stock: dict[str, Tensor] = {}
    for name, tensor in state.items():
        if tensor.dim() == 3:
            layer, _, projection = name.rpartition(".")
            stock |= {f"model.{layer}.experts.{index}.{projection}.weight": part for index, part in enumerate(tensor)}
        else:
            stock[name if name.startswith("lm_head") else f"model.{name}".replace("router", "gate.weight")] = tensor
    return stock


def read_weights(folder: Path) -> dict[str, Tensor]:
    index = folder / f"{WEIGHTS_FILE}.index.json"
    if (folder / WEIGHTS_FILE).is_file():
        return read_tensors(folder / WEIGHTS_FILE)
    if not index.is_file():
        raise UserError(f"{folder} has no {WEIGHTS_FILE}. Pickled weights are not read: save them as safetensors.")
    shards = sorted({Path(name).name for name in read_json(index).get("weight_map", {}).values()})
    return {name: tensor for shard in shards for name, tensor in read_tensors(folder / shard).items()}


def check_weights(config: ModelConfig, stored: Mapping[str, Tensor], source: object) -> dict[str, Tensor]:
    """The tensors that `config` calls for, in the model's order. Any missing, extra or misshapen one is refused."""
    with torch.device("meta"):
        expected = stock_weights(Transformer(config).state_dict())
    # Older checkpoints hold RoPE's table, which follows from the config, and a tied head a second time.
    stored = {name: tensor for name, tensor in stored.items() if not name.endswith("rotary_emb.inv_freq")}
    if config.tie_word_embeddings and "lm_head.weight" in stored:
        head = stored.pop("lm_head.weight")
        if not torch.equal(stored.setdefault("model.embed_tokens.weight", head), head):
            raise UserError(f"{source}: tie_word_embeddings is set, but lm_head.weight differs from the embedding.")
    for problem, names in (
        ("lacks", expected.keys() - stored.keys()),
        ("has an unexpected", stored.keys() - expected.keys()),
    ):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise UserError(f"{source} {problem} tensor {min(names)}{more}, so its weights do not match its config.")
    for name, wanted in expected.items():
        if stored[name].shape != wanted.shape or not stored[name].is_floating_point():
            found = f"{stored[name].dtype} {list(stored[name].shape)}"
            raise UserError(f"{source}: {name} is {found}, but its config calls for floats {list(wanted.shape)}.")
    return {name: stored[name] for name in expected}


def build_model(
    config: ModelConfig, weights: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype
) -> Transformer:
    """A model holding a copy of checked weights."""
    with torch.device("meta"):
        model = Transformer(config)
    state = {name: torch.empty_like(blank, device=device, dtype=dtype) for name, blank in model.state_dict().items()}
    for name, target in stock_weights(state).items():
        target.copy_(weights[name])
    model.load_state_dict(state, assign=True)
    return model.to(device)
