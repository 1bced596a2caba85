"""The Compare tab. Two models answer one prompt, and a vote is saved as a preference pair."""

import html
import json
from collections.abc import Iterator
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

import gradio as gr

from ...chat.documents import passage_prompt
from ...model.text.messages import Message
from .controls import Controls, Inputs, Updates, chat_window, model_picker
from .transcript import Turn

PREFERENCES_FILE = "preferences.jsonl"


class Comparison(NamedTuple):
    """Two replies that are waiting for a vote."""

    prompt: list[Message]
    replies: list[list[Message]]
    model_names: list[str]


def add_compare_tab(controls: Controls) -> list[gr.Dropdown]:
    """Add the tab's components to the page, and return its two model pickers."""
    pickers = []
    windows = []
    speeds = []
    vote_buttons = []
    with gr.Row():
        for label in "AB":
            with gr.Column(min_width=300):
                pickers.append(model_picker(f"Model {label}"))
                windows.append(chat_window("40vh"))
                speeds.append(gr.HTML(elem_classes="muted", padding=False))
                vote_buttons.append(gr.Button(f"{label} is better", interactive=False))
    textbox = gr.Textbox(
        show_label=False, placeholder="Ask both models", submit_btn=True, stop_btn=True, elem_id="both"
    )
    pending = gr.State(None)  # A Comparison, while a vote is possible.
    status = gr.HTML(elem_id="verdict", elem_classes="muted", padding=False)

    def set_voting(enabled: bool) -> Updates:
        return {button: gr.Button(interactive=enabled) for button in vote_buttons}

    def compare(values: Inputs) -> Iterator[Updates]:
        yield {pending: None, status: "", **set_voting(False)}
        question = values[textbox]
        if not question.strip():
            return
        turns = [Turn(question), Turn(question)]
        names = [values[picker] for picker in pickers]
        streams = [controls.answer(turn, name, values) for turn, name in zip(turns, names, strict=True)]
        for _ in zip_longest(*streams):
            updates: Updates = {}
            for turn, window, speed in zip(turns, windows, speeds, strict=True):
                updates[window] = turn.render()
                updates[speed] = turn.speed
            yield updates
        replies = [turn.messages for turn in turns]
        if replies[0] == replies[1] or not all(replies):
            yield {status: "There is nothing to vote on: the replies are the same, or one is missing."}
        else:
            # If each model had its own system prompt, the pair has none. DPO then adds that of the model it trains.
            system = turns[0].system if turns[0].system == turns[1].system else None
            prompt = Turn(passage_prompt(question, turns[0].passages), system).prompt()
            yield {pending: Comparison(prompt, replies, names), **set_voting(True)}

    def vote(winner: int, comparison: Comparison | None) -> Updates:
        if comparison is None:
            return set_voting(False)
        loser = 1 - winner
        row = {
            "prompt": comparison.prompt,
            "chosen": comparison.replies[winner],
            "rejected": comparison.replies[loser],
            "chosen_model": comparison.model_names[winner],
            "rejected_model": comparison.model_names[loser],
        }
        path = controls.models.source.root / PREFERENCES_FILE
        _append_line(path, json.dumps(row, ensure_ascii=False))
        return {pending: None, status: f"Saved to {html.escape(str(path))}", **set_voting(False)}

    inputs = {textbox, *pickers, *controls.inputs}
    outputs = [pending, status, *windows, *speeds, *vote_buttons]
    generating = textbox.submit(compare, inputs, outputs, show_progress="hidden", concurrency_id="model")
    textbox.stop(None, cancels=[generating])
    vote_outputs = [pending, status, *vote_buttons]
    for side, button in enumerate(vote_buttons):
        button.click(partial(vote, side), pending, vote_outputs, show_progress="hidden", concurrency_id="vote")
    return pickers


def _append_line(path: Path, line: str) -> None:
    """Append a line to a file, even if an editor has removed the file's final line break."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_file() and path.read_bytes()[-1:] not in (b"", b"\n"):
        line = "\n" + line
    with path.open("a", encoding="utf-8", newline="\n") as file:
        file.write(line + "\n")
