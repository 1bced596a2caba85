"""Replace a model's folder so that, after a crash at any moment, either the old model or the new one loads.

The new model is first completed in a staging folder. One atomic write of a journal then commits the replacement, and
the files are moved. If that is cut short, whoever opens the folder next finishes it, as a database replays its log.
The folder itself is never renamed, so the user's own files in it stay where they are.
"""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from ..base.errors import UserError
from ..base.files import read_json, remove, sync_folder, temporary_path, write_json

log = logging.getLogger(__name__)

STAGING_SUFFIX = ".replacement"
JOURNAL = ".replacing.json"
CONFIG_FILES = ("config.json", "adapter_config.json")  # A folder that has one of these counts as a complete model.
REPLAY_FILE = "replay.npz"
# The names of all that Kindling writes in a model's folder. Anything else there is the user's own.
OWN_ENTRIES = (
    *CONFIG_FILES,
    *("model.safetensors", "model-?????-of-?????.safetensors", "model.safetensors.index.json"),
    *("adapter_model.safetensors", "base_model.json", "generation_config.json"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "chat_template.jinja"),
    *("data_sample.jsonl", "trained_on.npy", REPLAY_FILE),
    *("run.json", "metrics.jsonl", "samples.jsonl", "tensorboard", "checkpoints/step-" + "[0-9]" * 9),
)
BEST = "best"  # The folder of a run's best weights.


def own_entries(folder: Path) -> list[Path]:
    """Return the files and folders that Kindling wrote in a model's folder."""
    entries = [path for pattern in OWN_ENTRIES for path in folder.glob(pattern)]
    if (folder / BEST / "run.json").is_file():
        entries.append(folder / BEST)
    return entries


def staging_folder(folder: Path) -> Path:
    """Return where the model that will replace this one is put together."""
    if folder.name in ("", ".."):
        folder = folder.resolve()
    return folder.with_name(folder.name + STAGING_SUFFIX)


def commit_replacement(folder: Path) -> None:
    """Move all that is in the staging folder into `folder`, in place of what Kindling wrote there."""
    write_json(folder / JOURNAL, {"entries": _entries(staging_folder(folder))})
    finish_replacement(folder)


def is_being_replaced(folder: Path) -> bool:
    return (folder / JOURNAL).is_file()


def finish_replacement(folder: Path) -> None:
    """Carry out the folder's journal, if it has one. Each step can be repeated without harm."""
    if not is_being_replaced(folder):
        return
    with taking_turns(folder, "replacement"):
        if not is_being_replaced(folder):  # Another process has just finished it.
            return
        journal = read_json(folder / JOURNAL)
        staging = staging_folder(folder)
        if not staging.exists():  # The folder is being opened through a link.
            staging = staging_folder(folder.resolve())
        if not all((folder / name).exists() or (staging / name).exists() for name in journal["entries"]):
            raise UserError(
                f"A crash left {folder} half replaced, and the rest of the new model is not in {staging}. "
                f"Move the folder whose name ends in {STAGING_SUFFIX} there."
            )
        new_entries = {folder / name for name in journal["entries"]}
        waiting = [folder / name for name in _entries(staging) if name in journal["entries"]]
        # The old config goes first and the new one comes last, so no other program loads a mixture of the two models.
        obsolete = [*waiting, *(path for path in own_entries(folder) if path not in new_entries)]
        for path in sorted(obsolete, key=lambda path: path.name not in CONFIG_FILES):
            if path.is_dir():  # It is renamed first, so that a crash cannot leave a part of it under its own name.
                with temporary_path(path) as discarded:
                    path.rename(discarded)
            elif path.name in CONFIG_FILES or path not in waiting:
                path.unlink(missing_ok=True)
        for path in sorted(waiting, key=lambda path: path.name in CONFIG_FILES):
            path.parent.mkdir(exist_ok=True)
            shutil.move(staging / path.relative_to(folder), path)
        sync_folder(folder)
        remove(staging)
        (folder / JOURNAL).unlink()


@contextmanager
def taking_turns(folder: Path, job: str) -> Iterator[None]:
    """Let one process at a time do a job in the folder. The lock file is removed, because the folder may be shared."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f".{job}.lock"
    lock = FileLock(path)
    try:
        held = lock.acquire(timeout=0)
    except Timeout:
        log.info(f"Waiting for another {job} in {folder} to finish.")
        held = lock.acquire()
    with held:
        try:
            yield
        finally:
            with suppress(PermissionError):  # On Windows an open file stays, and the lock's release removes it.
                path.unlink(missing_ok=True)


def _entries(staging: Path) -> list[str]:
    """Return what there is to move. Checkpoints are moved one by one, since the user may keep others beside them."""
    paths = [
        *staging.glob("checkpoints/step-*"),
        *(path for path in staging.glob("[!.]*") if path.name != "checkpoints"),
    ]
    return [path.relative_to(staging).as_posix() for path in paths]
