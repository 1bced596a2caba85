"""What the Chat and Compare tabs share: the loaded models, and the panel whose settings they answer with."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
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
from ..uploads import keep_upload, upload_files, upload_path
from ..widgets import Inputs, Updates, act, caught, note, on, problem, text_area
from ..wording import in_page_words
from .transcript import Turn

MAX_LOADED_MODELS = 2  # The Compare tab needs two.
# Each sampling setting's label, hint, minimum, maximum and step.
SLIDERS = {
    "temperature": ("Temperature", "Higher gives more varied replies.", 0, 2, 0.05),
    "top_p": ("Top-p", "Lower leaves out unlikely words.", 0.05, 1, 0.05),
    "top_k": ("Top-k", "How many words it chooses among. 0 is no limit.", 0, 200, 1),
    "repetition_penalty": ("Repetition penalty", "Higher repeats itself less.", 1, 2, 0.05),
    "max_new_tokens": ("Longest reply, in tokens", "A token is about three quarters of a word.", 1, 4096, 1),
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
            self._files = gr.File(file_count="multiple", label="Files to answer from", height=140, elem_id="documents")
            self._problem = text_area("documents-problem")
            self._status = text_area("documents-status")
            with gr.Row(equal_height=True):
                self._search = gr.Checkbox(True, label="Search the documents")
                self._remove = gr.Button("Remove the uploaded documents", size="sm")
        with gr.Accordion("Settings", open=False):
            system = models.chat.system
            self._system = gr.Textbox(system, label="System prompt", info="What the model is told first.", lines=2)
            with gr.Row():
                self._own_system = gr.Checkbox(
                    system is None, label="If that is empty, use the one from training", min_width=280
                )
                self._thinking = gr.Checkbox(bool(models.chat.open_thinking), label="Think first")
                self._tools = gr.Checkbox(True, label="Offer the model its tools")
            with gr.Row():
                self._sliders = {name: _slider(getattr(self._sampling, name), *form) for name, form in SLIDERS.items()}
        if "temperature" not in self._sampling.given():
            temperature = self._sliders["temperature"]
            temperature.info = "Higher is more varied. Until you move it, a model with exact answers uses 0."
        switches = [self._own_system, self._thinking, self._tools, self._search]
        self.inputs: list[Any] = [self._system, self.upload_id, *switches, *self._sliders.values()]

    def connect(self) -> None:
        files, upload_id = self._files, self.upload_id
        on(self._remove.click, lambda _: {upload_id: ""}, [self._remove], [upload_id])
        on(
            files.upload,
            self._take_upload,
            [files, upload_id],
            [files, upload_id, self._problem],
            trigger_mode="multiple",
        )
        act(upload_id.change, self._describe_documents, self._status, [upload_id], [upload_id])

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
            turn.events.append(Event("notice", in_page_words(str(error))))
            turn.has_failed = True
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

    def _take_upload(self, values: Inputs) -> Updates:
        """The box is emptied together with the message. A later update would drop a file that came in between."""
        return {self._files: None} | caught(partial(self._add_documents, values), self._problem)

    def _add_documents(self, values: Inputs) -> Updates:
        """Add files to those that are there. One replaces another of its name, and none is taken if nothing is read."""
        added = [Path(file) for file in values[self._files] or ()]
        names = {file.name for file in added}
        earlier = [file for file in upload_files(self._root, values[self.upload_id]) if file.name not in names]
        upload_id = keep_upload(self._root, [*earlier, *added])
        self._documents(upload_id)
        return {self.upload_id: upload_id}

    def _describe_documents(self, values: Inputs) -> Updates:
        files = upload_files(self._root, values[self.upload_id])
        if not (files and (documents := self._documents(values[self.upload_id]))):
            return {self.upload_id: "", self._status: ""}
        read = documents.index.files_read
        status = note(f"Replies draw on {plural(len(read), 'file')}: {', '.join(read)}")
        if unread := [file.name for file in files if file.name not in read]:
            status += problem(f"Not read, because no text was found: {', '.join(unread)}")
        return {self._status: status}


def _slider(value: float, label: str, info: str, minimum: float, maximum: float, step: float) -> gr.Slider:
    """A flag's value may lie outside the usual range, which then grows."""
    return gr.Slider(min(minimum, value), max(maximum, value), value, step=step, label=label, info=info, min_width=290)


def chat_window(height: str, label: str, show_label: bool = True, min_width: int = 160) -> gr.Chatbot:
    """Return a chat window with Markdown and LaTeX turned off, because it is given HTML that is already escaped."""
    return gr.Chatbot(
        label=label,
        show_label=show_label,
        height=height,
        min_width=min_width,
        render_markdown=False,
        latex_delimiters=[],
        buttons=[],
        allow_tags=False,
    )
