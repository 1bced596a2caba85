"""A run's folder: who may write to it, and what may be replaced or deleted.

Kindling replaces only what it wrote, only once the replacement is whole, and never what something else still needs.
So a run whose folder already holds a model works in a staging folder beside it, and is moved in when it has finished.
"""

import errno
import logging
import shutil
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

from ...base.errors import UserError
from ...base.files import RUN_FILE, TEMP_PREFIX, atomic_write, remove
from ...formats.replacement import (
    BEST,
    CONFIG_FILES,
    REPLAY_FILE,
    commit_replacement,
    is_being_replaced,
    own_entries,
    staging_folder,
)
from ...formats.run import Run, read_run
from ..settings import OutputSettings
from .data_sample import SAMPLE_FILE
from .dependents import dependents, describe_dependent, is_replaced_with, note_sources
from .locks import exclusive, is_locked
from .logs import METRICS, SAMPLES

log = logging.getLogger(__name__)


class RecipeStep(NamedTuple):
    """What a recipe tells one of its runs."""

    provenance: dict[str, Any] | None = None  # All that the result depends on. It is stored in run.json.
    remade: frozenset[Path] = frozenset()  # The folders that later steps will train again.


NO_RECIPE = RecipeStep()


class RunFolder:
    """The place of a run's model. While it is entered it holds a lock, so that no other run can write there.

    `remade` names the folders that a recipe is about to train again. They may depend on the model that is replaced.
    """

    def __init__(self, settings: OutputSettings, remade: Iterable[Path] = ()) -> None:
        self.path = settings.folder
        self.staging = staging_folder(self.path)
        self._overwrite = settings.overwrite
        self._remade = frozenset(remade)
        self._open = ExitStack()
        self._has_begun = False

    def __enter__(self) -> Self:
        refusal = f"Another run is writing to {self.path}. Wait for it, or choose another --save_weight."
        self._open.enter_context(exclusive(self.path, refusal))
        for folder in (self.path, self.staging):
            for leftover in (*folder.glob(f"{TEMP_PREFIX}*"), *folder.glob(f"checkpoints/{TEMP_PREFIX}*")):
                remove(leftover)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self._open.__exit__(kind, error, traceback)
        if _is_disk_full(error) and not self._has_begun:  # --from_resume would find only the run before this one.
            raise UserError(f"The disk is full ({error}). Free some space, then run the same command again.") from None

    @property
    def latest(self) -> Path:
        """The folder of the most recent run of this name: the staging folder, if a run is under way there."""
        read_run(self.path)  # This completes a replacement that a crash cut short.
        staged = read_run(self.staging)
        return self.staging if staged and staged.stage != "export" else self.path

    @property
    def checkpoint(self) -> Path | None:
        return latest_checkpoint(self.latest)

    def allow_overwrite(self) -> None:
        self._overwrite = True

    def check_replaceable(self) -> None:
        """Raise `UserError` if a new run may not use this folder."""
        if obstacle := self.obstacle():
            raise UserError(obstacle)
        if not self._overwrite and (run := read_run(self.path)) and run.lineage.starter:
            log.info(f"{self.path} was made from the starter data, and will be replaced.")
        for toy, _ in dependents(self.path, self.path.parent, self._remade) if _has_weights(self.path) else ():
            log.warning(f"{toy}, a toy from the starter data, needs the old {self.path}. Train it again afterward.")

    def check_not_read(self, inputs: Iterable[str]) -> None:
        """Raise `UserError` if the run would replace a model or a file that it reads."""
        for name in inputs:
            in_save_dir = self.path.parent / name
            path = in_save_dir if in_save_dir.exists() else Path(name).expanduser()
            if path.exists() and any(is_replaced_with(path, folder) for folder in (self.path, self.staging)):
                raise UserError(f"This run would replace {path}, which it reads. Choose another --save_weight.")

    def check_not_needed(self) -> None:
        """Raise `UserError` if an adapter or an unfinished run still needs the model that is here."""
        if dependent := self._dependent():
            raise UserError(dependent)

    def obstacle(self) -> str | None:
        """Return why a new run may not use this folder, or None if it may."""
        for folder in (self.path, self.staging):
            if folder.is_file() or (_has_files(folder) and not read_run(folder)):
                return f"{folder} was not written by Kindling, so it is never replaced. Choose another --save_weight."
        if (self.path / BEST).exists() and self.path / BEST not in own_entries(self.path):
            return f"{self.path / BEST} was not written by Kindling, and the run needs that name. Rename it."
        return self.needs_overwrite() or self._dependent()

    def needs_overwrite(self) -> str | None:
        """Return why only --overwrite may replace what is here, or None. A toy from the starter data needs no flag."""
        for folder in dict.fromkeys((self.latest, self.path)):
            run = read_run(folder)
            if self._overwrite or not run or run.lineage.starter or not _has_weights(folder):
                continue
            if run.status == "training":
                return f"{folder} holds an unfinished run. Continue it with --from_resume 1, or give --overwrite."
            return f"{folder} is already in use. Choose another --save_weight, or replace it with --overwrite."
        return None

    def begin(self, run: Run) -> Path:
        """Start a new run, and return the folder to work in. Whatever weights are here stay until `commit`."""
        work = self.staging if _has_weights(self.path) else self.path
        remove(self.staging)
        for entry in own_entries(work):
            if entry.name != RUN_FILE:  # Without that file, the folder would not be known as Kindling's.
                remove(entry)
        run.write(work)
        self._has_begun = True
        note_sources(work)
        if work == self.staging:
            self._discard_staging_without_progress()
            log.info(f"{self.path} stays as it is until this run has finished. The run works in {self.staging}.")
        return work

    def resume(self, run: Run) -> Path:
        """Continue the latest run, and return the folder to work in. A finished model is extended in a copy."""
        previous = read_run(self.latest)
        if self.latest == self.staging or (previous and previous.status == "training"):
            run.write(self.latest)
            self._has_begun = True
            return self.latest
        remove(self.staging)
        with atomic_write(self.staging) as temporary:
            run.write(temporary)
            for entry in own_entries(self.path):
                copy = temporary / entry.relative_to(self.path)
                if entry.is_dir():
                    shutil.copytree(entry, copy)
                elif entry.name in (METRICS, SAMPLES, SAMPLE_FILE, REPLAY_FILE):
                    shutil.copy(entry, copy)
        self._has_begun = True
        self._discard_staging_without_progress()
        return self.staging

    def commit(self) -> None:
        """Move a finished run from the staging folder into place."""
        note_sources(self.latest)  # A run that continued an adapter needs that one's base, which only its files name.
        if self.latest == self.path:
            return
        if dependent := self._dependent():  # It has appeared while this run was training.
            raise UserError(f"{dependent} The new model is in {self.staging}; --from_resume 1 then moves it in.")
        commit_replacement(self.path)

    def _dependent(self) -> str | None:
        dependent = describe_dependent(self.path, self.path.parent, self._remade) if _has_weights(self.path) else None
        return dependent and f"{dependent}, or choose another --save_weight."

    def _discard_staging_without_progress(self) -> None:
        """If the run fails before it has saved anything of its own, leave no trace of it.

        After a full disk its run.json stays, so that --from_resume finds this run and not the one before it.
        """
        first_checkpoint = latest_checkpoint(self.staging)
        first_best = _best_step(self.staging)

        def discard(_kind: object, error: BaseException | None, _traceback: object) -> None:
            run = None if is_being_replaced(self.path) else read_run(self.staging)
            progress = (latest_checkpoint(self.staging), _best_step(self.staging))
            has_nothing = run and run.status == "training" and progress == (first_checkpoint, first_best)
            if has_nothing and not _is_disk_full(error):
                remove(self.staging)

        self._open.push(discard)


def check_deletable(folder: Path, save_dirs: Iterable[Path]) -> None:
    if folder.is_symlink() or not read_run(folder):
        raise UserError(f"{folder} is a link, or was not written by Kindling. Delete it yourself, if you mean to.")
    if is_locked(folder):
        raise UserError(f"A run is writing to {folder}. Stop it first.")
    for save_dir in save_dirs:
        if dependent := describe_dependent(folder, save_dir, with_toys=True):
            raise UserError(f"{dependent}.")


def delete_run(folder: Path, save_dirs: Iterable[Path]) -> list[Path]:
    """Delete what Kindling wrote in the folder, unless something in `save_dirs` needs it.

    Return the user's own files there, which stay.
    """
    check_deletable(folder, save_dirs)
    with exclusive(folder, f"A run is writing to {folder}. Stop it first."):
        if read_run(staging_folder(folder)):
            remove(staging_folder(folder))
        # After a crash in between, what is left is not taken for a model, and is still known to be Kindling's.
        for entry in sorted(
            own_entries(folder), key=lambda path: (path.name not in CONFIG_FILES, path.name == RUN_FILE)
        ):
            remove(entry)
        for directory in (folder / "checkpoints", folder):
            with suppress(OSError):  # It is absent, or holds the user's files.
                directory.rmdir()
    return sorted(folder.glob("*"))


def latest_checkpoint(folder: Path) -> Path | None:
    return max(folder.glob("checkpoints/step-*"), default=None)


def _is_disk_full(error: BaseException | None) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EFBIG)


def _best_step(folder: Path) -> int:
    best = read_run(folder / BEST)
    return best.position.step if best else 0


def _has_files(folder: Path) -> bool:
    return any(folder.glob("[!.]*"))


def _has_weights(folder: Path) -> bool:
    """Return whether the folder holds anything that took training to make."""
    run = read_run(folder)
    return bool(run and (run.status != "training" or latest_checkpoint(folder) or _best_step(folder)))
