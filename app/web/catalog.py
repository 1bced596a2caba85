"""What the page lists. A browser can name only these models and runs, or a model on the Hub."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from ...base.errors import UserError
from ...device.settings import DeviceSettings
from ...formats.hub import is_hub_model
from ...formats.lookup import is_causal_lm, list_models
from ...formats.replacement import CONFIG_FILES, STAGING_SUFFIX
from ...formats.run import Run, read_run
from ..commands.fetch import fetched_models, require_hub_id
from ..commands.runs import find_runs, find_save_dirs
from ..inference_settings import SourceSettings

# The page's own folders under --save_dir.
UPLOADS = "uploads"
EXPORTS = "exports"

T = TypeVar("T")


def chosen(listed: Mapping[str, T], name: object, kind: str) -> T:
    """Return what a browser has chosen from a list. It may send any name."""
    if str(name) not in listed:
        raise UserError(f"Choose one of the listed {kind}.")
    return listed[str(name)]


@dataclass(frozen=True)
class Model:
    name: str
    source: SourceSettings  # The settings that load it.
    folder: Path | None = None  # Set if it is under --save_dir.
    writes_text: bool = True  # A reward model does not.

    @property
    def run(self) -> Run | None:
        """Return its run.json. That is None if it has none, or a damaged one, which loading the model reports."""
        with suppress(UserError):
            return read_run(self.folder) if self.folder else None
        return None

    @property
    def chats(self) -> bool:
        """Whether it was tuned to chat. A model with no record is taken to be."""
        return run.lineage.chats if (run := self.run) else True

    @property
    def modified(self) -> float:
        """Return when it was last saved, or 0 if it has no folder here."""
        configs = (Path(self.folder or self.source.root / self.source.load_from, name) for name in CONFIG_FILES)
        return max((path.stat().st_mtime for path in configs if path.exists()), default=0)


@dataclass(frozen=True)
class Catalog:
    source: SourceSettings
    hardware: DeviceSettings
    teacher: str | None = None  # The one that the page was started with, which may be an address.
    embedding_model: str | None = None  # Set if the page was started with one.

    @property
    def root(self) -> Path:
        return self.source.root

    @property
    def requested(self) -> Model | None:
        """The model that the page was started with, which may be outside --save_dir."""
        is_named = self.source.given().keys() & {"load_from", "lora_weight", "tokenizer"}
        return Model(self.source.name, self.source) if is_named else None

    def models(self) -> dict[str, Model]:
        """Return the requested model, those under --save_dir, and the public ones that were fetched or tuned."""
        folders = [folder for save_dir in self.save_dirs() for folder in list_models(save_dir)]
        local = [Model(self._name(each), self._source(str(each)), each, is_causal_lm(each)) for each in folders]
        bases = (run.settings.get("from_weight", "") for model in local if (run := model.run))
        hub_ids = [*fetched_models(self.root), *filter(self._is_public, bases)]
        public = [Model(name, self._source(name)) for name in hub_ids]
        models: dict[str, Model] = {}
        for model in filter(None, (self.requested, *local, *public)):
            models.setdefault(model.name, model)
        return models

    def text_models(self) -> list[str]:
        """Return the names of the models that write text. Those that cannot chat come last, unless requested."""
        models = [model for model in self.models().values() if model.writes_text]
        return [model.name for model in sorted(models, key=lambda model: not model.chats)]

    def model(self, name: object) -> Model:
        return chosen(self.models(), name, "models")

    def reference(self, name: object) -> str:
        """Return what a command takes for a listed model or a Hub id."""
        name = str(name or "").strip()
        if name == self.teacher:
            return name
        if model := self.models().get(name):
            if model.source.lora_weight or model.source.tokenizer:
                raise UserError(f"{name} needs several flags to load. Export it with --format transformers first.")
            return model.source.load_from
        return self.hub_id(name)

    def hub_id(self, name: object) -> str:
        name = require_hub_id(str(name or "").strip())
        if not self._is_public(name):
            raise UserError(f"{name} is a path under {self.root}. Choose one of the listed models, or a Hub id.")
        return name

    def base_of(self, model: Model) -> str | None:
        """Return the listed model that this one was trained from."""
        base = run.settings.get("from_weight") if (run := model.run) else None
        if not base or not model.folder:
            return None
        places = {Path(base).resolve(), (model.folder.parent / base).resolve()}
        for other in self.models().values():
            if other.name != model.name and (other.folder.resolve() in places if other.folder else other.name == base):
                return other.name
        return None

    def runs(self) -> dict[str, Path]:
        """Return the folder of each name's latest run. One that will replace a model is in a staging folder."""
        runs: dict[str, Path] = {}
        for folder in (folder for save_dir in self.save_dirs() for folder in find_runs(save_dir)):
            name = self._name(folder).removesuffix(STAGING_SUFFIX)
            if name not in runs or folder.name.endswith(STAGING_SUFFIX):
                runs[name] = folder
        return runs

    def shared_flags(self, device: bool = True) -> dict[str, str]:
        """Return the page's own flags that a command which it starts should also get."""
        flags = {name: str(value) for name, value in self.hardware.changed().items()} if device else {}
        return flags if self.source.save_dir == "out" else flags | {"save_dir": self.source.save_dir}

    def save_dirs(self) -> list[Path]:
        """Return --save_dir, and the folders in it that hold a recipe's runs."""
        root, *inner = find_save_dirs(self.root)
        return [root, *(folder for folder in inner if folder.name != UPLOADS and find_runs(folder))]

    def _name(self, folder: Path) -> str:
        return folder.name if folder == self.root else folder.relative_to(self.root).as_posix()

    def _source(self, load_from: str) -> SourceSettings:
        return replace(self.source, load_from=load_from, lora_weight=None, tokenizer=None)

    def _is_public(self, name: str) -> bool:
        return is_hub_model(name) and not (self.root / name.partition("/")[0]).exists()
