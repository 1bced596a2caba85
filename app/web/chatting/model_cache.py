"""Load the models that the page lists, and keep the last ones in memory."""

import threading
from collections import OrderedDict
from dataclasses import replace
from pathlib import Path

from ....chat.conversation import Assistant
from ....chat.tools import Toolbox
from ....formats.replacement import CONFIG_FILES
from ....model.inference.sampling import Sampling
from ...inference_settings import AssistantSettings, PrefixCacheSettings
from ..catalog import Catalog

MAX_LOADED_MODELS = 2  # The Compare tab needs two.


class ModelCache:
    """An LRU cache of loaded models. It loads only listed ones, whatever name a browser sends."""

    def __init__(self, catalog: Catalog, chat: AssistantSettings, prefix_cache: PrefixCacheSettings) -> None:
        self.catalog = catalog
        self.chat = chat
        self.runtime = catalog.hardware.runtime()
        self._prefix_cache = prefix_cache
        self._loaded: OrderedDict[tuple[str, float], Assistant] = OrderedDict()
        self._lock = threading.Lock()
        if catalog.requested:  # Loading it now reports a wrong flag in the terminal, and not in the browser.
            self._load(catalog.requested.name)

    def assistant(self, name: str, sampling: Sampling, thinking: bool, tools: bool) -> Assistant:
        loaded = self._load(name)
        toolbox = loaded.toolbox if tools else Toolbox()
        return replace(loaded, sampling=sampling.for_model(loaded.model.lineage), toolbox=toolbox, thinking=thinking)

    def _load(self, name: str) -> Assistant:
        listed = self.catalog.model(name)
        source = listed.source
        folder = listed.folder or Path(source.root, source.load_from)
        configs = (folder / config for config in CONFIG_FILES)
        modified = max((path.stat().st_mtime for path in configs if path.exists()), default=0)
        key = (name, modified)  # A model that has been retrained gets a new key, and is loaded again.
        with self._lock:
            if key not in self._loaded:
                while len(self._loaded) >= MAX_LOADED_MODELS:
                    self._loaded.popitem(last=False)
                self._loaded[key] = self.chat.assistant(self._prefix_cache.attach(source.load(self.runtime)))
            self._loaded.move_to_end(key)
            return self._loaded[key]
