"""Find what would break if a model were replaced: the adapters on it, and the unfinished runs that still read it."""

import os
from collections.abc import Iterator
from pathlib import Path

from ...base.errors import UserError
from ...base.files import RUN_FILE, read_json, write_json
from ...base.wording import quoted
from ...formats.adapter_folder import ADAPTER_CONFIG, read_base
from ...formats.replacement import own_entries, staging_folder
from ...formats.run import Run, read_run
from .locks import is_locked

STAGES_WITH_A_REFERENCE = ("dpo", "grpo", "ppo", "agent")


def is_replaced_with(path: Path, folder: Path) -> bool:
    """Return whether replacing the model in `folder` would change or remove `path`."""
    path = path.resolve()
    return path == folder.resolve() or any(path.is_relative_to(entry.resolve()) for entry in own_entries(folder))


def describe_dependent(
    folder: Path, save_dir: Path, ignored: frozenset[Path] = frozenset(), with_toys: bool = False
) -> str | None:
    """Return a message that names something in `save_dir` which needs the model in `folder`, or None if nothing does.

    A toy, which was made from the starter data alone, counts only `with_toys`.
    """
    for other, run in dependents(folder, save_dir, ignored):
        if run and run.lineage.starter and not with_toys:
            continue
        if run and run.status == "training":
            return f"The unfinished run in {other} needs {folder}. Finish it or delete it first"
        return (
            f"Your adapter {other} needs {folder}. First merge it (kindling export --load_from {quoted(other)} "
            "--format transformers) and delete it"
        )
    return None


def dependents(folder: Path, save_dir: Path, ignored: frozenset[Path]) -> Iterator[tuple[Path, Run | None]]:
    """Yield each folder that needs the model in `folder` and is not `ignored`, with its run.json.

    It looks in `save_dir`, and wherever `note_sources` has seen the model used.
    """
    skipped = {path.resolve() for own in (folder, *ignored) for path in (own, staging_folder(own))}
    for other in sorted(other for each in (save_dir, *_used_in(folder)) for other in each.glob("[!.]*/")):
        if other.resolve() in skipped:
            continue
        try:
            run = read_run(other)
            sources = list(_sources(other, run, other.parent))
        except UserError:  # What cannot be read does not work with the old model either.
            continue
        if any(is_replaced_with(source, folder) for source in sources):
            yield other, run


def note_sources(folder: Path) -> None:
    """Leave word beside each model that this folder needs, if that is one of Kindling's in another --save_dir."""
    save_dir = folder.resolve().parent
    for source in map(Path.resolve, _sources(folder, read_run(folder), save_dir)):
        is_elsewhere = (source / RUN_FILE).is_file() and save_dir not in (source.parent, *_used_in(source))
        if is_elsewhere and os.access(source.parent, os.W_OK):
            write_json(_note(source), {"save_dirs": [*map(str, _used_in(source)), str(save_dir)]})


def _note(folder: Path) -> Path:
    return folder.resolve().parent / f".{folder.resolve().name}.used_in.json"


def _used_in(folder: Path) -> list[Path]:
    return list(map(Path, read_json(_note(folder))["save_dirs"])) if _note(folder).is_file() else []


def _sources(folder: Path, run: Run | None, save_dir: Path) -> Iterator[Path]:
    """Yield the paths of the models that a folder cannot do without. Some may not exist."""
    checkpoint = max(folder.glob("checkpoints/step-*"), default=None)
    for model in filter(None, (folder, checkpoint)):
        if (model / ADAPTER_CONFIG).is_file() and (base := read_base(model).name):
            yield Path(base)
    if not run or run.status != "training" or not (checkpoint or is_locked(folder)):
        return
    settings = run.settings
    flags = ["teacher", "reward_model_path"]
    has_reference = run.stage in STAGES_WITH_A_REFERENCE and settings.get("loss_type") != "simpo"
    if has_reference or settings.get("lora_rank"):
        flags.append("from_weight")
    for name in filter(None, map(settings.get, flags)):
        yield save_dir / name if (save_dir / name).exists() else Path(name).expanduser()
