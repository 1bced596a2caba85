"""The settings with which inference commands choose a model and control how it answers."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from ..base.errors import UserError
from ..base.settings import Settings, setting
from ..chat.conversation import Assistant
from ..chat.documents import DECLINE, Documents
from ..chat.tools import BUILT_IN_TOOLS, Toolbox, load_tools_file
from ..dataset.documents.search.index import DocumentIndex, find_documents
from ..dataset.documents.search.meanings import Meanings
from ..device.runtime import Runtime
from ..device.settings import DeviceSettings
from ..formats.config import Task, Yarn
from ..formats.encoder import open_encoder
from ..formats.hub import is_hub_id
from ..formats.lookup import is_gguf, missing_model, newest_model, open_model, with_adapter
from ..formats.run import read_run
from ..formats.saved_model import SavedModel
from ..model.embedder import Embedder
from ..model.inference.sampling import Sampling
from ..model.language_model import LanguageModel
from ..model.loading import load_saved
from ..model.prefix_cache import PrefixCache
from ..model.quantized.filling import QUANTIZATIONS
from ..text.messages import with_default_system
from ..text.renderer import Renderer

log = logging.getLogger(__name__)

YARN_FACTOR = 4
EMBEDDING_MODEL = "ibm-granite/granite-embedding-97m-multilingual-r2"


@dataclass(frozen=True, kw_only=True)
class LookupSettings(Settings):
    TITLE = "Model"

    lora_weight: str | None = setting(None, "a LoRA adapter to apply to the model: a stage name, folder or Hub id")
    tokenizer: str | None = setting(None, "the tokenizer's folder, when the model is a .pth file")
    save_dir: str = setting("out", "the folder in which stage names are looked up")
    inference_rope_scaling: bool = setting(
        False, f"extend the context to {YARN_FACTOR} times its trained length, with YaRN"
    )
    quantize: str | None = setting(
        None, "run the model with its weights in 8 or 4 bits, to save memory", choices=QUANTIZATIONS
    )


@dataclass(frozen=True, kw_only=True)
class SourceSettings(LookupSettings):
    ALIASES = {"load_from": "weight"}

    load_from: str = setting("full_sft", "the model or adapter: a stage name, folder, Hub id, .gguf or .pth file")

    @property
    def root(self) -> Path:
        return Path(self.save_dir).expanduser()

    @property
    def name(self) -> str:
        """Return the model's display name: its Hub id, or the last part of its path."""
        reference = self._adapter or self.load_from
        if is_gguf(reference):
            return Path(reference).stem
        return reference if is_hub_id(reference) else Path(reference).resolve().name.removesuffix(".pth")

    @property
    def _adapter(self) -> str | None:
        return None if str(self.lora_weight).lower() == "none" else self.lora_weight

    def or_newest(self) -> "SourceSettings":
        """Return these settings. If the user named no model and the default one is missing, name the newest instead."""
        if self.given().keys() & {"load_from", "lora_weight"}:
            return self
        run = read_run(self.root / self.load_from)  # A damaged model is reported, and does not count as missing.
        is_missing = (run and run.status == "training") or missing_model(self.load_from, self.root)
        newest = newest_model(self.root) if is_missing else None
        if newest is None:
            return self
        log.info(f"There is no finished {self.load_from} model, so the newest one is used: {newest}")
        return replace(self, load_from=newest.name)

    def open(self) -> SavedModel:
        saved = open_model(self.load_from, self.root, self.tokenizer)
        if self._adapter:
            saved = with_adapter(saved, self._adapter, self.root)
        saved = replace(saved, quantize=self.quantize)
        return _with_yarn(saved) if self.inference_rope_scaling else saved

    def open_with_system(self, given: str | None) -> SavedModel:
        """Open the model, with the value of --system in place of the system prompt that it remembers."""
        saved = self.open()
        system = saved.lineage.choose_system(given)
        if system and not saved.lineage.chats:
            raise UserError(f"{self.load_from} has not been tuned to chat, so --system cannot apply. Leave it out.")
        if system:  # A prompt that could never be answered is refused now, and not at each later request.
            messages = with_default_system([{"role": "user", "content": ""}], system)
            length = Renderer(saved.tokenizer).prompt_length(messages)
            if length >= saved.config.max_position_embeddings:
                raise UserError(
                    f"The system prompt takes {length:,} tokens, and the model's context is only "
                    f"{saved.config.max_position_embeddings:,}. Give a shorter --system."
                )
        return replace(saved, lineage=replace(saved.lineage, system=system))

    def load(self, runtime: Runtime, task: Task = "text") -> LanguageModel:
        return load_saved(self.open().require(task), runtime)


@dataclass(frozen=True, kw_only=True)
class PrefixCacheSettings(Settings):
    TITLE = "Model"

    prefix_cache_mb: float = setting(
        1000.0, "the memory for the KV cache of earlier prompts, which are then not read again; 0 keeps none", least=0
    )

    def attach(self, model: LanguageModel) -> LanguageModel:
        """Return the model with a prefix cache of its own."""
        max_bytes = int(1e6 * self.prefix_cache_mb)
        return replace(model, prefix_cache=PrefixCache(max_bytes) if max_bytes else None)


@dataclass(frozen=True, kw_only=True)
class AssistantSettings(Settings):
    TITLE = "Chat"

    sampling: Sampling = Sampling()
    system: str | None = setting(
        None, 'a system prompt; by default the one that the model was trained with; "" for none'
    )
    open_thinking: bool | None = setting(None, "start each reply with <think>")
    tools: bool | None = setting(
        None, "offer the built-in tools; by default only those that the model was trained with"
    )
    tools_file: str | None = setting(None, "a Python file whose functions are offered as tools")
    max_turns: int = setting(
        6, "the maximum number of replies to one question, if the model keeps calling tools", least=1
    )

    def assistant(self, model: LanguageModel, own: Sequence[Callable[..., Any]] = ()) -> Assistant:
        """Return an assistant that offers the built-in tools, the caller's `own` functions, and those in --tools_file.

        An unfamiliar tool confuses a small model, so one that was trained with built-in tools is offered only those.
        """
        built_in = [function for function in BUILT_IN_TOOLS if function.__name__ in model.lineage.tools]
        if self.tools is not None:
            built_in = (built_in or BUILT_IN_TOOLS) if self.tools else []
        from_file = load_tools_file(Path(self.tools_file)) if self.tools_file else []
        toolbox = Toolbox([*built_in, *own, *from_file])
        if toolbox.names:
            Renderer(model.tokenizer).require_tools()
        sampling, system = self.sampling.for_model(model.lineage), model.lineage.choose_system(self.system)
        return Assistant(model, sampling, toolbox, self.open_thinking, self.max_turns, system)


@dataclass(frozen=True, kw_only=True)
class DocumentSettings(Settings):
    TITLE = "Documents"

    documents: tuple[str, ...] = setting(
        (), "files or folders to answer from; a table of questions and answers is quoted"
    )
    passages: int | None = setting(
        None, "the number of passages for a question; by default the best one and its close rivals", least=1, most=50
    )

    embedding_model: str = setting(
        EMBEDDING_MODEL, "the model that finds passages by meaning: a folder or Hub id; none matches only words"
    )
    decline: str = setting(DECLINE, 'the reply to a question that no passage fits; "" lets the model answer it')

    def open(self, save_dir: str, hardware: DeviceSettings, in_background: bool = False) -> Documents | None:
        """Index the documents, if there are any, in the cache under `save_dir`."""
        if not self.documents:
            return None
        find_documents(self.documents)  # A mistyped path is refused before a model is downloaded.
        try:
            embedder = self.embedder(hardware)
        except UserError as error:
            if "embedding_model" in self.given():
                raise
            log.warning(f"The search will match only words, and not meanings. {error}")
            embedder = None
        cache_dir = Path(save_dir).expanduser() / ".cache"
        index = DocumentIndex(self.documents, cache_dir, Meanings(embedder) if embedder else None, in_background)
        return Documents(index, self.passages, self.decline)

    def embedder(self, hardware: DeviceSettings) -> Embedder | None:
        is_off = self.embedding_model.lower() == "none"
        return None if is_off else _shared_embedder(open_encoder(self.embedding_model), hardware)

    def check_flags(self, also_used: Collection[str] = ()) -> None:
        """Refuse the flags that do nothing without --documents, but for those that the command has another use for."""
        if not self.documents and (unused := self.given().keys() - {"documents", *also_used}):
            raise UserError(f"--{min(unused)} applies to --documents. Name some, or leave it out.")

    def require_chat(self, model: LanguageModel) -> None:
        if self.documents and not model.lineage.chats:
            raise UserError(
                "This model has not been tuned to chat, so --documents cannot apply. Run `kindling sft` on it first."
            )


_shared_embedder = lru_cache(maxsize=1)(Embedder)


def _with_yarn(saved: SavedModel) -> SavedModel:
    """Return the model with YaRN RoPE scaling, and a context that is YARN_FACTOR times as long."""
    config = saved.config.with_yarn(Yarn(YARN_FACTOR, saved.lineage.length or saved.config.max_position_embeddings))
    return replace(saved, config=config, lineage=replace(saved.lineage, length=None))
