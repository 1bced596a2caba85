"""The Runs tab. It shows how a run stands, with its report and its output, and overlays other runs' curves."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import gradio as gr

from ....base.errors import UserError
from ...commands.report import render_runs
from ...jobs import submit
from ..catalog import Catalog, chosen
from ..widgets import (
    Fields,
    Inputs,
    Updates,
    act,
    fragment,
    note,
    offer,
    on_buttons,
    on_job_buttons,
    picker,
    problem,
    text_area,
)
from ..wording import in_page_words
from .review import Review, correct
from .run_state import ListedRun, list_runs


class RunsTab:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        with gr.Row():
            self.run = picker("Run", min_width=260)
            self.overlay = picker("Overlay other runs", multiselect=True, min_width=260)
        self._status = text_area("run-status")
        with gr.Row():
            self._stop = gr.Button("Stop training", visible=False)
            self._resume = gr.Button("Resume", visible=False, variant="primary")
            self.chat = gr.Button("Chat with it", visible=False, variant="primary")
            self.compare = gr.Button("Compare with its base", visible=False)
            self.add_rows = gr.Button("Add rows to it", visible=False)
            self.export = gr.Button("Export it", visible=False)
        self.problem = text_area()
        self._review = review = Review()
        self._report = text_area("run")
        self._log = text_area("run-log")
        self._buttons = [self._stop, self._resume, self.chat, self.compare, self.add_rows, self.export]
        self.refresh_inputs: list[Any] = [self.run, self.overlay, review.search, review.page]
        areas = [self._status, review.panel, review.rows, self._report, self._log]
        self.refresh_outputs = [self.run, self.overlay, *self._buttons, *areas]

    def connect(self) -> list[object]:
        """Return the events after which the run's state changes."""
        handlers = {self._stop: self._stop_run, self._resume: self._resume_run}
        review = self._review
        return [
            *(act(button.click, handler, self.problem, [self.run]) for button, handler in handlers.items()),
            on_job_buttons(self._status, self._catalog.root, self.problem),
            on_buttons(review.rows, self._correct, review.problem, concurrency_id="rows"),
            act(review.train.click, self._train_on_rows, review.problem, [self.run], concurrency_id="rows"),
        ]

    def refresh(self, values: Inputs) -> Updates:
        runs = list_runs(self._catalog)
        run = runs.get(str(values[self.run])) or next(iter(runs.values()), None)
        updates: Updates = {
            self.run: offer(list(runs), values[self.run]),
            self.overlay: gr.update(choices=sorted(name for name, each in runs.items() if each.folder)),
            self._report: "",
            self._log: "",
        }
        updates |= {button: gr.update(visible=False) for button in self._buttons}
        review = self._review
        updates |= review.show(run, values[review.search], values[review.page])
        if run is None:
            return updates | {self._status: note("Nothing has been trained here yet. The Train tab starts a run.")}
        others = [runs[name] for name in map(str, values[self.overlay] or ()) if name in runs and name != run.name]
        try:
            return updates | self._describe(run, others)
        except UserError as error:
            return updates | {self._status: problem(error)}

    def _describe(self, run: ListedRun, others: list[ListedRun]) -> Updates:
        model = self._catalog.models().get(run.name) if run.state == "finished" else None
        chats = model is not None and model.writes_text
        shown = {
            self._stop: run.can_stop,
            self._resume: run.can_resume,
            self.chat: chats,
            self.compare: chats and model is not None and self._catalog.base_of(model) is not None,
            self.add_rows: chats and model is not None and model.chats,
            self.export: chats,
        }
        updates: Updates = {button: gr.update(visible=visible) for button, visible in shown.items()}
        folders = tuple(each.folder for each in (run, *others) if each.folder and each.state != "ready")
        modified = tuple(path.stat().st_mtime_ns for folder in folders for path in folder.glob("[!.]*.json*"))
        output = f"$ {run.job.command_line}\n{run.job.log}" if run.job else ""
        return updates | {
            self._status: run.status(),
            self._report: _report(folders, modified) if folders else "",
            self._log: fragment("log", text=output),
        }

    def _stop_run(self, values: Inputs) -> None:
        run = chosen(list_runs(self._catalog), values[self.run], "runs")
        if run.job and run.can_stop:
            run.job.stop()

    def _correct(self, fields: Fields) -> None:
        if not (path := chosen(list_runs(self._catalog), fields["run"], "runs").rows_to_review):
            raise UserError("Training has begun, so that change was not saved.")
        correct(path, fields)

    def _train_on_rows(self, values: Inputs) -> None:
        run = chosen(list_runs(self._catalog), values[self.run], "runs")
        if not (run.job and run.job.is_alive):
            submit(self._catalog.root, "train", run.name, run.arguments_after_review())

    def _resume_run(self, values: Inputs) -> None:
        run = chosen(list_runs(self._catalog), values[self.run], "runs")
        if not (run.job and run.job.is_alive):  # After a double click, it is.
            submit(self._catalog.root, "train", run.name, run.resume_arguments())


@lru_cache(maxsize=8)
def _report(folders: tuple[Path, ...], _modified: tuple[int, ...]) -> str:
    """Draw the curves only when a file has changed, because drawing slows a run on the same CPU."""
    return render_runs(list(folders), compare=len(folders) > 1, reword=in_page_words)
