"""Read and write files safely: writes are atomic, and a read that fails names the file."""

import glob
import json
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import UserError

TEMP_PREFIX = ".draft-"
RUN_FILE = "run.json"  # It marks a folder that Kindling wrote.


@contextmanager
def temporary_path(near: Path) -> Iterator[Path]:
    """Yield an unused path beside `near`, for a file or a folder. Whatever is left there afterward is removed."""
    near.parent.mkdir(parents=True, exist_ok=True)
    path = near.with_name(f"{TEMP_PREFIX}{uuid.uuid4().hex[:8]}-{near.name}")
    try:
        yield path
    finally:
        remove(path)


@contextmanager
def atomic_write(target: Path) -> Iterator[Path]:
    """Yield a temporary path that is renamed to `target` if the block succeeds.

    A crash or a full disk therefore never leaves `target` half written.
    """
    with temporary_path(target) as path:
        yield path
        written = path.rglob("*") if path.is_dir() else [path]
        for file in written:
            _fsync(file)
        path.replace(target)
        sync_folder(target.parent)


def sync_folder(folder: Path) -> None:
    """Make the renames in a folder survive a power cut."""
    _fsync(folder)


def remove_leftovers(target: Path) -> None:
    """Remove the temporary files that a killed process left while it wrote `target`."""
    for leftover in target.parent.glob(f"{TEMP_PREFIX}{'?' * 8}-{glob.escape(target.name)}"):
        remove(leftover)


def remove(path: Path) -> None:
    """Remove a file, a link or a whole folder, if it exists."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_json(path: Path, value: object, indent: int | None = 2) -> None:
    with atomic_write(path) as temporary:
        text = json.dumps(value, indent=indent, ensure_ascii=False) + "\n"
        # A file name that is not UTF-8 has lone surrogates. Escaped like this, they are JSON and read back the same.
        temporary.write_text(text, encoding="utf-8", errors="backslashreplace")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path} is missing. Copy or download the whole folder again.") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON ({error}). Copy or download it again.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold a JSON object. Copy or download it again.")
    return value


def _fsync(path: Path) -> None:
    if sys.platform == "win32" and path.is_dir():
        return  # Windows cannot open a folder.
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
