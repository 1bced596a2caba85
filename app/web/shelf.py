"""The models that the page offers. It loads no other, whatever name a browser sends."""

import subprocess
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from ...chat.conversation import Assistant
from ...chat.tools import Toolbox
from ...device.errors import UserError
from ...device.runtime import Runtime
from ...model.folder import LanguageModel
from ...model.lookup import CONFIGS, PUBLIC_MODEL, list_models, open_model, writes_text
from ...model.sampling import Sampling
from ..loading import AssistantSettings, ModelSettings

KEPT_LOADED = 2  # Enough to compare.


@dataclass(frozen=True, kw_only=True)
class PageSettings(AssistantSettings, ModelSettings):
    pass


class Shelf:
    def __init__(self, settings: PageSettings) -> None:
        self.settings, self.runtime = settings, Runtime.choose(settings.device, settings.dtype)
        self._named: dict[str, PageSettings] = {}  # Asked for by name, rather than found in the folder.
        self._loaded: dict[tuple[str, float], tuple[LanguageModel, Toolbox]] = {}
        self._lock = threading.Lock()
        if settings.given().keys() & {"load_from", "lora_weight", "tokenizer"}:
            self._named[settings.name] = settings
            self._load(settings.name)  # A mistake on the command line is reported there.

    def names(self) -> list[str]:
        return list(self._offers())

    def assistant(self, name: str, sampling: Sampling, thinking: bool, tools: bool) -> Assistant:
        model, toolbox = self._load(name)
        return Assistant(model, sampling, toolbox if tools else Toolbox(), thinking, self.settings.max_turns)

    def fetch_public_model(self) -> None:
        open_model(PUBLIC_MODEL, self.settings.root)
        self._named[PUBLIC_MODEL] = self._for(PUBLIC_MODEL)

    def train_starter_model(self) -> Iterator[str]:
        """The quickstart's output, a line at a time."""
        flags = [f"--{name}={getattr(self.settings, name)}" for name in ("save_dir", "device", "dtype")]
        command = [sys.executable, "-m", "kindling.app", "quickstart", *flags]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        ) as process:
            try:
                yield from process.stdout or ()
                process.wait()
            finally:
                process.terminate()

    def _offers(self) -> dict[str, PageSettings]:
        found = {
            folder.name: self._for(str(folder.resolve()))
            for folder in list_models(self.settings.root)
            if writes_text(folder)
        }
        return self._named | {name: offer for name, offer in found.items() if name not in self._named}

    def _for(self, reference: str) -> PageSettings:
        return replace(self.settings, load_from=reference, lora_weight=None, tokenizer=None)

    def _load(self, name: str) -> tuple[LanguageModel, Toolbox]:
        offer = self._offers().get(name)
        if offer is None:
            raise UserError("Choose one of the listed models.")
        configs = (Path(offer.root, offer.load_from, config) for config in CONFIGS)
        written = max((path.stat().st_mtime for path in configs if path.exists()), default=0)
        key = (name, written)  # It may be retrained.
        with self._lock:
            if key not in self._loaded:
                while len(self._loaded) >= KEPT_LOADED:
                    del self._loaded[next(iter(self._loaded))]
                model = offer.open().require("text").load(self.runtime)
                self._loaded[key] = (model, offer.toolbox(model))
            self._loaded[key] = self._loaded.pop(key)  # The most recently used comes last.
            return self._loaded[key]
