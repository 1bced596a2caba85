"""Keep uploaded files under --save_dir, where a run can read them again when it is resumed."""

import hashlib
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from ...base.errors import UserError
from ...base.files import atomic_write
from .catalog import UPLOADS

ID_LENGTH = 10


def keep_upload(root: Path, uploaded: Sequence[str | Path] | None) -> str:
    """Copy the files into a folder that is named for their contents, and return that name, or "" if there are none."""
    if not uploaded:
        return ""
    files = [Path(file) for file in uploaded]
    digest = hashlib.sha256()
    for path in sorted(files, key=lambda path: path.name):
        with path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    upload_id = digest.hexdigest()[:ID_LENGTH]
    folder = root / UPLOADS / upload_id
    if not folder.exists():
        with atomic_write(folder) as temporary:
            temporary.mkdir()
            for number, path in enumerate(files, start=1):
                # A data path gives a meaning to wildcards, to a colon and to a leading dot.
                name = re.sub(r"^\.|[*?\[\]:]", "_", path.name)
                shutil.copyfile(path, temporary / (f"{number}-{name}" if (temporary / name).exists() else name))
    return upload_id


def upload_files(root: Path, upload_id: str) -> list[Path]:
    is_id = re.fullmatch(f"[0-9a-f]{{{ID_LENGTH}}}", upload_id or "")
    return sorted((root / UPLOADS / upload_id).glob("*")) if is_id else []


def upload_path(root: Path, upload_id: str) -> Path:
    """Return the upload's only file, or its folder if it has several."""
    if not (files := upload_files(root, upload_id)):
        raise UserError("There is no such upload. Add the files again." if upload_id else "Add a file first.")
    return files[0].parent if files[1:] else files[0]
