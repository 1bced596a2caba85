"""The components that the Chat and Compare tabs share, of which the main one is the settings panel."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import gradio as gr

from ...chat.conversation import Event
from ...device.errors import UserError
from ...model.inference.sampling import Sampling
from .model_cache import ModelCache
from .transcript import Turn

Inputs = Mapping[Any, Any]  # What Gradio passes to a handler: the value of each input component.
Updates = dict[Any, Any]  # What a handler returns: the new value of each component that changes.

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

    def __init__(self, models: ModelCache, sampling: Sampling) -> None:
        self.models = models
        self._sampling = sampling
        self._device_lock = threading.Lock()
        self._system = gr.Textbox(models.chat.system, label="System prompt", lines=2, render=False)
        self._own_system = gr.Checkbox(
            models.chat.system is None, label="If that is empty, use the one from training", render=False
        )
        self._thinking = gr.Checkbox(bool(models.chat.open_thinking), label="Think first", render=False)
        self._tools = gr.Checkbox(True, label="Offer the model its tools", render=False)
        self._search = gr.Checkbox(True, label="Search the documents", visible=bool(models.documents), render=False)
        self._sliders = {}
        for name, (label, minimum, maximum, step) in SLIDERS.items():
            value = getattr(sampling, name)  # A flag's value may lie outside the usual range, which then grows.
            self._sliders[name] = gr.Slider(
                min(minimum, value), max(maximum, value), value, step=step, label=label, min_width=220, render=False
            )

    @property
    def inputs(self) -> set[Any]:
        return {self._system, self._own_system, self._thinking, self._tools, self._search, *self._sliders.values()}

    def render(self) -> gr.Accordion:
        panel = gr.Accordion("Settings", open=False)
        with panel:
            self._system.render()
            with gr.Row():
                self._own_system.render()
                self._thinking.render()
                self._tools.render()
                self._search.render()
            with gr.Row():
                for slider in self._sliders.values():
                    slider.render()
        return panel

    def answer(self, turn: Turn, model_name: str, values: Inputs, earlier_turns: Sequence[Turn] = ()) -> Iterator[None]:
        """Generate the reply into `turn`, and yield whenever the page should be redrawn.

        After Stop, Gradio starts the next reply while the stopped one's thread may still be computing. On an Apple GPU
        two threads at once abort the process (pytorch/pytorch#197805), so they take turns.
        """
        steps = self._answer(turn, model_name, values, earlier_turns)
        while True:
            with self._device_lock:
                try:
                    next(steps)
                except StopIteration:
                    return
            yield

    def _answer(self, turn: Turn, model_name: str, values: Inputs, earlier_turns: Sequence[Turn]) -> Iterator[None]:
        yield
        try:
            chosen: dict[str, Any] = {name: values[slider] for name, slider in self._sliders.items()}
            for name in ("top_k", "max_new_tokens"):
                chosen[name] = int(chosen[name])
            sampling = replace(self._sampling, **chosen)
            assistant = self.models.assistant(model_name, sampling, values[self._thinking], values[self._tools])
            if values[self._search]:
                assistant = replace(assistant, documents=self.models.documents)
            typed = values[self._system] or ""
            uses_own = values[self._own_system] and not typed.strip()
            turn.system = assistant.model.lineage.choose_system(None if uses_own else typed)
            if uses_own and turn.system and not (earlier_turns and earlier_turns[-1].system == turn.system):
                turn.events.append(Event("system", turn.system))
            history = [message for earlier in earlier_turns for message in earlier.history()]
            yield from turn.generate(assistant, history)
        except UserError as error:
            turn.fail(error)
        yield


def model_picker(label: str) -> gr.Dropdown:
    return gr.Dropdown([], label=label, interactive=True, filterable=False)


def chat_window(height: str) -> gr.Chatbot:
    """Return a chat window with Markdown and LaTeX turned off, because it is given HTML that is already escaped."""
    return gr.Chatbot(
        show_label=False, height=height, render_markdown=False, latex_delimiters=[], buttons=[], allow_tags=False
    )
