"""Expand the paths that a user gives (files, folders, globs and Hub paths) into a list of files."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ...base.errors import UserError
from ...base.files import RUN_FILE
from .file_types import CODE_SUFFIXES, SUPPORTED_SUFFIXES, data_files, documentation_files, suffix
from .hub_datasets import download_dataset, is_bare_name
from .split_names import splits_of_files

# A folder with one of these in it holds a model, is a --save_dir, or is a virtual environment.
OUTPUT_SIGNS = (RUN_FILE, "*.safetensors", ".cache/*.lock", "starter_data", "pyvenv.cfg")
GENERATED_FOLDERS = ("node_modules", "__pycache__")
MIN_FILE_AGE = 3  # In seconds. Some disks keep time in steps of two seconds, so a younger file could change unnoticed.


class File(NamedTuple):
    path: Path
    source: int  # The index of the given path that it comes from.
    explicit: bool  # Whether the user named this very file, rather than a folder or a glob that has others too.
    split: str | None = None  # Such as "train", if the files come divided into splits.
    documentation: bool = False  # Whether it describes the data beside it, as a README does.


@dataclass(frozen=True)
class Files:
    found: list[File] = field(default_factory=list)
    unsupported: list[Path] = field(default_factory=list)  # Files and folders that hold no data to read.
    sources: list[str] = field(default_factory=list)  # The paths as they were given.
    weights: list[float | None] = field(default_factory=list)  # One for each source.

    def unread(self, skipped: Sequence[int]) -> list[Path]:
        """Return every file that was not read, given the indices in `found` of those that a reader skipped."""
        return [*self.unsupported, *(self.found[index].path for index in skipped)]


def find_files(names: Sequence[str]) -> Files:
    """Return the files that these paths stand for. A path may end in a mixing weight, as in books/:3."""
    files = Files()
    for source, given in enumerate(names):
        name, weight = split_weight(given)
        declared_splits = _locate(name)
        paths = list(declared_splits)
        explicit = len(paths) == 1 and not paths[0].is_dir()
        if explicit and not paths[0].is_file():
            raise UserError(f"{paths[0]} is a pipe or a device, and data is read more than once. Save it as a file.")
        found, unsupported = (paths, []) if explicit else data_files(list(_expand_folders(paths)))
        if not found:
            contents = f" It has {format_paths(unsupported)}." if unsupported else ""
            raise UserError(
                f"{name} holds no file to train on.{contents} "
                f"Kindling reads {', '.join(SUPPORTED_SUFFIXES)} and source code, also as .gz."
            )
        documentation = documentation_files(found)
        data = [path for path in found if path not in documentation and suffix(path) not in CODE_SUFFIXES]
        splits = dict(zip(data, splits_of_files(data), strict=True))
        for path in found:
            split = declared_splits.get(path) or splits.get(path)
            files.found.append(File(path, source, explicit, split, path in documentation))
        files.unsupported.extend(unsupported)
        files.sources.append(name)
        files.weights.append(weight)
    _mark_named_splits(files)
    return files


def local_files(name: str) -> list[Path]:
    """Return all that a file, a folder or a glob on this machine stands for. Nothing is downloaded."""
    return list(_expand_folders(_expand_glob(name)))


def _locate(name: str) -> dict[Path, str | None]:
    """Return the files and folders that one path stands for, each with its split if a dataset's card gives one."""
    if name.startswith("hf://"):
        return download_dataset(name)
    try:
        return dict.fromkeys(_expand_glob(name))
    except UserError as missing:
        if not is_bare_name(name):
            raise
        try:
            return download_dataset(name)
        except UserError as error:
            raise UserError(f"{missing} If it names a dataset: {error}") from None


def _mark_named_splits(files: Files) -> None:
    """Treat a training file and a test file that are named together as a folder, since a shell expands data/* so."""
    if any(files.weights) or not files.found or not all(file.explicit for file in files.found):
        return
    splits = splits_of_files([file.path for file in files.found])
    if "test" in splits:
        files.found[:] = [file._replace(split=split) for file, split in zip(files.found, splits, strict=True)]


def split_weight(given: str) -> tuple[str, float | None]:
    """Split PATH:WEIGHT into its two parts. The weight is None if there is none, or if the whole is a real path."""
    weighted = re.fullmatch(r"(.+):(-?(?:\d+\.?\d*|\.\d+))", given)
    if not weighted or Path(given).expanduser().exists():
        return given, None
    if not 0 < float(weighted[2]) < 1e9:
        raise UserError(f"The weight in {given} must be above 0, and below a billion. Change it, or leave it out.")
    return weighted[1], float(weighted[2])


def format_paths(paths: Sequence[Path]) -> str:
    return ", ".join(map(str, paths[:10])) + (f" and {len(paths) - 10:,} more" if len(paths) > 10 else "")


def _expand_glob(name: str) -> list[Path]:
    """Return the paths that match a glob. A path that exists is never taken as a glob, even with brackets in it."""
    path = Path(name).expanduser()
    if name and path.exists():
        return [path]
    paths = [Path(match) for match in sorted(glob.glob(str(path), recursive=True))] if name else []  # noqa: PTH207
    if not (matched := set(paths)):
        raise UserError(f"There is no file or folder {name!r}. Check the path; it is read from {Path.cwd()}.")
    return [path for path in paths if matched.isdisjoint(path.parents)]


def _expand_folders(paths: list[Path]) -> Iterator[Path]:
    for path in paths:
        is_searched = path.is_dir() and (len(paths) == 1 or not _holds_output(path))
        yield from sorted(_walk(path)) if is_searched else [path]


def _holds_output(folder: Path) -> bool:
    return folder.name in GENERATED_FOLDERS or any(any(folder.glob(pattern)) for pattern in OUTPUT_SIGNS)


def _walk(folder: Path) -> Iterator[Path]:
    """Yield the files under a folder, except hidden ones.

    A folder of Kindling's output is yielded whole. So is a link to a folder, since it may loop.
    """
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith((".", "__MACOSX", "~$")):
                continue
            if entry.is_dir(follow_symlinks=False) and not _holds_output(Path(entry.path)):
                yield from _walk(Path(entry.path))
            else:
                yield Path(entry.path)
