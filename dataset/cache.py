"""The token cache: tokenise once, then map the result into memory, so that data larger than memory trains too."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from ..model.storage import DRAFT_PREFIX, draft, read_json, remove, write_json
from .encoding import Encoded

# `lead` counts the tokens before the first trained one.
INDEX = np.dtype([(name, np.int64) for name in ("start", "length", "lead", "prompt", "content", "size")])


@dataclass(frozen=True)
class Tokens:
    ids: NDArray[np.unsignedinteger]  # Every record's tokens, end to end.
    trained: NDArray[np.bool_]  # Beside `ids`; empty for plain text.
    index: NDArray[np.void]  # One entry for each record.
    notes: Counter[str] = field(default_factory=Counter)


def cached_tokens(folder: Path, vocabulary: int, encode: Callable[[Counter[str]], Iterable[Encoded]]) -> Tokens:
    """The folder appears only once it is whole, and a second run that needs it waits for the first to finish it."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    kind = np.dtype(np.uint16 if vocabulary <= 1 << 16 else np.uint32)
    with FileLock(folder.with_suffix(".lock")):
        if not _is_whole(folder):
            for stale in (folder, *folder.parent.glob(f"{DRAFT_PREFIX}*-{folder.name}")):
                remove(stale)
            with draft(folder) as temporary:
                _build(temporary, kind, encode)
    ids, trained, index = (
        _map(folder / name, dtype) for name, dtype in (("ids", kind), ("trained", bool), ("index", INDEX))
    )
    return Tokens(ids, trained, index, Counter(read_json(folder / "summary.json")["notes"]))


def _build(folder: Path, kind: np.dtype, encode: Callable[[Counter[str]], Iterable[Encoded]]) -> None:
    folder.mkdir()
    notes: Counter[str] = Counter()
    with (
        (folder / "ids").open("wb") as ids,
        (folder / "trained").open("wb") as trained,
        (folder / "index").open("wb") as index,
    ):
        start = 0
        for record in encode(notes):
            ids.write(array(kind.char, record.ids))
            trained.write(bytes(record.trained or ()))
            lead = record.trained.index(True) if record.trained else 0
            index.write(array("q", (start, len(record.ids), lead, record.prompt, record.content, record.size)))
            start += len(record.ids)
    write_json(
        folder / "summary.json",
        {"bytes": {file.name: file.stat().st_size for file in folder.iterdir()}, "notes": notes},
    )


def _is_whole(folder: Path) -> bool:
    if not (folder / "summary.json").is_file():
        return False
    sizes = read_json(folder / "summary.json")["bytes"]
    return all((folder / name).is_file() and (folder / name).stat().st_size == size for name, size in sizes.items())


def _map(path: Path, dtype: np.dtype | type) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, mode="r")) if path.stat().st_size else np.empty(0, dtype)
