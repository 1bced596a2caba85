"""List the models that the page offers, and cache the loaded ones."""

import subprocess
import sys
import threading
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ...chat.conversation import Assistant
from ...chat.documents import Documents
from ...chat.tools import Toolbox
from ...device.errors import UserError
from ...device.settings import DeviceSettings
from ...model.inference.sampling import Sampling
from ...model.io.folder import LanguageModel
from ...model.io.lookup import PUBLIC_MODEL, is_causal_lm, list_models, open_model
from ...model.io.replacement import CONFIG_FILES
from ..loading import AssistantSettings, PrefixCacheSettings, SourceSettings

MAX_LOADED_MODELS = 2  # The Compare tab needs two.


class ModelCache:
    """An LRU cache of loaded models. It loads only the models that it lists, whatever name a browser sends."""

    def __init__(
        self,
        source: SourceSettings,
        chat: AssistantSettings,
        hardware: DeviceSettings,
        prefix_cache: PrefixCacheSettings,
        documents: Documents | None = None,
    ) -> None:
        self.source = source
        self.chat = chat
        self.documents = documents
        self.hardware = hardware
        self.prefix_cache = prefix_cache
        self.runtime = hardware.runtime()
        self._requested: dict[str, SourceSettings] = {}  # Models that the user named, which may be outside --save_dir.
        self._loaded: OrderedDict[tuple[str, float], tuple[LanguageModel, Toolbox]] = OrderedDict()
        self._lock = threading.Lock()
        if source.given().keys() & {"load_from", "lora_weight", "tokenizer"}:
            self._requested[source.name] = source
            self._load(source.name)  # Loading now reports a wrong flag in the terminal, and not in the browser.

    def names(self) -> list[str]:
        return list(self._available())

    def assistant(self, name: str, sampling: Sampling, thinking: bool, tools: bool) -> Assistant:
        model, toolbox = self._load(name)
        return Assistant(model, sampling, toolbox if tools else Toolbox(), thinking, self.chat.max_turns)

    def download_public_model(self) -> None:
        open_model(PUBLIC_MODEL, self.source.root)
        self._requested[PUBLIC_MODEL] = self._settings_for(PUBLIC_MODEL)

    def train_starter_model(self) -> Iterator[str]:
        """Run `kindling quickstart` in a subprocess, and yield its output line by line."""
        values = {"save_dir": self.source.save_dir} | self.hardware.flat()
        flags = [f"--{name}={value}" for name, value in values.items()]
        command = [sys.executable, "-m", "kindling.app", "quickstart", *flags]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        ) as process:
            try:
                yield from process.stdout or ()
                process.wait()
            finally:
                process.terminate()

    def _available(self) -> dict[str, SourceSettings]:
        """Return the settings that load each model, by name. The requested models come first."""
        available = dict(self._requested)
        for folder in list_models(self.source.root):
            if is_causal_lm(folder):
                available.setdefault(folder.name, self._settings_for(str(folder.resolve())))
        return available

    def _settings_for(self, load_from: str) -> SourceSettings:
        return replace(self.source, load_from=load_from, lora_weight=None, tokenizer=None)

    def _load(self, name: str) -> tuple[LanguageModel, Toolbox]:
        settings = self._available().get(name)
        if settings is None:
            raise UserError("Choose one of the listed models.")
        configs = (Path(settings.root, settings.load_from, config) for config in CONFIG_FILES)
        modified = max((path.stat().st_mtime for path in configs if path.exists()), default=0)
        key = (name, modified)  # A model that has been retrained gets a new key, and is loaded again.
        with self._lock:
            if key not in self._loaded:
                while len(self._loaded) >= MAX_LOADED_MODELS:
                    self._loaded.popitem(last=False)
                model = self.prefix_cache.attach(settings.load(self.runtime))
                self._loaded[key] = (model, self.chat.toolbox(model))
            self._loaded.move_to_end(key)
            return self._loaded[key]
