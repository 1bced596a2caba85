"""What the Chat tab offers while there is no model yet."""

import gradio as gr

from ...formats.lookup import PUBLIC_MODEL
from ..jobs import find_job, submit
from .catalog import Catalog
from .models_tab import start_fetch
from .training.goals import command_line
from .widgets import Inputs, Updates, act, job_status, note, on_job_buttons, text_area

STARTER_MODEL = "full_sft"  # The name of the quickstart's chat model.


class Welcome:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        with gr.Column(visible=False) as self._panel:
            gr.HTML(note("There is no model to chat with yet. These are three ways to get one.", ""), padding=False)
            with gr.Row(equal_height=True):
                self._fetch = gr.Button(f"Fetch {PUBLIC_MODEL.partition('/')[2]} (270 MB)", variant="primary")
                self._starter = gr.Button("Train the starter model (a few minutes)")
                self.own_data = gr.Button("Tune a model on my own data")
            self._problem = text_area()
            self._progress = text_area("welcome-progress")
        self.refresh_outputs = [self._panel, self._progress]

    def connect(self) -> list[object]:
        """Return the events that start or end a job."""
        handlers = {self._fetch: lambda _: start_fetch(self._catalog, PUBLIC_MODEL), self._starter: self._start_starter}
        started = [act(button.click, handler, self._problem, [button]) for button, handler in handlers.items()]
        return [*started, on_job_buttons(self._progress, self._catalog.root, self._problem)]

    def refresh(self, _: Inputs) -> Updates:
        root = self._catalog.root
        starter = find_job(root, "train", STARTER_MODEL)
        jobs = [job for job in (find_job(root, "fetch", PUBLIC_MODEL), starter) if job and job.state != "finished"]
        is_needed = not self._catalog.text_models() or (starter is not None and starter.is_alive)
        progress = "".join(job_status(job, job.name) for job in jobs)
        return {self._panel: gr.update(visible=is_needed), self._progress: progress if is_needed else ""}

    def _start_starter(self, _: Inputs) -> None:
        submit(self._catalog.root, "train", STARTER_MODEL, command_line("quickstart", self._catalog.shared_flags()))
