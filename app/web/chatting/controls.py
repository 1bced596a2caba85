"""The settings panel that the Chat and Compare tabs share."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import gradio as gr

from ....base.errors import UserError
from ....base.wording import plural
from ....chat.conversation import Event
from ....chat.documents import Documents
from ...inference_settings import DocumentSettings
from ..uploads import keep_upload, upload_path
from ..widgets import Inputs, Updates, note, on, reporting_to, text_area
from .model_cache import ModelCache
from .transcript import Turn

# Each sampling setting's label, minimum, maximum and step.
SLIDERS = {
    "temperature": ("Temperature", 0, 2, 0.05),
    "top_p": ("Top-p", 0.05, 1, 0.05),
    "top_k": ("Top-k (0 is no limit)", 0, 200, 1),
    "repetition_penalty": ("Repetition penalty", 1, 2, 0.05),
    "max_new_tokens": ("Longest reply, in tokens", 1, 4096, 1),
}


class Controls:
    """The settings panel. It also generates replies with the settings that it shows."""

    def __init__(self, models: ModelCache, search: DocumentSettings) -> None:
        self.models = models
        self._sampling = models.chat.sampling
        self._root = models.catalog.root
        self._search_settings = search
        self._named_documents = search.open(str(self._root))
        self._uploaded_documents = lru_cache(maxsize=4)(self._index_upload)
        self._device_lock = threading.Lock()
        self._system = gr.Textbox(models.chat.system, label="System prompt", lines=2, render=False)
        self._own_system = gr.Checkbox(
            models.chat.system is None, label="If that is empty, use the one from training", render=False
        )
        self._thinking = gr.Checkbox(bool(models.chat.open_thinking), label="Think first", render=False)
        self._tools = gr.Checkbox(True, label="Offer the model its tools", render=False)
        self._search = gr.Checkbox(True, label="Search the documents", render=False)
        self.upload_id = gr.Textbox(visible=False, render=False)
        self._sliders = {}
        for name, (label, minimum, maximum, step) in SLIDERS.items():
            value = getattr(self._sampling, name)  # A flag's value may lie outside the usual range, which then grows.
            self._sliders[name] = gr.Slider(
                min(minimum, value), max(maximum, value), value, step=step, label=label, min_width=220, render=False
            )
        if "temperature" not in self._sampling.given():
            self._sliders["temperature"].info = "Until you move it, a model that gives exact answers uses 0."
        switches = {self._own_system, self._thinking, self._tools, self._search}
        self.inputs: set[Any] = {self._system, self.upload_id, *switches, *self._sliders.values()}

    def render(self) -> None:
        self.upload_id.render()
        with gr.Accordion("Documents", open=False):
            files = gr.File(file_count="multiple", show_label=False, height=120, elem_id="documents")
            status = text_area("documents-status")
            with gr.Row(equal_height=True):
                self._search.render()
                remove = gr.Button("Remove the uploaded documents", size="sm")
        on(remove.click, lambda _: {files: None, self.upload_id: ""}, [remove], [files, self.upload_id])
        keep = reporting_to(status, lambda values: self._keep_documents(values[files]))
        on(files.change, keep, [files], [self.upload_id, status])
        describe = reporting_to(status, lambda values: {status: self._describe_documents(values[self.upload_id])})
        on(self.upload_id.change, describe, [self.upload_id], [status])
        with gr.Accordion("Settings", open=False):
            self._system.render()
            with gr.Row():
                self._own_system.render()
                self._thinking.render()
                self._tools.render()
            with gr.Row():
                for slider in self._sliders.values():
                    slider.render()

    def answer(self, turn: Turn, values: Inputs, earlier_turns: Sequence[Turn] = ()) -> Iterator[None]:
        """Generate the reply into `turn`, and yield whenever the page should be redrawn.

        When a tab is closed, Gradio starts the next reply while the last one's thread may still be computing. On an
        Apple GPU two threads at once abort the process (pytorch/pytorch#197805), so they take turns.
        """
        steps = self._answer(turn, values, earlier_turns)
        while True:
            with self._device_lock:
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
        return replace(self._search_settings, documents=(str(path),)).open(str(self._root))

    def _keep_documents(self, files: list[str] | None) -> Updates:
        return {self.upload_id: keep_upload(self._root, [Path(file) for file in files]) if files else ""}

    def _describe_documents(self, upload_id: str) -> str:
        if not upload_id:
            return ""
        self._documents(upload_id)
        path = upload_path(self._root, upload_id)
        names = sorted(file.name for file in path.iterdir()) if path.is_dir() else [path.name]
        return note(f"Replies draw on {plural(len(names), 'file')}: {', '.join(names)}")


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
