"""Open a GGUF file as a saved model. Its tensors are dequantized one at a time, when they are asked for."""

from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from pathlib import Path

import torch
from torch import Tensor

from ...base.errors import UserError
from ...text.tokenizer import Tokenizer
from ..adapter import BaseModelRef
from ..blocks import Blocks
from ..config import Config
from ..config_json import config_from_json
from ..lineage import LATER_FIELDS, LINEAGE_PREFIX, Lineage
from ..saved_model import SavedModel
from ..weights import LazyWeights, Weights
from .container import GgufFile
from .family import EXPERT, Family, Fields, Metadata, layout_of
from .support import BY_ARCHITECTURE
from .vocabulary import read_tokenizer

CHATS_KEY = "kindling.chats"  # Older exports have this. It is false if a model with a template cannot chat.
USE_FOLDER = "Use the transformers folder that it was made from."


def open_gguf(path: Path, hub_file: str | None = None) -> SavedModel:
    """Open and check a GGUF file. Give `hub_file`, as owner/name/file.gguf, if it is a download from the Hub."""
    source = hub_file or path
    file = GgufFile.open(path)
    try:
        family = _family(file)
        tokenizer = read_tokenizer(file.keys)
        fields = _fields(file, family, tokenizer)
        config = config_from_json(fields)
        weights, blocks = _checked_weights(file, family, fields, config)
    except UserError as error:
        raise UserError(f"{source}: {error}") from None
    except (LookupError, TypeError, ValueError, ArithmeticError, RuntimeError) as error:
        problem = f"lacks {error}" if isinstance(error, KeyError) else f"has values that do not fit ({error})"
        raise UserError(f"{source} {problem}. Copy or download it again.") from None
    if hub_file:
        snapshot = path.parents[hub_file.count("/") - 2]
        base = BaseModelRef(hub_file, revision=snapshot.name)
    else:
        base = BaseModelRef(str(path.parent.resolve() / path.name))  # A link's target may not end in .gguf.
    chats = bool(tokenizer.template and file.keys.get(CHATS_KEY, True))
    stored = {name: file.keys[key] for name in LATER_FIELDS if (key := LINEAGE_PREFIX + name) in file.keys}
    lineage = Lineage(origin=hub_file or path.name, chats=chats, **stored)
    return SavedModel(path, config, weights, tokenizer, lineage, base, blocks=blocks)


def _family(file: GgufFile) -> Family:
    """Return the file's table. Raise `UserError` if the file is not a whole language model of a known family."""
    if file.keys.get("general.type") == "adapter":
        raise UserError("it is a LoRA adapter for llama.cpp, not a model. Give the adapter's PEFT folder instead.")
    if (parts := file.keys.get("split.count", 0)) > 1:
        raise UserError(
            f"it is one of {parts} parts. Join them with: llama-gguf-split --merge FIRST_PART.gguf whole.gguf"
        )
    architecture = file.keys["general.architecture"]
    if architecture == "clip":
        raise UserError("it is the image encoder (mmproj) of a model. Give the language model's file instead.")
    if architecture not in BY_ARCHITECTURE:
        known = ", ".join(sorted(BY_ARCHITECTURE))
        raise UserError(f"its architecture is {architecture!r}, and Kindling reads only {known}. {USE_FOLDER}")
    if not file.keys.get(f"{architecture}.attention.causal", True):
        raise UserError("it is an encoder, which reads text and cannot write it. Choose a causal language model.")
    if not file.tensors:
        raise UserError("it has a vocabulary, but no weights. Give the model's file instead.")
    return BY_ARCHITECTURE[architecture]


def _fields(file: GgufFile, family: Family, tokenizer: Tokenizer) -> Fields:
    """Return the config.json that describes the file."""
    metadata = {key.removeprefix(f"{family.architecture}."): value for key, value in file.keys.items()}
    if metadata.get("expert_count") and "expert_count" not in family.keys:
        raise UserError(f"it is a {family.architecture} model with experts, which Kindling cannot read. {USE_FOLDER}")
    _check_sizes(file, family, metadata)
    fields = family.to_fields(metadata, LazyWeights(file.tensors, file.read))
    fields["vocab_size"] = file.tensors["token_embd.weight"].shape[0]
    fields |= {f"{role}_token_id": tokenizer.role_id(role) for role in ("bos", "eos", "pad")}
    return fields | family.required(fields)


def _check_sizes(file: GgufFile, family: Family, metadata: Metadata) -> None:
    """Raise `ValueError` for a size that no tensor could have, before a model of that size is built."""
    if metadata["block_count"] > len(file.tensors):
        raise ValueError("there are more blocks than tensors")
    longest = max(max(stored.shape) for stored in file.tensors.values())
    for key in family.keys:
        if key != "context_length" and isinstance(metadata.get(key), int) and metadata[key] > longest:
            raise ValueError(f"{key} is {metadata[key]:,}")


def _checked_weights(
    file: GgufFile, family: Family, fields: Fields, config: Config
) -> tuple[Weights, Mapping[str, Blocks]]:
    """Return the weights in the model's order, and the blocks of those in Q4_0. The check dequantizes nothing."""
    parts = {name: family.gguf_names(name) for name in config.shapes()}
    needed = set().union(*parts.values())
    for gguf_name in file.tensors:
        if gguf_name not in needed and not family.is_unused(gguf_name, fields):
            raise UserError(f"its tensor {gguf_name} is not part of a {family.model_type} model. {USE_FOLDER}")
    layouts = family.layouts(fields)

    def restore(read: Callable[[str], Tensor], name: str) -> Tensor:
        if expert := EXPERT.search(name):
            return read(parts[name][0])[int(expert[1])]
        tensors = [layout_of(part, layouts).restore(read(part)) for part in parts[name]]
        return torch.cat(tensors) if len(tensors) > 1 else tensors[0]

    present = [name for name, own in parts.items() if own and all(part in file.tensors for part in own)]
    shapes = config.from_checkpoint(LazyWeights(present, partial(restore, file.meta_tensor)), "it")
    read_stack = lru_cache(maxsize=1)(file.read)  # The experts of one stack are asked for one after another.

    def is_q4_0(part: str) -> bool:
        return file.tensors[part].tensor_type.name == "Q4_0" and not layout_of(part, layouts).on_columns

    return (
        LazyWeights(shapes, lambda name: restore(read_stack if EXPERT.search(name) else file.read, name)),
        LazyWeights(
            [name for name in shapes if all(map(is_q4_0, parts[name]))],
            lambda name: Blocks.from_rows("Q4_0", restore(file.read_bytes, name)),
        ),
    )
