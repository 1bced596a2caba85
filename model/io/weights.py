"""Read, check and write a model's weights as safetensors files with transformers' tensor names."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from ...device.errors import UserError
from ..backbone import Backbone, score_head
from ..hf.config import Config, HfConfig
from ..transformer import Transformer
from .storage import open_tensors, read_json, write_json, write_tensors

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
SHARD_BYTES = 600_000_000

EMBEDDING = "model.embed_tokens.weight"
LM_HEAD = "lm_head.weight"

Weights = Mapping[str, Tensor]  # The keys are transformers' tensor names.


class LazyWeights(Mapping[str, Tensor]):
    """A mapping that makes each tensor on demand and keeps none, so iterating takes only one tensor's memory."""

    def __init__(self, names: Iterable[str], get_tensor: Callable[[str], Tensor]) -> None:
        self._names = dict.fromkeys(names)
        self._get_tensor = get_tensor

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        return self._get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def to_hf_weights(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return views of a state dict as transformers stores it: prefixed with `model.`, and one matrix per expert."""
    weights: dict[str, Tensor] = {}
    for name, tensor in state.items():
        if tensor.dim() == 3:  # [experts, out_features, in_features]
            layer, _, projection = name.rpartition(".")
            for index, matrix in enumerate(tensor):
                weights[f"model.{layer}.experts.{index}.{projection}.weight"] = matrix
        elif name.startswith(("lm_head", "score")):
            weights[name] = tensor
        else:
            weights[f"model.{name}".replace("router", "gate.weight")] = tensor
    return weights


def stored_weights(config: Config, weights: Weights) -> Weights:
    """Return the weights in the layout of a checkpoint. For Kindling's transformer, they are in it already."""
    if not isinstance(config, HfConfig):
        return weights
    from ..hf.weights import to_checkpoint

    return to_checkpoint(config, weights)


def meta_model(config: Config, dtype: torch.dtype = torch.float32) -> Backbone:
    """Return a model on the meta device, whose parameters have shapes but take no memory."""
    if isinstance(config, HfConfig):
        from ..hf.backbone import HfBackbone

        return HfBackbone(config, dtype)
    with torch.device("meta"):
        model = Transformer(config)
    for weight in model.parameters():  # `model.to(dtype)` would round RoPE's frequencies too.
        weight.data = weight.data.to(dtype)
    return model


def head_name(config: Config) -> str:
    """Return the name of a language model's output matrix among its weights. A tied one is the embedding."""
    if not isinstance(config, HfConfig):
        return EMBEDDING if config.tie_word_embeddings else LM_HEAD
    model = meta_model(config)
    return next(name for name, weight in model.named_parameters() if weight is model.head)


def zero_score_head(config: Config) -> Weights:
    """Return a classifier head of zeros, which scores all inputs alike. For a language model, return no tensors."""
    with torch.device("meta"):
        head = score_head(config)
    if head is None:
        return {}
    return {name: torch.zeros(weight.shape) for name, weight in head.named_parameters("score")}


def read_weights(folder: Path) -> Weights:
    """Open the folder's weights, sharded or not. Each tensor is read when it is asked for."""
    if (folder / WEIGHTS_FILE).is_file():
        shards = [folder / WEIGHTS_FILE]
    elif (folder / INDEX_FILE).is_file():
        weight_map = read_json(folder / INDEX_FILE).get("weight_map", {})
        shards = sorted({folder / Path(file).name for file in weight_map.values()})
    else:
        raise UserError(f"{folder} has no {WEIGHTS_FILE}. Pickled weights are not read: save them as safetensors.")
    shard_of = {name: shard for shard in shards for name in open_tensors(shard).keys()}  # noqa: SIM118  Not a dict.
    return LazyWeights(shard_of, lambda name: open_tensors(shard_of[name]).get_tensor(name))


def write_weights(folder: Path, weights: Weights, dtype: torch.dtype) -> None:
    """Write the weights in `dtype`, one shard at a time, so that a large model is never entirely in memory."""
    sizes = {name: weights[name].numel() * dtype.itemsize for name in weights}
    shards = _split_into_shards(sizes)
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, start=1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else WEIGHTS_FILE
        write_tensors(folder / file, {name: cast_checked(weights[name], dtype, name) for name in names})
        weight_map |= dict.fromkeys(names, file)
    if len(shards) > 1:
        write_json(folder / INDEX_FILE, {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map})


def _split_into_shards(sizes: dict[str, int]) -> list[list[str]]:
    """Group the names, in order, into shards of at most SHARD_BYTES. A larger tensor gets a shard to itself."""
    shards: list[list[str]] = [[]]
    shard_bytes = 0
    for name, size in sizes.items():
        if shards[-1] and shard_bytes + size > SHARD_BYTES:
            shards.append([])
            shard_bytes = 0
        shards[-1].append(name)
        shard_bytes += size
    return shards


def cast_checked(tensor: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Return the tensor in `dtype`. Raise `UserError` if a value overflows or is NaN."""
    if not tensor.is_floating_point():
        return tensor
    result = tensor.to(dtype).contiguous()
    if not all(extreme.isfinite() for extreme in result.aminmax()):
        raise UserError(f"{name} holds values that are not finite in {dtype}. Choose a wider type, such as bf16.")
    return result


def check_weights(config: Config, stored: Weights, source: object) -> Weights:
    """Return the tensors that `config` needs, in the model's order. Raise `UserError` if `stored` does not match."""
    if isinstance(config, HfConfig):
        from ..hf.weights import from_checkpoint

        return from_checkpoint(config, stored, source)
    expected = to_hf_weights(meta_model(config).state_dict())
    # Older checkpoints also store RoPE's frequencies, which follow from the config.
    stored_names = {name: name for name in stored if not name.endswith("rotary_emb.inv_freq")}
    # Tied weights may be stored as the embedding, as the head, or as both.
    if config.tie_word_embeddings and LM_HEAD in stored_names:
        del stored_names[LM_HEAD]
        if EMBEDDING not in stored_names:
            stored_names[EMBEDDING] = LM_HEAD
        elif not torch.equal(stored[EMBEDDING], stored[LM_HEAD]):
            raise UserError(f"{source}: tie_word_embeddings is set, but {LM_HEAD} differs from the embedding.")

    def get_tensor(name: str) -> Tensor:
        return stored[stored_names[name]]

    check_tensors(expected, LazyWeights(stored_names, get_tensor), source, "its config")
    return LazyWeights(expected, get_tensor)


def check_tensors(expected: Weights, found: Weights, source: object, expected_by: str) -> None:
    """Raise `UserError` if a tensor is missing, is unexpected, has the wrong shape or is not floating-point.

    The message names `source` as the file at fault, and `expected_by` as what it does not match.
    """
    missing = set(expected) - set(found)
    unexpected = set(found) - set(expected)
    for problem, names in (("lacks the", missing), ("has an unexpected", unexpected)):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise UserError(f"{source} {problem} tensor {min(names)}{more}, so it does not match {expected_by}.")
    for name, expected_tensor in expected.items():
        tensor = found[name]
        if tensor.shape != expected_tensor.shape or tensor.is_floating_point() != expected_tensor.is_floating_point():
            raise UserError(
                f"{source}: {name} is {tensor.dtype} {list(tensor.shape)}, "
                f"but {expected_by} calls for floats {list(expected_tensor.shape)}."
            )


def materialize(model: Backbone, weights: Weights, device: torch.device) -> Backbone:
    """Allocate a meta model's parameters on `device` and copy `weights` into them. Each keeps its own dtype."""
    if not isinstance(model, Transformer):
        from ..hf.weights import copy_weights

        return copy_weights(model, weights, device)
    state = {name: torch.empty_like(tensor, device=device) for name, tensor in model.state_dict().items()}
    for name, target in to_hf_weights(state).items():
        target.copy_(weights[name])
    model.load_state_dict(state, assign=True)
    return model.to(device)


def build_model(config: Config, weights: Weights, device: torch.device, dtype: torch.dtype) -> Backbone:
    return materialize(meta_model(config, dtype), weights, device)
