"""Remember which records a model was trained on, in every stage so far. Only hashes of their prompts are kept."""

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..base.errors import UserError
from ..base.files import atomic_write
from ..formats.replacement import BEST

FILE = "trained_on.npy"


def read_trained_on(folder: Path) -> NDArray[np.int64] | None:
    """Return the hashes, or None for a model that has none. Checkpoints and the best weights use their run's."""
    if folder.name == BEST and not (folder / FILE).is_file():
        folder = folder.parent
    elif folder.parent.name == "checkpoints":
        folder = folder.parent.parent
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
