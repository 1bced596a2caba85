"""A model's training history, which is stored in the run.json beside its weights."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from ..base.errors import UserError
from ..base.files import RUN_FILE, read_json
from .replacement import finish_replacement

FORMAT_VERSION = 1
LATER_FIELDS = ("system", "thinks", "labels", "greedy")
LINEAGE_PREFIX = "kindling."  # A GGUF file has those fields as keys with this prefix.


@dataclass(frozen=True)
class Lineage:
    """Where a model came from, and what it has been trained on."""

    origin: str | None = None  # The external model that training started from, if there was one.
    stages: list[dict[str, Any]] = field(default_factory=list)  # The data, length and metrics of each finished stage.
    starter: bool = False  # Whether it was trained only on the starter data. A later run may replace such a toy model.
    chats: bool = False  # Whether it has been fine-tuned on conversations.
    length: int | None = None  # Its longest training sequence, if Kindling trained it from scratch.
    tools: list[str] = field(default_factory=list)  # The names of the tools that it saw in training.
    system: str | None = None  # The system prompt that it was trained with. It gets that one unless given another.
    thinks: bool = False  # Whether most of the conversations that it was last fine-tuned on had reasoning.
    labels: list[str] = field(default_factory=list)  # If it is a classifier, all the replies that it may give.
    greedy: bool = False  # Whether its answers are exact ones, which sampling could only spoil.

    @property
    def is_greedy(self) -> bool:
        """Whether it takes the likeliest token unless it is given a temperature. A classifier always does."""
        return self.greedy or bool(self.labels)

    def choose_system(self, given: str | None) -> str | None:
        """Return the system prompt to use: the given one, or else the model's own. A blank one asks for none."""
        if given is None:
            return self.system
        return given if given.strip() else None

    def to_json(self) -> dict[str, Any]:
        """Return the keys of run.json that hold the lineage.

        Later fields are keys of their own, because format 1's first reader fails on a new key inside "lineage".
        """
        fields = asdict(self)
        later = {name: fields.pop(name) for name in LATER_FIELDS}
        return {"lineage": fields} | later

    @classmethod
    def from_json(cls, run: dict[str, Any]) -> Self:
        """Read the lineage from the contents of a run.json."""
        return cls(**run["lineage"] | {name: run[name] for name in LATER_FIELDS if run.get(name) is not None})


def read_run(folder: Path) -> dict[str, Any] | None:
    """Return the folder's run.json, or None for a folder that Kindling did not write."""
    finish_replacement(folder)
    if not (folder / RUN_FILE).is_file():
        return None
    run = read_json(folder / RUN_FILE)
    if not isinstance(run.get("format_version"), int):
        return None
    check_format(run["format_version"], folder)
    require_keys(run, {"stage": str, "status": str, "lineage": dict}, folder)
    require_keys(run["lineage"], {"starter": bool, "chats": bool}, folder)
    if not isinstance(run.get("system"), str | None):
        raise UserError(f"{folder / RUN_FILE} is damaged: its system is not text. Restore it from a copy.")
    labels = run.get("labels", [])
    if not (isinstance(labels, list) and all(isinstance(label, str) and label.strip() for label in labels)):
        raise UserError(f"{folder / RUN_FILE} is damaged: its labels are not a list of texts. Restore it from a copy.")
    return run


def require_keys(stored: dict[str, Any], types: dict[str, type], folder: Path) -> None:
    """Raise `UserError` if the folder's run.json, or this part of it, lacks a value of the right type for some key."""
    for key, kind in types.items():
        if not isinstance(stored.get(key), kind):
            raise UserError(f"{folder / RUN_FILE} is damaged: it has no {key}. Restore it from a copy, or remove it.")


def check_format(version: int, path: Path) -> None:
    """Raise `UserError` if a newer release of Kindling wrote the file."""
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} is in format {version}, but this Kindling reads up to {FORMAT_VERSION}. Upgrade Kindling."
        )
