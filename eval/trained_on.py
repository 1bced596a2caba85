"""Remember which records a model was trained on, in every stage so far. Only hashes of their prompts are kept."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..base.errors import UserError
from ..base.files import atomic_write
from ..dataset.settings import SplitSettings
from ..formats.replacement import BEST
from ..formats.run import read_run

FILE = "trained_on.npy"


def run_folder(folder: Path) -> Path:
    """Return the folder that describes a model's data. Checkpoints and the best weights use their run's."""
    if folder.name == BEST and not (folder / FILE).is_file():
        return folder.parent
    return folder.parent.parent if folder.parent.name == "checkpoints" else folder


def training_data(folder: Path) -> SplitSettings | None:
    """Return the data settings of the run that saved the model, or None if no run on the user's data did."""
    run = read_run(folder)
    if not run or not run.settings.get("data_path"):
        return None
    stored: dict[str, Any] = {"data_version": 1}
    for key in SplitSettings.flags().keys() & run.settings.keys():
        value = run.settings[key]
        stored[key] = tuple(value) if isinstance(value, list) else value
    return SplitSettings(**stored)


def read_trained_on(folder: Path) -> NDArray[np.int64] | None:
    """Return the hashes, or None for a model that has none."""
    folder = run_folder(folder)
    if not (folder / FILE).is_file():
        return None
    try:
        hashes: NDArray[np.int64] = np.load(folder / FILE)
    except (ValueError, EOFError):
        raise UserError(f"{folder / FILE} is damaged. Restore it from a copy, or remove it.") from None
    return hashes


def write_trained_on(folder: Path, hashes: ArrayLike, earlier: NDArray[np.int64] | None) -> None:
    with atomic_write(folder / FILE) as temporary, temporary.open("wb") as file:
        np.save(file, np.unique(hashes) if earlier is None else np.union1d(earlier, hashes))
