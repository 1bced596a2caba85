"""The settings panel, and answering a question with what it says."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import gradio as gr

from ...device.errors import UserError
from ...model.messages import Message
from ...model.sampling import Sampling
from .shelf import Shelf
from .transcript import Turn

Values = Mapping[Any, Any]  # What Gradio passes for a set of inputs: each component's value.


class Controls:
    def __init__(self, shelf: Shelf, sampling: Sampling) -> None:
        self.shelf, self._sampling, settings = shelf, sampling, shelf.settings
        self._system = gr.Textbox(settings.system, label="System prompt", lines=2, render=False)
        self._thinking = gr.Checkbox(bool(settings.open_thinking), label="Think first", render=False)
        self._tools = gr.Checkbox(True, label="Offer the model its tools", render=False)
        ranges = {
            "temperature": ("Temperature", 0, 2, 0.05),
            "top_p": ("Top-p", 0.05, 1, 0.05),
            "top_k": ("Top-k (0 is no limit)", 0, 200, 1),
            "repetition_penalty": ("Repetition penalty", 1, 2, 0.05),
            "max_new_tokens": ("Longest reply, in tokens", 1, 4096, 1),
        }
        self._sliders = {}
        for name, (label, least, most, step) in ranges.items():
            value = getattr(sampling, name)
            self._sliders[name] = gr.Slider(
                min(least, value), max(most, value), value, step=step, label=label, min_width=220, render=False
            )

    @property
    def inputs(self) -> set[Any]:
        return {self._system, self._thinking, self._tools, *self._sliders.values()}

    def render(self) -> gr.Accordion:
        panel = gr.Accordion("Settings", open=False)
        with panel:
            self._system.render()
            rows: list[list[Any]] = [[self._thinking, self._tools], list(self._sliders.values())]
            for row in rows:
                with gr.Row():
                    for component in row:
                        component.render()
        return panel

    def system(self, values: Values) -> list[Message]:
        return [{"role": "system", "content": text}] if (text := values[self._system] or "").strip() else []

    def answer(self, turn: Turn, model: str, values: Values, earlier: Sequence[Turn] = ()) -> Iterator[None]:
        """Fills `turn` in, pausing whenever the page should be drawn again."""
        yield
        try:
            chosen: dict[str, Any] = {name: values[slider] for name, slider in self._sliders.items()}
            chosen |= {name: int(chosen[name]) for name in ("top_k", "max_new_tokens")}
            sampling = replace(self._sampling, **chosen)
            assistant = self.shelf.assistant(model, sampling, values[self._thinking], values[self._tools])
            yield from turn.run(
                assistant, [*self.system(values), *(message for past in earlier for message in past.history())]
            )
        except UserError as error:
            turn.fail(error)
        yield


def model_picker(label: str) -> gr.Dropdown:
    return gr.Dropdown([], label=label, interactive=True, filterable=False)


def chat_window(height: str) -> gr.Chatbot:
    """It is given HTML that is already escaped, so its own Markdown and LaTeX are off."""
    return gr.Chatbot(
        show_label=False, height=height, render_markdown=False, latex_delimiters=[], buttons=[], allow_tags=False
    )
