"""Find an embedding model's files, and read how it is to be used. They are in sentence-transformers' layout."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from ..base.errors import UserError
from ..base.files import read_json
from .hub import download, is_hub_id

SETTINGS_FILES = ("modules.json", "config*.json", "sentence_bert_config.json", "1_Pooling/config.json")
MODEL_FILES = (*SETTINGS_FILES, "model*.safetensors*", "tokenizer*", "special_tokens_map.json", "vocab.txt", "*.model")
POOLINGS = {"cls": "cls_token", "mean": "mean_tokens", "lasttoken": "lasttoken"}  # With the name that older files use.


class SavedEncoder(NamedTuple):
    name: str
    folder: Path
    digest: str  # It changes whenever the files do, and so tells one model's vectors from another's.
    pooling: str  # Which tokens' states make the vector: "cls", "mean" or "lasttoken".
    max_tokens: int | None
    query_prompt: str  # Some models want a question, or a document, to begin with certain words.
    document_prompt: str


def open_encoder(name: str) -> SavedEncoder:
    """Return the embedding model in a folder, or on the Hub."""
    folder = Path(name).expanduser()
    is_remote = not folder.is_dir() and is_hub_id(name)
    if is_remote:
        folder = download(name, SETTINGS_FILES)
    pooling = _pooling(name, folder)  # Another kind of model is refused before its weights are downloaded.
    if is_remote:
        folder = download(name, MODEL_FILES)
    digest = hashlib.sha256()
    for path in sorted({path for pattern in MODEL_FILES for path in folder.glob(pattern)}):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    max_tokens = _optional_json(folder / "sentence_bert_config.json").get("max_seq_length")
    prompts = _optional_json(folder / "config_sentence_transformers.json").get("prompts") or {}
    query, document = prompts.get("query") or "", prompts.get("document") or prompts.get("passage") or ""
    return SavedEncoder(name, folder, digest.hexdigest()[:24], pooling, max_tokens, query, document)


def _pooling(name: str, folder: Path) -> str:
    remedy = "Give a folder or a Hub id in sentence-transformers' layout as --embedding_model, or none."
    try:
        kinds = [module["type"].rpartition(".")[2] for module in json.loads((folder / "modules.json").read_bytes())]
    except (OSError, ValueError, LookupError, TypeError):
        raise UserError(f"There is no embedding model {name!r} with a readable modules.json. {remedy}") from None
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise UserError(f"{name} is made of {', '.join(kinds)}, and only a pooled transformer is run. Choose another.")
    config = read_json(folder / "1_Pooling/config.json")
    modes = [key.removeprefix("pooling_mode_") for key, on in config.items() if key.startswith("pooling_mode_") and on]
    for pooling, older_name in POOLINGS.items():
        if config.get("pooling_mode") == pooling or modes == [older_name]:
            return pooling
    raise UserError(f"{name} does not pool by the first token, the last or the mean. Choose another model.")


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
