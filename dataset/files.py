"""From what a user gives as a path to the files that it stands for."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ..device.errors import UserError
from ..model.hub import download

TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab")
READ_SUFFIXES = (*TEXT_SUFFIXES, *JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet", ".pq")
HUB_PATH = re.compile(r"hf://datasets/(?P<name>[^/@]+/[^/@]+)(@(?P<revision>[^/]+))?/(?P<path>.+?)/*")


class File(NamedTuple):
    path: Path
    source: int  # Which of the given paths it comes from.
    named: bool  # Rather than found in a folder.


@dataclass(frozen=True)
class Files:
    found: list[File] = field(default_factory=list)
    unread: list[Path] = field(default_factory=list)  # In a folder that was given, but of a kind that is not read.
    sources: list[str] = field(default_factory=list)
    weights: list[float | None] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(file.path.stat().st_size for file in self.found)


def find_files(names: Sequence[str]) -> Files:
    files = Files()
    for source, given in enumerate(names):
        name, weight = split_weight(given)
        paths = _download(name) if name.startswith("hf://") else _expand(name)
        found = [file for path in paths for file in _files_at(path, source, len(paths) == 1, files.unread)]
        if not found:
            others = f" It has {list_paths(files.unread)}." if files.unread else ""
            raise UserError(
                f"{name} holds no file to train on.{others} Kindling reads {', '.join(READ_SUFFIXES)}, also as .gz."
            )
        files.found.extend(found)
        files.sources.append(name)
        files.weights.append(weight)
    return files


def split_weight(given: str) -> tuple[str, float | None]:
    weighted = re.fullmatch(r"(.+):(-?(?:\d+\.?\d*|\.\d+))", given)
    if not weighted or Path(given).expanduser().exists():
        return given, None
    if not 0 < float(weighted[2]) < 1e9:
        raise UserError(f"The weight in {given} must be above 0, and below a billion. Change it, or leave it out.")
    return weighted[1], float(weighted[2])


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def list_paths(paths: Sequence[Path]) -> str:
    return ", ".join(map(str, paths[:10])) + (f" and {len(paths) - 10:,} more" if len(paths) > 10 else "")


def _expand(name: str, root: Path = Path()) -> list[Path]:
    """A name that exists is never a pattern, even with brackets in it."""
    path = root / Path(name).expanduser()
    if name and path.exists():
        return [path]
    matches = sorted(glob.glob(str(Path(name).expanduser()), root_dir=root, recursive=True)) if name else []  # noqa: PTH207
    paths = [root / match for match in matches]
    folders = set(paths)
    if outermost := [path for path in paths if folders.isdisjoint(path.parents)]:
        return outermost
    raise UserError(f"There is no file or folder {name!r}. Check the path; it is read from {Path.cwd()}.")


def _download(name: str) -> list[Path]:
    parts = HUB_PATH.fullmatch(name)
    if not parts or ".." in parts["path"].split("/") or parts["path"].startswith(("/", "~")):
        raise UserError(f"{name} should name files of a dataset, as in hf://datasets/owner/name/data/train-*.parquet.")
    pattern = parts["path"].replace("**/", "*")  # The Hub's * crosses folders.
    root = download(parts["name"], [pattern, f"{pattern}/*"], parts["revision"], kind="dataset")
    try:
        return _expand(parts["path"], root)
    except UserError:
        raise UserError(f"{parts['name']} has no {parts['path']}. Look at its files on Hugging Face.") from None


def _files_at(path: Path, source: int, alone: bool, unread: list[Path]) -> Iterator[File]:
    """A file that is named on its own is tried whatever its extension."""
    if alone and not path.is_dir():
        if not path.is_file():
            raise UserError(f"{path} is a pipe or a device, and data is read more than once. Save it as a file.")
        yield File(path, source, named=True)
        return
    for file in sorted(_visible(path)) if path.is_dir() else [path]:
        if file.is_file() and suffix(file) in READ_SUFFIXES:
            yield File(file, source, named=False)
        else:
            unread.append(file)


def _visible(folder: Path) -> Iterator[Path]:
    """A link to a folder is not followed, since it may lead in a circle."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.name.startswith((".", "__MACOSX", "~$")):
                yield from _visible(Path(entry.path)) if entry.is_dir(follow_symlinks=False) else [Path(entry.path)]
