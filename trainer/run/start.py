"""Decide where a command starts: at the first step, at a checkpoint, or nowhere because the run is finished."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic

from ...base.errors import UserError
from ...base.extras import import_extra
from ...dataset.cache import Cache
from ...dataset.files.paths import find_files
from ...device.distributed.world import World
from ...formats.lookup import open_model
from ...formats.replacement import BEST
from ...formats.run import Run, damaged, read_run, read_training_run
from ...text.messages import excerpt
from ..algorithm import S, Stage
from ..data import TrainingData
from ..planning.presets import shape_flags
from ..settings import RUN_LIMITS, TrainSettings
from .folder import RunFolder

log = logging.getLogger(__name__)

# These describe the command or the machine, so a resumed run never takes them from run.json.
NOT_RESTORED = ("save_dir", "save_weight", "overwrite", "from_resume", "device", "num_workers", "max_memory", "shard")
# These do not change the gradient.
NEUTRAL = (
    *("log_interval", "val_interval", "save_interval", "use_wandb", "wandb_project", "use_tensorboard"),
    *("use_compile", "gradient_checkpointing"),
)
# A resumed run may change these. Its data may have moved, since that is recognized by its content.
MAY_CHANGE = (
    *RUN_LIMITS,
    *NEUTRAL,
    "keep",
    "patience",
    "stop_when_learned",
    "batch_size",
    "accumulation_steps",
    "data_path",
    "val_path",
)
# A run that was stored before these settings existed goes on as it began.
BEFORE_THEY_EXISTED = {
    "keep": "last",
    "patience": 0,
    "split": "all",
    "data_version": 1,
    "replay": 0,
    "muon_block_size": 0,
    "decay_embeddings": False,
    "average_weights": False,
    "shift_sequences": False,
    "share_prefix": False,
    "stop_when_learned": False,
}


@dataclass(frozen=True)
class Start(Generic[S]):
    settings: S  # What was asked: in a resumed run, what was stored and the changes that are allowed.
    run: Run | None = None  # The record of a run that is under way: one to resume, or the main rank's.
    checkpoint: Path | None = None

    def check_data(self, data: TrainingData) -> None:
        """Raise `UserError` if the run was started on other data."""
        if self.run and (data.size, data.tokenizer.fingerprint) != (self.run.data, self.run.tokenizer):
            raise UserError(
                f"The data is not what the run in {self.settings.output.folder} was started on, or its reference, "
                "teacher or reward model is not. Restore it, or start a new run."
            )


def check_settings(settings: TrainSettings, world: World) -> None:
    """Refuse what cannot work, before any work is done."""
    for name in ("wandb", "tensorboard"):
        if getattr(settings.monitor, f"use_{name}"):
            import_extra(name, extra=name, needed_by=f"--use_{name}")
    if settings.monitor.from_resume and settings.output.overwrite:
        raise UserError("--from_resume continues a run and --overwrite replaces it. Give one of them.")
    if settings.performance.shard and world.size == 1:
        raise UserError("--shard splits the model among ranks. Start several with torchrun, or leave it out.")


def find_start(stage: Stage[S, Any], settings: S, folder: RunFolder, world_size: int) -> Start[S] | None:
    """Look at what the run's folder holds, and return where to start, or None if the run is finished."""
    run = read_run(folder.latest) if settings.monitor.from_resume else None
    if run:
        _check_resumable(stage, folder, run)
    if run and (folder.checkpoint or run.status == "finished"):
        return _resume(settings, folder, run, world_size)
    if run:
        log.info(f"The run in {folder.path} has no checkpoint yet, so it starts again from its first step.")
        settings = _resumed_settings(settings, run, {}, world_size)
        folder.allow_overwrite()  # The run that is started again had that permission, if it needed it.
    elif settings.monitor.from_resume:
        log.info(f"There is no run to resume in {folder.path}, so one is started.")
    folder.check_not_read(settings.inputs())
    folder.check_replaceable()
    find_files([*settings.data.data_path, *settings.data.val_path])  # A mistyped path is the likeliest mistake.
    if not (settings.data.data_path or settings.flat().get("environment")):
        log.info("No --data_path: using the generated starter data.")
    return Start(settings)


def _check_resumable(stage: Stage[S, Any], folder: RunFolder, run: Run) -> None:
    if run.stage != stage.name:
        raise UserError(f"{folder.path} holds a {run.stage} run, which `kindling {stage.name}` cannot resume.")
    if run.status not in ("training", "finished"):
        raise UserError(
            f"{folder.path} is a copy of a checkpoint or of a run's best weights, so it cannot be resumed. "
            "Start a new run from it with --from_weight and another --save_weight."
        )
    needed = {"settings": run.settings, "data": run.data.rows, "tokenizer": run.tokenizer}
    needed |= {"rows_per_step": run.rows_per_step, "position": run.status == "training" or run.position.step}
    if key := next((key for key, value in needed.items() if not value), None):
        raise damaged(folder.latest, f"it has no {key}")


def _resume(settings: S, folder: RunFolder, run: Run, world_size: int) -> Start[S] | None:
    saved = open_model(str((folder.checkpoint or folder.latest).resolve()), settings.output.root)
    settings = _resumed_settings(settings, run, shape_flags(saved.config), world_size)
    if run.status == "finished" and not _extends_run(settings, run):
        if settings.optimization.keep != run.settings.get("keep", "last"):
            raise UserError(f"The run in {folder.path} is finished, so --keep cannot apply. Load {folder.path / BEST}.")
        if _has_other_data(settings, run):
            raise UserError(
                f"The run in {folder.latest} is finished, and the data differs from what it was trained on. "
                "To train on this data, leave out --from_resume, and give another --save_weight or --overwrite."
            )
        if folder.latest == folder.path:
            log.info(f"The run in {folder.path} is already finished, at step {run.position.step}. Nothing was changed.")
        return None
    if folder.checkpoint is None:
        raise UserError(f"{folder.path} has lost its checkpoints. Start a new run from it with --from_weight instead.")
    position = read_training_run(folder.checkpoint).position
    if run.status == "finished":
        folder.commit()
        folder.check_not_needed()
        position = replace(position, cooldown=None, has_learned=False, validations_since_best=0)
    unfinished = replace(run, after=None, best=None, last=None, saved_step=None, ended_early=None, verdict=None)
    return Start(settings, replace(unfinished, status="training", position=position), folder.checkpoint)


def _has_other_data(settings: TrainSettings, run: Run) -> bool:
    """Return whether the data files' content is not what the run recorded. This reads no record."""
    data = settings.data
    try:
        files, held_out = data.files(), data.held_out_files()
    except UserError:
        if [[*data.data_path], [*data.val_path]] != [run.settings[name] for name in ("data_path", "val_path")]:
            raise
        return False  # A finished run no longer needs its files.
    fingerprint = Cache(settings.output.root / ".cache").data_fingerprint(files, held_out)
    # The stored one goes on, after a space, with the system prompt and the other models that the run depends on.
    return bool(files.found) and not f"{run.data.fingerprint} ".startswith(f"{fingerprint} ")


def _resumed_settings(settings: S, run: Run, shape: dict[str, int], world_size: int) -> S:
    """Return the stored settings, with those of the user's changes that leave it the same run.

    `shape` has the values of flags that were never set but can be read from the model, such as its width.
    """
    stored: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in (BEFORE_THEY_EXISTED | run.settings).items()
        if name not in NOT_RESTORED and name in settings.flags()
    }
    given = {name: value for name, value in settings.given().items() if name not in NOT_RESTORED}
    if given.get("dtype") == "auto":
        del given["dtype"]
    for name, value in given.items():
        previous = shape.get(name) if stored.get(name) is None else stored[name]
        if name not in MAY_CHANGE and value != previous:
            show: Callable[[Any], str] = excerpt if name == "system" else str
            started = "without it" if previous is None else f"with {show(previous)}"
            raise UserError(
                f"--{name} is {show(value)}, but the run was started {started}. "
                "Leave it out to resume, or start a new run with another --save_weight."
            )
    if any(name in given and given[name] != stored[name] for name in RUN_LIMITS):
        stored |= dict.fromkeys(
            stored.keys() & {*RUN_LIMITS, "stop_when_learned"}
        )  # A new limit replaces all the old ones.
    given |= _resumed_batch(given, stored["batch_size"], run.rows_per_step, world_size)
    return settings.updated(**stored | given)


def _resumed_batch(given: dict[str, Any], stored_size: int, rows_per_step: int, world_size: int) -> dict[str, int]:
    """Return a batch size and accumulation steps that give the run's rows per step on this number of ranks."""
    rows_per_rank = math.ceil(rows_per_step / world_size)
    default_size = max(size for size in range(1, stored_size + 1) if rows_per_rank % size == 0)
    default_steps = given.get("accumulation_steps", rows_per_rank // default_size)
    batch_size = given.get("batch_size") or max(1, rows_per_rank // default_steps)
    accumulation_steps = given.get("accumulation_steps") or rows_per_rank // batch_size
    if batch_size * accumulation_steps != rows_per_rank:
        raise UserError(
            f"This run takes {rows_per_step} rows a step. To resume with a world size of {world_size}, leave out "
            f"--batch_size and --accumulation_steps, or their product must still be {rows_per_rank}."
        )
    return {"batch_size": batch_size, "accumulation_steps": accumulation_steps}


def _extends_run(settings: TrainSettings, run: Run) -> bool:
    """Return whether the settings give a finished run something more to do."""
    limits = {name: getattr(settings.optimization, name) for name in RUN_LIMITS}
    if all(limit == run.settings[name] for name, limit in limits.items()):
        return False
    done = {"epochs": run.epochs, "max_steps": run.position.step, "minutes": run.position.clock / 60}
    return all(limit is None or limit > done[name] for name, limit in limits.items())
