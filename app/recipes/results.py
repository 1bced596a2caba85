"""Decide whether a step's output is up to date.

A training run stores its provenance in its run.json. An exported or synthesized file has no place for it, so
recipe.json holds it.
"""

import hashlib
import json
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ...base.errors import UserError
from ...base.files import RUN_FILE, read_json, write_json
from ...dataset import starter
from ...dataset.cache import Cache
from ...dataset.documents.search.index import find_documents
from ...dataset.files.paths import File, Files, find_files
from ...formats.run import FORMAT_VERSION, check_format, read_run
from ...trainer.run.folder import RunFolder
from ...trainer.run.start import BEFORE_THEY_EXISTED, MAY_CHANGE, NEUTRAL, NOT_RESTORED
from .reading import Step

MANIFEST_FILE = "recipe.json"
HASHED_BYTES = 1 << 16
WITHOUT_EFFECT = (*NOT_RESTORED, *NEUTRAL, "output", "api_key", "timeout")  # These settings change no result.

# Everything that determines a step's output. Its keys are stored in files, and they appear in messages as they are.
Provenance = dict[str, Any]


class Status(NamedTuple):
    state: Literal["done", "interrupted", "new"]
    reason: str = "it was not made by a recipe"  # For a new step, why an existing output cannot be reused.
    changed: frozenset[str] = frozenset()  # The keys of a file's provenance that have changed.


def step_provenance(step: Step, previous_hash: str) -> Provenance:
    """Return a step's command and settings, a hash of its data's content, and the previous run's `output_hash`."""
    provenance = {name: value for name, value in step.settings.changed().items() if name not in WITHOUT_EFFECT}
    if "sft_weight" in step.settings.explicit:  # Its default was 0 in the first release, whose runs stored any other.
        provenance["sft_weight"] = step.settings.flat()["sft_weight"]
    if step.command == "synthesize":
        if step.settings.reads_documents:  # It need not be said, and the first release could not say it.
            provenance.pop("write", None)
        documents, _ = find_documents(provenance.pop("data_path", ()))
        files = Files([File(path, 0, explicit=True) for path in documents.values()])
        provenance["the data"] = Cache(Path(step.settings.save_dir).expanduser() / ".cache").fingerprint(files)
    elif step.trains:
        train_files = find_files(provenance.pop("data_path", ()))
        val_files = find_files(provenance.pop("val_path", ()))
        provenance["the data"] = Cache(step.settings.output.root / ".cache").data_fingerprint(train_files, val_files)
        if not train_files.found:
            provenance["the data"] += f" and starter data {starter.VERSION}"
    provenance |= {"command": step.command, "a step before it": previous_hash}
    as_stored: Provenance = json.loads(json.dumps(provenance))  # Tuples become lists, as they do in the file.
    return as_stored


def step_status(step: Step, provenance: Provenance, manifest: "ExportManifest") -> Status:
    """Return a step's status. A training step has that of its folder, or of a replacement that is under way."""
    assert step.output
    if not step.trains:
        # A user may correct or remove synthesized rows, and the recipe then trains on what is left.
        return manifest.status(step.output, provenance, may_be_edited=step.command == "synthesize")
    folder = RunFolder(step.settings.output)
    status = _folder_status(step, folder.path, provenance)
    if status.state == "done" or folder.latest == folder.path:
        return status
    staged = _folder_status(step, folder.latest, provenance)
    return status if staged.state == "new" else Status("interrupted")


def _folder_status(step: Step, folder: Path, provenance: Provenance) -> Status:
    run = read_run(folder)
    if not run or not run.recipe:
        return Status("new")
    finished = run.status == "finished"
    main_file = "tokenizer.json" if step.command == "tokenizer" else "*.safetensors"
    if finished and not any(folder.glob(main_file)):
        return Status("new", "some of its files are missing")
    # A value that was the default when the run was stored is not in its provenance, but is in its settings.
    stored = BEFORE_THEY_EXISTED | run.settings
    was_default = {key for key in provenance.keys() - run.recipe.keys() if stored.get(key) == provenance[key]}
    changed = [key for key in _changed_keys(run.recipe, provenance) if key not in was_default]
    if not changed:
        return Status("done" if finished else "interrupted")
    reason = f"{' and '.join(changed)} changed"
    if finished:
        return Status("new", reason)
    # Resuming has its own rules for a new run length or batch size.
    can_resume = all(key in provenance and key in MAY_CHANGE for key in changed)
    if can_resume and not step.settings.output.overwrite:
        return Status("interrupted")
    return Status("new", f"{reason} since it was stopped")


class ExportManifest:
    """The file recipe.json. It holds each exported or synthesized file's provenance ("source") and hash ("stamp")."""

    def __init__(self, root: Path) -> None:
        self._path = root / MANIFEST_FILE
        empty: dict[str, Any] = {"format_version": FORMAT_VERSION, "exports": {}}
        stored = read_json(self._path) if self._path.exists() else empty
        if not isinstance(stored.get("format_version"), int):
            raise UserError(f"{self._path} was not written by Kindling. Move it, or choose another --save_dir.")
        check_format(stored["format_version"], self._path)
        self._exports: dict[str, dict[str, Any]] = stored["exports"]

    def status(self, output: Path, provenance: Provenance, may_be_edited: bool) -> Status:
        entry = self._exports.get(output.name)
        if not entry or not output.exists():
            return Status("new")
        if not may_be_edited and entry["stamp"] not in (None, output_hash(output)):
            return Status("new")
        if changed := _changed_keys(entry["source"], provenance):
            return Status("new", f"{' and '.join(changed)} changed", frozenset(changed))
        return Status("done" if entry["stamp"] else "interrupted")

    def record(self, output: Path, provenance: Provenance, done: bool) -> None:
        self._exports[output.name] = {"source": provenance, "stamp": output_hash(output) if done else None}
        write_json(self._path, {"format_version": FORMAT_VERSION, "exports": self._exports})


def output_hash(output: Path) -> str:
    """Hash the end of a folder's run.json, or of a GGUF file, where its last weights are. Return "" if it is absent."""
    path = output / RUN_FILE if output.is_dir() else output
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - HASHED_BYTES))
        return hashlib.sha256(file.read()).hexdigest()[:16]


def _changed_keys(old: Provenance, new: Provenance) -> list[str]:
    return [key for key in old | new if old.get(key) != new.get(key)]
