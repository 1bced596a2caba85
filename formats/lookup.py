"""Find the model that a user names: a stage under the save folder, any folder, a GGUF or .pth file, or a Hub id."""

import glob
import logging
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..base.errors import UserError
from ..base.files import RUN_FILE
from ..base.wording import quoted
from ..text.tokenizer import Tokenizer
from ..text.tokenizer_files import TOKENIZER_FILES
from . import minimind, mlx_adapter
from .adapter import fingerprint
from .adapter_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_adapter, read_base, read_task
from .folder import check_tokenizer, open_folder, read_config
from .hub import NotOnHub, download, gguf_files, is_hub_id, without_site
from .replacement import BEST, CONFIG_FILES, STAGING_SUFFIX, finish_replacement
from .run import read_run
from .saved_model import SavedModel

log = logging.getLogger(__name__)

PUBLIC_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # Small enough to try anywhere.
WEIGHT_FILES = ("model*.safetensors*", ADAPTER_WEIGHTS, mlx_adapter.ADAPTER_WEIGHTS)
MODEL_FILES = (*CONFIG_FILES, *TOKENIZER_FILES, RUN_FILE, *WEIGHT_FILES)


class ModelNotFound(UserError):
    """No model has that name. A model that exists but cannot be used raises a plain `UserError` instead."""


def open_model(reference: str, save_dir: Path, tokenizer: str | None = None, revision: str | None = None) -> SavedModel:
    """Find and check a model or adapter, without loading its weights.

    `tokenizer` is for a .pth file, which has none. With any other model, it must be the model's own.
    """
    path, hub_id = _locate(reference, save_dir, revision)
    given_tokenizer = open_tokenizer(tokenizer, save_dir) if tokenizer else None
    if path.is_file() and not is_gguf(path.name):
        return minimind.open_pth(path, given_tokenizer)
    if path.is_file():
        from .gguf.reader import open_gguf

        saved = open_gguf(path, hub_id)
    elif (path / "config.json").is_file():
        saved = open_folder(path, hub_id)
    else:
        saved = _adapted(_open_base(path, save_dir), path, hub_id)
    if given_tokenizer and given_tokenizer.fingerprint != saved.tokenizer.fingerprint:
        raise UserError(f"{reference} was trained with another tokenizer than {tokenizer}. Leave --tokenizer out.")
    return saved


def missing_model(reference: str, save_dir: Path) -> ModelNotFound | None:
    """Return the error that says why the model cannot be found, or None if it exists."""
    try:
        _locate(reference, save_dir)
    except ModelNotFound as missing:
        return missing
    return None


def locate_config(reference: str, save_dir: Path) -> tuple[Path, str | None]:
    """Return the folder of a model of any architecture, and its Hub id if it has one. No weights are downloaded."""
    return _locate(reference, save_dir, weights=False)


def with_adapter(base: SavedModel, reference: str, save_dir: Path) -> SavedModel:
    """Put the adapter `reference` on `base`, instead of on the base model that the adapter names."""
    path, hub_id = _locate(reference, save_dir)
    if path.is_file() and is_gguf(path.name):
        raise UserError(f"--lora_weight cannot read a GGUF file such as {reference}. Give the adapter's PEFT folder.")
    if path.is_dir() and not (path / ADAPTER_CONFIG).is_file():
        raise UserError(f"{reference} is a full model, not an adapter. Give it as --load_from.")
    return _adapted(base, path, hub_id)


def open_tokenizer(reference: str, save_dir: Path) -> Tokenizer:
    reference = without_site(reference)
    for folder in (save_dir / reference, Path(reference).expanduser()):
        if folder.is_dir():
            finish_replacement(folder)
            return Tokenizer.load(folder)
    if not is_hub_id(reference):
        raise UserError(f"There is no tokenizer {reference!r}, as a folder or under {save_dir}. Check the path.")
    return Tokenizer.load(download(reference, TOKENIZER_FILES))


def list_models(save_dir: Path) -> list[Path]:
    """Return the folders of the models and adapters under `save_dir`, newest first."""
    configs = [path for name in CONFIG_FILES for path in save_dir.glob(f"[!.]*/{name}")]
    configs = [path for path in configs if not path.parent.name.endswith(STAGING_SUFFIX)]
    configs.sort(key=lambda path: path.stat().st_mtime, reverse=True)
    return list(dict.fromkeys(path.parent for path in configs))


def newest_model(save_dir: Path) -> Path | None:
    """Return the most recently finished model under `save_dir` that generates text."""
    for folder in list_models(save_dir):
        run = read_run(folder)
        if is_causal_lm(folder) and not (run and run.status == "training"):
            return folder
    return None


def is_gguf(reference: str) -> bool:
    return reference.lower().endswith(".gguf")


def is_causal_lm(folder: Path) -> bool:
    """Return whether the model generates text, unlike a classifier. This also works for unsupported configs."""
    if not (folder / "config.json").is_file():
        return read_task(folder) == "text"
    return not re.search(rb'"architectures"\s*:\s*\[[^]]*Classification', (folder / "config.json").read_bytes())


def _locate(
    reference: str, save_dir: Path, revision: str | None = None, weights: bool = True
) -> tuple[Path, str | None]:
    """Return the model's folder or file, and its Hub id if it has one. Local models come before the Hub."""
    reference = without_site(reference)
    for folder in (save_dir / reference, Path(reference).expanduser()):
        if folder.name == BEST and _saved_model_is_best(folder.parent):
            folder = folder.parent
        run = read_run(folder)
        if run and run.status == "training":
            checkpoints = sorted(folder.glob("checkpoints/step-*"))
            alternative = f", or load its checkpoint {checkpoints[-1]}" if checkpoints else ""
            raise UserError(f"The run in {folder} has not finished. Continue it with --from_resume 1{alternative}.")
        if any((folder / name).is_file() for name in CONFIG_FILES):
            return folder, None
    if pth := minimind.find_pth(reference, save_dir):
        return pth, None
    if is_gguf(reference):
        return _locate_gguf(reference, save_dir, revision)
    available = (
        ", ".join(folder.name for folder in list_models(save_dir)) or "none yet; `kindling quickstart` makes one"
    )
    missing = f"There is no model {reference!r}, as a folder or under {save_dir}. Models there: {available}."
    if not is_hub_id(reference):
        raise ModelNotFound(missing)
    try:
        folder = download(reference, CONFIG_FILES, revision)
    except NotOnHub as error:
        raise ModelNotFound(f"{missing} {error}") from None
    if not any((folder / name).is_file() for name in CONFIG_FILES):
        if files := gguf_files(reference):
            choices = ", ".join(f"{reference}/{file}" for file in files[:8])
            raise UserError(f"{reference} has only GGUF files. Name one of them: {choices}")
        raise UserError(f"{reference} has no config.json, so it is no model in transformers' format. Name another.")
    if not weights:
        return folder, reference
    if not (folder / ADAPTER_CONFIG).is_file():
        read_config(folder, reference)  # Reject an unsupported model before downloading gigabytes of weights.
    return download(reference, MODEL_FILES, folder.name), reference  # The Hub need not be asked for the commit again.


def _locate_gguf(reference: str, save_dir: Path, revision: str | None) -> tuple[Path, str | None]:
    """Return a GGUF file, which may be named as owner/name/file.gguf on the Hub."""
    for path in (Path(reference).expanduser(), save_dir / reference):
        if path.is_file():
            return path, None
    missing = f"There is no file {reference}, here or under {save_dir}."
    *repository, file = reference.split("/", 2)
    hub_id = "/".join(repository)
    if not is_hub_id(hub_id):
        raise ModelNotFound(f"{missing} Check the path. For a file on Hugging Face, give owner/name/file.gguf.")
    try:
        path = download(hub_id, [glob.escape(file)], revision) / file
    except NotOnHub as error:
        raise ModelNotFound(f"{missing} {error}") from None
    if not path.is_file():
        raise ModelNotFound(f"{missing} {hub_id} on Hugging Face has no {file}: check its list of files.")
    return path, reference


def _saved_model_is_best(folder: Path) -> bool:
    """Return whether a finished run saved its best weights as its model, and has no separate folder for them."""
    run = read_run(folder)
    if not run or run.status != "finished" or not run.best or (folder / BEST).exists():
        return False
    if run.best.step != run.saved_step:
        raise UserError(f"{folder / BEST} has been removed. The last weights are still there: load {folder}.")
    return True


def _open_base(adapter_folder: Path, save_dir: Path) -> SavedModel:
    """Open the base model that an adapter names."""
    base = read_base(adapter_folder)
    # A .pth file has no tokenizer, so it uses the one that was saved with the adapter.
    tokenizer = str(adapter_folder.resolve()) if base.name.endswith(".pth") else None
    if base.name and Path(base.name).resolve() != adapter_folder.resolve():
        with suppress(ModelNotFound):
            return open_model(base.name, save_dir, tokenizer, base.revision)
    raise UserError(
        f"{adapter_folder} is an adapter for {base.name or 'an unnamed model'}, which cannot be found. "
        f"Put it back, or give --load_from BASE --lora_weight {quoted(adapter_folder)}."
    )


def _adapted(base: SavedModel, path: Path, hub_id: str | None) -> SavedModel:
    """Return `base` with the adapter in a folder or a .pth file, after checking that the adapter fits it."""
    if base.adapter:
        raise UserError(
            f"{base.path} is itself an adapter, so {path} cannot go on it. Merge it with `kindling export`."
        )
    if path.is_file():
        return replace(base, adapter=minimind.read_lora(path, base.config))
    expected = read_base(path)
    if expected.fingerprint and expected.fingerprint != fingerprint(base.weights):
        raise UserError(
            f"{path} is an adapter for another base: {base.base.name} does not have the weights that "
            f"{expected.name} had when the adapter was trained. Use the original, or train the adapter again."
        )
    read = mlx_adapter.read_adapter if mlx_adapter.is_mlx_adapter(path) else read_adapter
    adapter = read(path, base.config)
    run = read_run(path)
    if not expected.fingerprint and Path(expected.name).name != Path(base.base.name).name:
        log.warning(
            f"{path} names {expected.name or 'no model'} as its base. "
            "Its shapes fit this model, but it may have been trained on different weights."
        )
    tokenizer = Tokenizer.load(path) if (path / "tokenizer.json").is_file() else base.tokenizer
    check_tokenizer(path, tokenizer)

    context = base.config.max_position_embeddings
    if run:
        lineage = run.lineage
        context = max(context, run.data.row_length)
    else:
        origin = base.lineage.origin or hub_id or path.resolve().name
        lineage = replace(base.lineage, origin=origin, starter=False, chats=bool(tokenizer.template))
    if expected.in_4_bits:
        base = base.in_4_bits()
    if adapter.head:
        base = base.with_head(read_task(path), adapter.head)
    config = replace(base.config, max_position_embeddings=context)
    return replace(base, path=path, config=config, tokenizer=tokenizer, lineage=lineage, adapter=adapter)
