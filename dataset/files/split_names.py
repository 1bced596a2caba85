"""Tell which of a dataset's own splits (train, validation or test) a file or a row belongs to."""

import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

from .file_types import PROSE_SUFFIXES, suffix

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
SPLIT_FIELDS = ("split", "Split", "SPLIT", "data_split", "partition")
SHARD = re.compile(r"-\d+-of-\d+.*")  # As in train-00000-of-00002-a1b2c3.


class RowInSplit(NamedTuple):
    """A row that its file lists under the name of a split."""

    value: Any
    split: str


class _Name(NamedTuple):
    split: str | None
    bare: bool  # Whether the split's name is all that the file or its folder is called.
    other_words: tuple[str, ...]


def split_of_row(value: Any) -> tuple[Any, str | None]:
    """Return a row's value, and the split that its place in the file or its `split` column gives."""
    if isinstance(value, RowInSplit):
        return value
    if isinstance(value, dict):
        for name in SPLIT_FIELDS:
            if isinstance(word := value.get(name), str):
                return value, SPLIT_WORDS.get(word.strip().lower())
    return value, None


def splits_of_files(paths: Sequence[Path]) -> list[str | None]:
    """Return the split of each of a dataset's files, or None for each if their names show no splits.

    A story may be called the-big-test.md, so the word alone is not enough. It has to be the whole name, or the only
    difference from another file's. A table or a JSON file may also just lie beside a training file.
    """
    folders = [path.absolute().parent.parts for path in paths]
    shared = len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*folders, strict=False))))
    names = [_parse_name(Path(*folder[shared:], path.name)) for folder, path in zip(folders, paths, strict=True)]
    siblings: dict[tuple[str, ...], set[str | None]] = {}
    for name in names:
        siblings.setdefault(name.other_words, set()).add(name.split)
    clear = [name.bare or len(siblings[name.other_words]) > 1 for name in names]
    has_train = any(is_clear and name.split == "train" for name, is_clear in zip(names, clear, strict=True))
    splits: list[str | None] = []
    for path, name, is_clear in zip(paths, names, clear, strict=True):
        counts = (is_clear and has_train) if suffix(path) in PROSE_SUFFIXES else (is_clear or has_train)
        splits.append(name.split if counts and name.split else "train")
    return splits if len(set(splits)) > 1 else [None] * len(paths)


def _parse_name(path: Path) -> _Name:
    """Find the name of a split in a relative path. The file's own name counts before its folders'."""
    stem = SHARD.sub("", path.name.lower().removesuffix(".gz").removesuffix(suffix(path)))
    parts = [re.findall(r"[^\W\d_]+", part.lower()) for part in (*path.parent.parts, stem)]
    other_words = tuple(word for words in parts for word in words if word not in SPLIT_WORDS)
    for words in reversed(parts):
        if named := [word for word in words if word in SPLIT_WORDS]:
            return _Name(SPLIT_WORDS[named[-1]], len(words) == 1, other_words)
    return _Name(None, False, other_words)
