"""Delete a model or an unfinished run, by the rules that apply to replacing one."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ...base.errors import UserError
from ...base.files import RUN_FILE, remove
from ...formats.lineage import read_run
from ...formats.replacement import CONFIG_FILES, own_entries, staging_folder
from .dependents import describe_dependent
from .locks import exclusive


def delete_run(folder: Path, save_dirs: Iterable[Path]) -> list[Path]:
    """Delete what Kindling wrote in the folder, unless something in `save_dirs` needs it.

    Return the user's own files there, which stay.
    """
    if folder.is_symlink() or not read_run(folder):
        raise UserError(f"{folder} is a link, or was not written by Kindling. Delete it yourself, if you mean to.")
    with exclusive(folder, f"A run is writing to {folder}. Stop it first."):
        for save_dir in save_dirs:
            if dependent := describe_dependent(folder, save_dir, with_toys=True):
                raise UserError(f"{dependent}.")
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
