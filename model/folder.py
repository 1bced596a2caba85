"""The saved model: a stock transformers folder, which needs no flags and no code of ours to load."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from ..device.errors import UserError
from ..device.precision import dtype_name
from ..device.runtime import Runtime
from .config import ModelConfig
from .config_json import config_from_json, config_to_json
from .lineage import Lineage, read_run
from .storage import read_json, write_json, write_tensors
from .tokenizer import Tokenizer
from .transformer import Transformer
from .weights import WEIGHTS_FILE, build_model, check_weights, read_weights, stock_weights


@dataclass
class LanguageModel:
    """A transformer on its device, with its tokenizer and its past."""

    transformer: Transformer
    tokenizer: Tokenizer
    runtime: Runtime
    lineage: Lineage = field(default_factory=Lineage)

    @property
    def context(self) -> int:
        return self.transformer.config.max_position_embeddings

    def save(self, folder: Path) -> None:
        save_folder(folder, self.transformer.config, stock_weights(self.transformer.state_dict()), self.tokenizer)


@dataclass(frozen=True)
class SavedModel:
    """A model that has been found and checked, but whose weights are still on disk."""

    path: Path
    config: ModelConfig
    weights: Mapping[str, Tensor] = field(repr=False)
    tokenizer: Tokenizer
    lineage: Lineage

    def __post_init__(self) -> None:
        if len(self.tokenizer) > self.config.vocab_size:
            raise UserError(
                f"{self.path}: the tokenizer has {len(self.tokenizer):,} tokens and the model only "
                f"{self.config.vocab_size:,}. Use the tokenizer that the model was trained with."
            )

    def load(self, runtime: Runtime, dtype: torch.dtype | None = None) -> LanguageModel:
        """The weights take the runtime's type unless another is given: training keeps them in float32."""
        transformer = build_model(self.config, self.weights, runtime.device, dtype or runtime.dtype)
        return LanguageModel(transformer.eval(), self.tokenizer, runtime, self.lineage)


def open_folder(folder: Path, name: str | None = None) -> SavedModel:
    """`name` is what the user calls a model from elsewhere, such as its Hub id."""
    run, fields = read_run(folder), read_json(folder / "config.json")
    try:
        config = config_from_json(fields)
    except UserError as error:
        raise UserError(f"{name or folder}: in config.json, {error}") from None
    tokenizer = Tokenizer.load(folder)
    if fields.get("kindling_tokenizer", tokenizer.fingerprint) != tokenizer.fingerprint:
        raise UserError(
            f"{folder} holds another tokenizer than the one its weights were trained with. Put the original back."
        )
    lineage = Lineage(**run["lineage"]) if run else Lineage(origin=name or str(folder), chats=bool(tokenizer.template))
    return SavedModel(folder, config, check_weights(config, read_weights(folder), name or folder), tokenizer, lineage)


def save_folder(folder: Path, config: ModelConfig, weights: Mapping[str, Tensor], tokenizer: Tokenizer) -> None:
    """config.json is written last, so a folder that has one is whole."""
    write_tensors(folder / WEIGHTS_FILE, weights)
    tokenizer.save(folder)
    ids = {
        f"{role}_token_id": tokenizer.control.get(tokenizer.roles.get(f"{role}_token", ""))
        for role in ("bos", "eos", "pad")
    }
    write_json(folder / "generation_config.json", ids | {"eos_token_id": tokenizer.stop_ids})
    dtype = dtype_name(next(iter(weights.values())).dtype)
    write_json(
        folder / "config.json",
        config_to_json(config) | ids | {"dtype": dtype, "kindling_tokenizer": tokenizer.fingerprint},
    )
