"""Download a dataset from the Hugging Face Hub: the files that a path names, or all of it by its name."""

import re
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from ...base.errors import UserError
from ...formats.hub import download, is_hub_id
from .file_types import DATASET_SUFFIXES, SUPPORTED_SUFFIXES, suffix
from .split_names import SPLIT_WORDS, splits_of_files

PREFIX = "hf://datasets/"
HUB_PATH = re.compile(
    r"(?P<dataset>(?P<name>[^/@]+/[^/@]+)(@(?P<revision>refs/(convert|pr)/[^/]+|[^/]+))?)(/(?P<path>.*?))?/*"
)


def is_bare_name(name: str) -> bool:
    """Return whether a path that is not on this computer reads as owner/name, rather than as a mistyped file."""
    repository = name.partition("@")[0]
    return is_hub_id(repository) and suffix(Path(repository)) not in SUPPORTED_SUFFIXES


def download_dataset(given: str) -> dict[Path, str | None]:
    """Download what a Hub path names. Return each file or folder, with its split if the dataset's card gives one."""
    parts = HUB_PATH.fullmatch(given.removeprefix(PREFIX))
    if not parts or not (given.startswith(PREFIX) or is_bare_name(given)) or _leaves_repository(parts["path"] or ""):
        raise UserError(f"{given} should name a dataset or its files, as in {PREFIX}owner/name/data/train-*.parquet.")
    name, revision, path = parts["name"], parts["revision"], parts["path"]
    if path:
        patterns: dict[str, str | None] = {path: None}
    else:
        patterns = _declared_files(download(name, ["README.md"], revision, kind="dataset"), parts["dataset"])
    if not patterns:
        return _download_whole(name, revision, parts["dataset"])
    root = download(name, [glob for pattern in patterns for glob in _hub_globs(pattern)], revision, kind="dataset")
    found = {match: split for pattern, split in patterns.items() for match in _matches(root, pattern)}
    if not found:
        raise UserError(f"{name} has no {', '.join(patterns)}. Look at its files on Hugging Face.")
    return found


def _leaves_repository(path: str) -> bool:
    return ".." in path.split("/") or path.startswith(("/", "~"))


def _hub_globs(pattern: str) -> list[str]:
    """Return the globs for a file, or for all that is in a folder. The Hub's * crosses folders."""
    return [pattern.replace("**/", "*") + end for end in ("", "/*")]


def _matches(root: Path, pattern: str) -> list[Path]:
    if (root / pattern).exists():
        return [root / pattern]
    files = {path: path.relative_to(root).as_posix() for path in sorted(root.rglob("*")) if path.is_file()}
    return [path for path, name in files.items() if any(fnmatch(name, glob) for glob in _hub_globs(pattern))]


def _download_whole(name: str, revision: str | None, dataset: str) -> dict[Path, str | None]:
    """Download a dataset whose card lists no files. Training files in several folders are several subsets."""
    patterns = [f"*{extension}{packed}" for extension in DATASET_SUFFIXES for packed in ("", ".gz")]
    root = download(name, patterns, revision, kind="dataset")
    files = [path for path in sorted(root.rglob("*")) if suffix(path) in DATASET_SUFFIXES]
    if not files:
        raise UserError(f"{name} holds no file to train on. For its Parquet copy, give {name}@refs/convert/parquet.")
    train = (path for path, split in zip(files, splits_of_files(files), strict=True) if split == "train")
    subsets = sorted({path.relative_to(root).parts[0] for path in train if path.parent != root})
    if len(subsets) > 1:
        raise _subsets_error(dataset, subsets)
    return {root: None}


def _declared_files(root: Path, dataset: str) -> dict[str, str | None]:
    """Return the file patterns that a dataset's card lists, each with its split. Ask if it lists several subsets."""
    from huggingface_hub import metadata_load
    from yaml import YAMLError

    card = root / "README.md"
    try:
        configs = (metadata_load(card) or {}).get("configs", []) if card.is_file() else []
        subsets = [_subset_files(config) for config in configs if isinstance(config, dict)]
    except (YAMLError, ValueError, TypeError, KeyError) as error:
        raise UserError(
            f"The card of {dataset} cannot be read ({error}). Name its files: {PREFIX}{dataset}/PATH"
        ) from None
    if len(subsets) > 1:
        defaults = [config for config in configs if config.get("default") or config.get("config_name") == "default"]
        if not defaults:
            firsts = [next(iter(files), "") for files in subsets]
            raise _subsets_error(dataset, [first.rpartition("/")[0] or first for first in firsts])
        return _subset_files(defaults[0])
    return subsets[0] if subsets else {}


def _subset_files(config: dict[str, Any]) -> dict[str, str | None]:
    files: dict[str, str | None] = {}
    for entry in _as_list(config.get("data_files", [])):
        if isinstance(entry, dict):
            split = str(entry["split"])
            usual = next(filter(None, map(SPLIT_WORDS.get, re.findall("[a-z]+", split.lower()))), split)
            files |= dict.fromkeys(map(str, _as_list(entry["path"])), usual)
        else:
            files[str(entry)] = None
    return {pattern: split for pattern, split in files.items() if not _leaves_repository(pattern)}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _subsets_error(dataset: str, folders: list[str]) -> UserError:
    listed = ", ".join(folders[:20]) + (" and more" if len(folders) > 20 else "")
    return UserError(f"{dataset} has several subsets: {listed}. Choose one, as in {PREFIX}{dataset}/{folders[0]}")
