"""The Compare tab: two models answer one prompt, and a vote is kept as a preference pair."""

import html
import json
from collections.abc import Iterator
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import gradio as gr

from .controls import Controls, Values, chat_window, model_picker
from .transcript import Turn

PREFERENCES = "preferences.jsonl"


def add_compare_tab(controls: Controls) -> list[gr.Dropdown]:
    pickers, windows, speeds, votes = [], [], [], []
    with gr.Row():
        for label in "AB":
            with gr.Column(min_width=300):
                pickers.append(model_picker(f"Model {label}"))
                windows.append(chat_window("40vh"))
                speeds.append(gr.HTML(elem_classes="quiet", padding=False))
                votes.append(gr.Button(f"{label} is better", interactive=False))
    box = gr.Textbox(show_label=False, placeholder="Ask both models", submit_btn=True, stop_btn=True, elem_id="both")
    pair, verdict = gr.State(None), gr.HTML(elem_id="verdict", elem_classes="quiet", padding=False)

    def ballot(is_open: bool) -> dict[Any, Any]:
        return {button: gr.Button(interactive=is_open) for button in votes}

    def compare(values: Values) -> Iterator[dict[Any, Any]]:
        yield {pair: None, verdict: "", **ballot(False)}
        if not values[box].strip():
            return
        turns, names = [Turn(values[box]), Turn(values[box])], [values[picker] for picker in pickers]
        for _ in zip_longest(*(controls.answer(turn, name, values) for turn, name in zip(turns, names, strict=True))):
            yield {windows[side]: turns[side].shown() for side in (0, 1)} | {
                speeds[side]: turns[side].speed for side in (0, 1)
            }
        replies = [turn.messages for turn in turns]
        if replies[0] == replies[1] or not all(replies):
            yield {verdict: "There is nothing to choose between: the replies are the same, or one is missing."}
        else:
            prompt = [*controls.system(values), {"role": "user", "content": values[box]}]
            yield {pair: (prompt, replies, names), **ballot(True)}

    def vote(winner: int, offered: Any) -> dict[Any, Any]:
        if offered is None:
            return ballot(False)
        (prompt, replies, names), path = offered, controls.shelf.settings.root / PREFERENCES
        models = {"chosen_model": names[winner], "rejected_model": names[1 - winner]}
        _append(path, {"prompt": prompt, "chosen": replies[winner], "rejected": replies[1 - winner], **models})
        return {pair: None, verdict: f"Saved to {html.escape(str(path))}", **ballot(False)}

    outputs = [pair, verdict, *windows, *speeds, *votes]
    running = box.submit(
        compare, {box, *pickers, *controls.inputs}, outputs, show_progress="hidden", concurrency_id="model"
    )
    box.stop(None, cancels=[running])
    for side, button in enumerate(votes):
        button.click(partial(vote, side), pair, [pair, verdict, *votes], show_progress="hidden", concurrency_id="vote")
    return pickers


def _append(path: Path, row: dict[str, object]) -> None:
    """An editor may have left the last line without its line break."""
    path.parent.mkdir(parents=True, exist_ok=True)
    is_open = path.is_file() and path.read_bytes()[-1:] not in (b"", b"\n")
    with path.open("a", encoding="utf-8", newline="\n") as file:
        file.write("\n" * is_open + json.dumps(row, ensure_ascii=False) + "\n")
