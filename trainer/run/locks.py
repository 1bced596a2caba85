"""Keep two processes from writing to one path. The system holds the lock, so a killed process leaves none behind."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ...base.errors import UserError
from ...formats.replacement import STAGING_SUFFIX

WAIT_SECONDS = 0.2  # `is_locked` holds a free lock for a moment, which must not turn a run away.


@contextmanager
def exclusive(path: Path, refusal: str) -> Iterator[None]:
    """Lock a path, or raise `UserError` with the `refusal` if another process has."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(_lock_file(path)).acquire(timeout=WAIT_SECONDS)
    except Timeout:
        raise UserError(refusal) from None
    with held:
        yield


def is_locked(path: Path) -> bool:
    """Return whether a process is writing to the path now."""
    if not _lock_file(path).exists():
        return False
    try:
        with FileLock(_lock_file(path)).acquire(timeout=0):
            return False
    except Timeout:
        return True


def locked_under(save_dir: Path) -> Iterator[Path]:
    """Yield what is being written here, or in a recipe's folder. A run locks its folder before it makes that."""
    for lock in (*save_dir.glob(".*.lock"), *save_dir.glob("[!.]*/.*.lock")):
        path = lock.with_name(lock.name[1:].removesuffix(".lock"))
        if path.name != "export" and is_locked(path):  # Exports take turns by that one.
            yield path


def _lock_file(path: Path) -> Path:
    """A folder and its staging folder share one lock."""
    return path.with_name(f".{path.name.removesuffix(STAGING_SUFFIX)}.lock")
