"""The flags that say what to read, and what to hold out."""

import os
from dataclasses import dataclass
from typing import ClassVar

from ..base.errors import UserError
from ..base.settings import Settings, setting
from .files.paths import Files, find_files

# Of data that comes in splits, the first of these that it has is read.
TRAINING = ("train", "validation", "test")
VALIDATION = ("validation", "test", "train")
EVALUATION = ("test", "validation", "train")
NOT_IN_CACHE_KEY = ("data_path", "num_workers")  # The cache knows files by their content.


@dataclass(frozen=True, kw_only=True)
class DataSettings(Settings):
    TITLE = "Data"
    DEFAULT_SPLITS: ClassVar[tuple[str, ...]] = EVALUATION

    data_path: tuple[str, ...] = setting(
        (), "files, folders, globs, or a Hugging Face dataset's owner/name; PATH:3 gives a path the mixing weight 3"
    )
    columns: str | None = setting(None, "which fields to read, such as prompt=Body,response=answers.0.text")
    system: str | None = setting(None, "the system prompt of every record that has none of its own; '' for none")
    split: str | None = setting(
        None,
        "which of the data's own splits to read; by default train for training, and test for evaluation",
        choices=(*TRAINING, "all"),
    )
    sheet: str | None = setting(None, "the sheet to read, in a workbook that has several")
    encoding: str | None = setting(None, "the encoding of files that are not Unicode; by default it is detected")
    skip_bad_rows: bool = setting(False, "skip and count malformed records, instead of stopping at the first")
    calculator_calls: bool = setting(
        False, "turn GSM8K's <<6*7=42>> annotations into tool calls, instead of dropping them"
    )
    num_workers: int = setting(0, "threads that tokenize the data; 0 uses every core", least=0)

    def files(self) -> Files:
        if self.num_workers:
            os.environ["RAYON_NUM_THREADS"] = str(self.num_workers)  # The only way to tell the tokenizers library.
        return find_files(self.data_path)

    @property
    def reading(self) -> tuple[object, ...]:
        """The settings that decide which records are read from the files. They are part of the cache key."""
        return tuple(getattr(self, name) or None for name in DataSettings.flags() if name not in NOT_IN_CACHE_KEY)


@dataclass(frozen=True, kw_only=True)
class SplitSettings(DataSettings):
    DEFAULT_SPLITS = TRAINING

    val_path: tuple[str, ...] = setting((), "validation files or folders; by default some of the data is held out")
    val_fraction: float | None = setting(
        None, "the fraction to hold out for validation; by default 5%, up to 200 kB", least=0, most=0.5
    )
    data_version: int = setting(
        2, "the rules by which data is split and cut; a resumed run keeps those that it began with", least=1, most=2
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.val_path and self.val_fraction is not None:
            raise UserError("--val_path and --val_fraction both choose the held-out data. Give one of them.")

    def held_out_files(self) -> Files:
        files = find_files(self.val_path)
        if any(files.weights):
            raise UserError("--val_path takes no weights, since all of it is evaluated. Leave them out.")
        return files
