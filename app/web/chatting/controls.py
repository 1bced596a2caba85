"""What the Chat and Compare tabs share: the loaded models, and the panel whose settings they answer with."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import gradio as gr

from ....base.errors import UserError
from ....base.wording import plural
from ....chat.conversation import Assistant, Event
from ....chat.documents import Documents
from ....chat.tools import Toolbox
from ....device.turns import device_turn
from ....model.inference.sampling import Sampling
from ...inference_settings import AssistantSettings, DocumentSettings, PrefixCacheSettings
from ..catalog import Catalog
from ..uploads import keep_upload, upload_path
from ..widgets import Inputs, Updates, act, note, on, text_area
from .transcript import Turn

MAX_LOADED_MODELS = 2  # The Compare tab needs two.
# Each sampling setting's label, minimum, maximum and step.
SLIDERS = {
    "temperature": ("Temperature", 0, 2, 0.05),
    "top_p": ("Top-p", 0.05, 1, 0.05),
    "top_k": ("Top-k (0 is no limit)", 0, 200, 1),
    "repetition_penalty": ("Repetition penalty", 1, 2, 0.05),
    "max_new_tokens": ("Longest reply, in tokens", 1, 4096, 1),
}


class ModelCache:
    """An LRU cache of loaded models, for one thread at a time. It loads only listed ones, whatever a browser sends."""

    def __init__(self, catalog: Catalog, chat: AssistantSettings, prefix_cache: PrefixCacheSettings) -> None:
        self.catalog = catalog
        self.chat = chat
        self.runtime = catalog.hardware.runtime()
        self._prefix_cache = prefix_cache
        self._loaded: OrderedDict[tuple[str, float], Assistant] = OrderedDict()
        if catalog.requested:  # Loading it now reports a wrong flag in the terminal, and not in the browser.
            self._load(catalog.requested.name)

    def assistant(self, name: str, sampling: Sampling, thinking: bool, tools: bool) -> Assistant:
        loaded = self._load(name)
        toolbox = loaded.toolbox if tools else Toolbox()
        return replace(loaded, sampling=sampling.for_model(loaded.model.lineage), toolbox=toolbox, thinking=thinking)

    def _load(self, name: str) -> Assistant:
        listed = self.catalog.model(name)
        key = (name, listed.modified)  # A model that has been retrained gets a new key, and is loaded again.
        if key not in self._loaded:
            if len(self._loaded) == MAX_LOADED_MODELS:  # Unlike `lru_cache`, make room before the next is loaded.
                self._loaded.popitem(last=False)
            self._loaded[key] = self.chat.assistant(self._prefix_cache.attach(listed.source.load(self.runtime)))
        self._loaded.move_to_end(key)
        return self._loaded[key]


class Controls:
    """The settings panel. It also generates replies with the settings that it shows."""

    def __init__(self, models: ModelCache, search: DocumentSettings) -> None:
        self.models = models
        self._sampling = models.chat.sampling
        self._root = models.catalog.root
        self._search_settings = search
        self._named_documents = search.open(str(self._root), models.catalog.hardware, in_background=True)
        self._uploaded_documents = lru_cache(maxsize=4)(self._index_upload)
        self.upload_id = gr.Textbox(visible=False)
        with gr.Accordion("Documents", open=False):
            self._files = gr.File(file_count="multiple", show_label=False, height=120, elem_id="documents")
            self._status = text_area("documents-status")
            with gr.Row(equal_height=True):
                self._search = gr.Checkbox(True, label="Search the documents")
                self._remove = gr.Button("Remove the uploaded documents", size="sm")
        with gr.Accordion("Settings", open=False):
            system = models.chat.system
            self._system = gr.Textbox(system, label="System prompt", lines=2)
            with gr.Row():
                self._own_system = gr.Checkbox(system is None, label="If that is empty, use the one from training")
                self._thinking = gr.Checkbox(bool(models.chat.open_thinking), label="Think first")
                self._tools = gr.Checkbox(True, label="Offer the model its tools")
            with gr.Row():
                self._sliders = {name: _slider(getattr(self._sampling, name), *form) for name, form in SLIDERS.items()}
        if "temperature" not in self._sampling.given():
            self._sliders["temperature"].info = "Until you move it, a model that gives exact answers uses 0."
        switches = {self._own_system, self._thinking, self._tools, self._search}
        self.inputs: set[Any] = {self._system, self.upload_id, *switches, *self._sliders.values()}

    def connect(self) -> None:
        root, files, upload_id, status = self._root, self._files, self.upload_id, self._status
        on(self._remove.click, lambda _: {files: None, upload_id: ""}, [self._remove], [files, upload_id])
        act(files.change, lambda values: {upload_id: keep_upload(root, values[files])}, status, [files], [upload_id])
        act(upload_id.change, self._describe_documents, status, [upload_id])

    def answer(self, turn: Turn, values: Inputs, earlier_turns: Sequence[Turn] = ()) -> Iterator[None]:
        """Generate the reply into `turn`, and yield whenever the page should be redrawn.

        When a tab is closed, Gradio starts the next reply while the last one's thread may still be computing.
        """
        steps = self._answer(turn, values, earlier_turns)
        while True:
            with device_turn():
                try:
                    next(steps)
                except StopIteration:
                    return
            yield

    def _answer(self, turn: Turn, values: Inputs, earlier_turns: Sequence[Turn]) -> Iterator[None]:
        if turn.state != "waiting":
            return
        turn.state = "running"
        yield
        try:
            chosen: dict[str, Any] = {name: values[slider] for name, slider in self._sliders.items()}
            for name in ("top_k", "max_new_tokens"):
                chosen[name] = int(chosen[name])
            sampling = replace(self._sampling, **chosen)
            assistant = self.models.assistant(turn.model, sampling, values[self._thinking], values[self._tools])
            if values[self._search]:
                assistant = replace(assistant, documents=self._documents(values[self.upload_id]))
            typed = values[self._system] or ""
            uses_own = values[self._own_system] and not typed.strip()
            turn.system = assistant.model.lineage.choose_system(None if uses_own else typed)
            if uses_own and turn.system and not (earlier_turns and earlier_turns[-1].system == turn.system):
                turn.events.append(Event("system", turn.system))
            history = [message for earlier in earlier_turns for message in earlier.history()]
            yield from turn.generate(assistant, history)
        except UserError as error:
            turn.events.append(Event("notice", str(error)))
        finally:
            turn.state = "ended"
        yield

    def _documents(self, upload_id: str) -> Documents | None:
        """Return the uploaded documents, or else those of --documents."""
        return self._uploaded_documents(upload_id) if upload_id else self._named_documents

    def _index_upload(self, upload_id: str) -> Documents | None:
        path = upload_path(self._root, upload_id)
        search = replace(self._search_settings, documents=(str(path),))
        return search.open(str(self._root), self.models.catalog.hardware, in_background=True)

    def _describe_documents(self, values: Inputs) -> Updates:
        if not (upload_id := values[self.upload_id]):
            return {}
        self._documents(upload_id)
        path = upload_path(self._root, upload_id)
        names = sorted(file.name for file in path.iterdir()) if path.is_dir() else [path.name]
        return {self._status: note(f"Replies draw on {plural(len(names), 'file')}: {', '.join(names)}")}


def _slider(value: float, label: str, minimum: float, maximum: float, step: float) -> gr.Slider:
    """A flag's value may lie outside the usual range, which then grows."""
    return gr.Slider(min(minimum, value), max(maximum, value), value, step=step, label=label, min_width=220)


def chat_window(height: str, label: str | None = None, min_width: int = 160) -> gr.Chatbot:
    """Return a chat window with Markdown and LaTeX turned off, because it is given HTML that is already escaped."""
    return gr.Chatbot(
        label=label,
        show_label=bool(label),
        height=height,
        min_width=min_width,
        render_markdown=False,
        latex_delimiters=[],
        buttons=[],
        allow_tags=False,
    )
