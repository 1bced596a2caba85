"""The Runs tab: one run's report, drawn again whenever its log grows."""

import html
from pathlib import Path
from typing import Any

import gradio as gr

from ...device.errors import UserError
from ..report import list_runs, render_runs

SECONDS_BETWEEN_LOOKS = 3


def add_runs_tab(root: Path, tab: gr.Tab, others: list[gr.Tab]) -> None:
    """It looks only while it is open, since drawing takes time from a training run on the same processor."""
    picker = gr.Dropdown([], label="Run", interactive=True, filterable=False)
    view, drawn, timer = gr.HTML(elem_id="run"), gr.State(None), gr.Timer(SECONDS_BETWEEN_LOOKS, active=False)

    def look(chosen: str | None, last: Any) -> dict[Any, Any]:
        runs = {folder.name: folder for folder in list_runs(root)}
        if not runs:
            return {view: "<p>Nothing has been trained here yet.</p>"}
        chosen = chosen if chosen in runs else next(iter(runs))
        now = (sorted(runs), chosen, [path.stat().st_mtime_ns for path in runs[chosen].glob("[!.]*.json*")])
        if now == last:
            return {drawn: now}
        try:
            page = render_runs([runs[chosen]])
        except UserError as error:
            page = html.escape(str(error))
        listed = {} if last and last[:2] == now[:2] else {picker: gr.Dropdown(list(runs), value=chosen)}
        return {view: page, drawn: now, **listed}

    gr.on([tab.select, picker.input, timer.tick], look, [picker, drawn], [picker, view, drawn], show_progress="hidden")
    tab.select(lambda: gr.Timer(active=True), None, timer)
    gr.on([other.select for other in others], lambda: gr.Timer(active=False), None, timer)
