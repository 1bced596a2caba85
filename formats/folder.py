"""Read and write a standard transformers folder, which loads without Kindling."""

from dataclasses import replace
from pathlib import Path

import torch

from ..base.errors import UserError
from ..base.files import read_json, write_json
from ..device.precision import dtype_name
from ..text.tokenizer import Tokenizer
from .adapter import BaseModelRef
from .config import Config
from .config_json import config_from_json
from .lineage import Lineage
from .quantized import plain_fields, read_plain_weights
from .run import read_run
from .saved_model import SavedModel


def open_folder(folder: Path, hub_id: str | None = None) -> SavedModel:
    """Open and check a transformers folder. Give `hub_id` if the folder is a download from the Hub."""
    run = read_run(folder)
    config = read_config(folder, hub_id)
    tokenizer = _without_spare_tokens(Tokenizer.load(folder), config.vocab_size)
    check_tokenizer(folder, tokenizer)
    weights = config.from_checkpoint(read_plain_weights(folder), hub_id or folder)
    base = BaseModelRef(hub_id, revision=folder.name) if hub_id else BaseModelRef(str(folder.resolve()))
    lineage = run.lineage if run else Lineage(origin=hub_id or folder.resolve().name, chats=bool(tokenizer.template))
    return SavedModel(folder, config, weights, tokenizer, lineage, base)


def _without_spare_tokens(tokenizer: Tokenizer, vocab_size: int) -> Tokenizer:
    """Drop the control tokens that the model has no embedding for and never meets, such as Gemma 3's for images."""
    spare = {
        token
        for token, index in tokenizer.control.items()
        if index >= vocab_size and index not in tokenizer.stop_ids and token not in (tokenizer.template or "")
    }
    spare.discard(tokenizer.roles.get("bos_token", ""))
    if not spare:
        return tokenizer
    added = [token for token in tokenizer.definition["added_tokens"] if token["content"] not in spare]
    roles = {role: token for role, token in tokenizer.roles.items() if token not in spare}
    return replace(tokenizer, definition=tokenizer.definition | {"added_tokens": added}, roles=roles)


def check_tokenizer(folder: Path, tokenizer: Tokenizer) -> None:
    """Raise `UserError` if the folder's run.json records a different tokenizer."""
    run = read_run(folder)
    if run and run.tokenizer not in (None, tokenizer.fingerprint):
        raise UserError(f"The weights in {folder} were trained with another tokenizer. Put the original one back.")


def read_config(folder: Path, hub_id: str | None = None) -> Config:
    fields = read_json(folder / "config.json")
    try:
        return config_from_json(plain_fields(fields))
    except UserError as error:
        raise UserError(f"{hub_id or folder}: in config.json, {error}") from None


def write_config(folder: Path, config: Config, tokenizer: Tokenizer, dtype: torch.dtype) -> None:
    """Write the config files. Call this last, because a folder that has a config.json counts as complete."""
    token_ids = {f"{role}_token_id": tokenizer.role_id(role) for role in ("bos", "eos", "pad")}
    if config.task == "text":
        write_json(folder / "generation_config.json", token_ids | {"eos_token_id": tokenizer.stop_ids})
    write_json(folder / "config.json", config.to_json() | token_ids | {"dtype": dtype_name(dtype)})
