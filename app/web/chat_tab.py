"""The Chat tab. The conversation is kept on the server, so nothing has to be read back from what the page shows."""

from collections.abc import Iterator
from typing import Any

import gradio as gr

from .controls import Controls, Values, chat_window, model_picker
from .transcript import Turn


def add_chat_tab(controls: Controls) -> gr.Dropdown:
    turns, picker, window = gr.State([]), model_picker("Model"), chat_window("48vh")
    box = gr.Textbox(show_label=False, placeholder="Type a message", submit_btn=True, autofocus=True, elem_id="message")
    with gr.Row():
        stop, retry, clear = (gr.Button(label, size="sm", min_width=80) for label in ("Stop", "Retry", "New chat"))
    speed = gr.HTML(elem_id="speed", elem_classes="quiet", padding=False)

    def answer(question: str, values: Values) -> Iterator[dict[Any, Any]]:
        earlier, turn = list(values[turns]), Turn(question)
        values[turns].append(turn)
        shown = [message for past in earlier for message in past.shown()]
        for _ in controls.answer(turn, values[picker], values, earlier):
            yield {window: shown + turn.shown(), speed: turn.speed}

    def send(values: Values) -> Iterator[dict[Any, Any]]:
        yield {box: ""}
        if values[box].strip():
            yield from answer(values[box], values)

    def again(values: Values) -> Iterator[dict[Any, Any]]:
        yield {speed: ""}
        if values[turns]:
            yield from answer(values[turns].pop().question, values)

    inputs, outputs = {turns, picker, box, *controls.inputs}, [window, speed, box]
    running: list[Any] = [
        trigger(action, inputs, outputs, show_progress="hidden", concurrency_id="model")
        for trigger, action in ((box.submit, send), (retry.click, again))
    ]
    stop.click(None, cancels=running)
    gr.on([clear.click, window.clear], lambda: ([], [], ""), None, [turns, window, speed], cancels=running)
    return picker
