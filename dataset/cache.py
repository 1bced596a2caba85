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
from .fingerprints import FINGERPRINT, fingerprint, hash_bytes
from .records import text_size
from .stats import ReadStats
from .tokenizing import Tokenized

VERSION = 8  # Raise it whenever the same files would give other tokens, or the format of an entry changes.
SIZES_FILE = "sizes.json"
# The index has one entry per record: where its tokens are, and what packing and the held-out split need to know.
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
        short_digest = digest.hexdigest()[:16]
        if old_enough:
            write_json(saved, {"fingerprint": short_digest})
        return short_digest

    def data_fingerprint(self, files: Files, held_out: Files, system: str | None = None) -> str:
        """Return the fingerprint of a run's files, their weights and its system prompt. Resume checks it."""
        weights = f":{files.weights}" if any(files.weights) else ""
        validation = f"+{self.fingerprint(held_out)}" if held_out.found else ""
        return self.fingerprint(files) + weights + validation + (f" system {_hash(system)}" if system else "")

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


def write_tokens(folder: Path, records: Iterable[Tokenized], stats: ReadStats, vocab_size: int) -> None:
    """Write the records to a cache folder. `stats` is written last, since it fills up as `records` is consumed."""
    id_type = "H" if vocab_size <= 1 << 16 else "I"  # uint16 or uint32
    with (
        (folder / "ids").open("wb") as ids,
        (folder / "loss_mask").open("wb") as loss_mask,
        (folder / "index").open("wb") as index,
    ):
        start = 0
        for (record, source, _), examples in records:
            size, prints = text_size(record), fingerprint(record)
            for example in examples:
                packed = struct.pack(f"={len(example.ids)}{id_type}", *example.ids)
                ids.write(packed)
                loss_mask.write(example.loss_mask)
                sizes = (len(example.ids), example.prompt_len, example.max_len, size, source)
                # Duplicates are counted by this. A problem's answer is not among its tokens.
                content_hash = hash_bytes(packed + example.loss_mask) ^ prints.answer_hash
                index.write(np.array((start, *sizes, content_hash, *prints), INDEX).tobytes())
                start += len(example.ids)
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
