"""Where a model came from, as kept in the run.json beside its weights."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..device.errors import UserError
from .storage import read_json

RUN_FILE = "run.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Lineage:
    origin: str | None = None  # The outside model that it all started from, if any.
    stages: list[dict[str, Any]] = field(default_factory=list)  # Each finished stage: its data, length and measures.
    starter: bool = False  # Made from the starter data alone: a toy, which a later run may replace.
    chats: bool = False  # Has been tuned on conversations.
    length: int | None = None  # The longest rows that it was trained on, if it was trained here from the start.
    tools: list[str] = field(default_factory=list)  # The names of the tools that it was shown.


def read_run(folder: Path) -> dict[str, Any] | None:
    """The folder's run.json, or None for a folder that Kindling did not write."""
    if not (folder / RUN_FILE).is_file():
        return None
    run = read_json(folder / RUN_FILE)
    if not isinstance(run.get("format_version"), int):
        return None
    check_format(run["format_version"], folder)
    return run


def check_format(version: int, path: Path) -> None:
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} is in format {version}, and this Kindling reads up to {FORMAT_VERSION}. Upgrade Kindling."
        )
