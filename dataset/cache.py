"""The token cache. Data is tokenized once and then memory-mapped, so it may be larger than memory."""

import hashlib
import struct
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from ..base.errors import UserError
from ..base.files import TEMP_PREFIX, atomic_write, read_json, remove, write_json
from .files.file_types import suffix
from .files.paths import MIN_FILE_AGE, Files
from .fingerprints import FINGERPRINT
from .stats import ReadStats
from .tokenizing import TokenizedRecord

VERSION = 7  # Raise it whenever the same files would give other tokens, or the format of an entry changes.
SIZES_FILE = "sizes.json"
# The index has one entry per record: where its tokens are, then the fields of TokenizedRecord that follow loss_mask.
SIZES = [(name, "i") for name in ("length", "prompt_len", "max_len", "num_bytes", "source")]
INDEX = np.dtype([("start", "q"), *SIZES, ("content_hash", "q"), *FINGERPRINT])


@dataclass(frozen=True)
class Tokens:
    """A tokenized dataset."""

    ids: NDArray[np.unsignedinteger]  # The token ids of all records, concatenated.
    loss_mask: NDArray[np.uint8]  # One value per token; empty for plain text.
    index: NDArray[np.void]  # One entry per record.
    stats: ReadStats = field(default_factory=ReadStats)


@dataclass(frozen=True)
class Cache:
    """A folder of results that are computed from data files, keyed by the files' content."""

    root: Path

    def fingerprint(self, files: Files) -> str:
        """Return a hash of the files' content, which therefore survives a move or a copy.

        The hash is saved and reused until one of the files is touched.
        """
        stats = [(file.path.resolve(), file.path.stat()) for file in files.found]
        state = [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino) for path, stat in stats]
        saved = self.root / f"files-{_hash(state)}.json"
        with suppress(UserError, KeyError):
            return str(read_json(saved)["fingerprint"])
        old_enough = all(time.time() - max(stat.st_mtime, stat.st_ctime) > MIN_FILE_AGE for _, stat in stats)
        digest = hashlib.sha256()
        for path, _ in stats:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        fingerprint = digest.hexdigest()[:16]
        if old_enough:
            write_json(saved, {"fingerprint": fingerprint})
        return fingerprint

    def data_fingerprint(self, files: Files, held_out: Files, system: str | None = None) -> str:
        """Return the fingerprint of a run's files, their weights and its system prompt. Resume checks it."""
        fingerprint = self.fingerprint(files)
        if any(files.weights):
            fingerprint += f":{files.weights}"
        if held_out.found:
            fingerprint += f"+{self.fingerprint(held_out)}"
        if system:
            fingerprint += f" system {_hash(system)}"
        return fingerprint

    def get_or_build(self, files: Files, key: object, build: Callable[[Path], None]) -> Path:
        """Return the folder for these files and this key, calling `build` to fill it if it does not exist.

        The folder appears only once it is complete. A second run that needs it waits for the first to finish.
        """
        kinds = [(suffix(file.path), *file[1:]) for file in files.found]
        folder = self.root / _hash((VERSION, self.fingerprint(files), kinds, key))
        self.root.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not _is_complete(folder):
                for stale in (folder, *self.root.glob(f"{TEMP_PREFIX}*-{folder.name}")):
                    remove(stale)
                with atomic_write(folder) as temporary:
                    temporary.mkdir()
                    build(temporary)
                    write_json(temporary / SIZES_FILE, {file.name: file.stat().st_size for file in temporary.iterdir()})
        return folder


def write_tokens(folder: Path, records: Iterable[TokenizedRecord], stats: ReadStats, vocab_size: int) -> None:
    """Write the records to a cache folder. `stats` is written last, since it fills up as `records` is consumed."""
    id_type = "H" if vocab_size <= 1 << 16 else "I"  # uint16 or uint32
    with (
        (folder / "ids").open("wb") as ids,
        (folder / "loss_mask").open("wb") as loss_mask,
        (folder / "index").open("wb") as index,
    ):
        start = 0
        for record in records:
            ids.write(struct.pack(f"={len(record.ids)}{id_type}", *record.ids))
            loss_mask.write(record.loss_mask)
            index.write(np.array((start, len(record.ids), *record[2:-1], *record.fingerprint), INDEX).tobytes())
            start += len(record.ids)
    write_json(folder / "summary.json", {"id_type": id_type, "stats": vars(stats)})


def read_tokens(folder: Path) -> Tokens:
    summary = read_json(folder / "summary.json")
    return Tokens(
        ids=_memory_map(folder / "ids", np.dtype(summary["id_type"])),
        loss_mask=_memory_map(folder / "loss_mask", np.dtype(np.uint8)),
        index=_memory_map(folder / "index", INDEX),
        stats=ReadStats(**summary["stats"]),
    )


def _is_complete(folder: Path) -> bool:
    try:
        return all((folder / name).stat().st_size == size for name, size in read_json(folder / SIZES_FILE).items())
    except (UserError, FileNotFoundError):
        return False


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]


def _memory_map(path: Path, dtype: np.dtype) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, mode="r")) if path.stat().st_size else np.empty(0, dtype)
