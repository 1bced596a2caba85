"""Find the model that a user names: a stage under the save folder, or any folder."""

from pathlib import Path

from ..device.errors import UserError
from ..device.runtime import Runtime
from .folder import LanguageModel, SavedModel, open_folder
from .lineage import read_run


class ModelNotFound(UserError):
    """Nothing goes by that name, as opposed to something that is there but cannot be used."""


def load(
    reference: str | Path, device: str = "auto", dtype: str = "auto", save_dir: str | Path = "out"
) -> LanguageModel:
    """A model ready to generate with."""
    runtime = Runtime.choose(device, dtype)
    return open_model(str(reference), Path(save_dir)).load(runtime)


def open_model(reference: str, save_dir: Path) -> SavedModel:
    for folder in (save_dir / reference, Path(reference).expanduser()):
        run = read_run(folder)
        if run and run["status"] == "training":
            checkpoints = sorted(folder.glob("checkpoints/step-*"))
            instead = f", or name its checkpoint {checkpoints[-1]}" if checkpoints else ""
            raise UserError(f"The run in {folder} has not finished. Continue it with --from_resume 1{instead}.")
        if (folder / "config.json").is_file():
            return open_folder(folder)
    found = ", ".join(folder.name for folder in list_models(save_dir)) or "none yet; `kindling quickstart` makes one"
    raise ModelNotFound(f"There is no model {reference!r}, as a folder or under {save_dir}. Models there: {found}.")


def list_models(save_dir: Path) -> list[Path]:
    """The models under `save_dir`, newest first."""
    configs = [path for path in save_dir.glob("*/config.json") if not path.parent.name.startswith(".")]
    return [path.parent for path in sorted(configs, key=lambda path: path.stat().st_mtime, reverse=True)]
