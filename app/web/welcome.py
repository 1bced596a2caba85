"""What the Chat tab shows while there is no model yet."""

import gradio as gr

from ...formats.lookup import PUBLIC_MODEL
from ..jobs import find_job, submit
from .catalog import Catalog
from .models_tab import start_fetch
from .training.goals import command_line
from .widgets import Inputs, Updates, fragment, job_status, note, on, reporting_to, text_area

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

    @property
    def refresh_outputs(self) -> list[gr.Column | gr.HTML]:
        return [self._panel, self._progress]

    def connect(self) -> list[object]:
        """Return the events that start a job."""
        handlers = {self._fetch: self._start_fetch, self._starter: self._start_starter}
        return [
            on(button.click, reporting_to(self._problem, handler), [button], [self._problem])
            for button, handler in handlers.items()
        ]

    def refresh(self, _: Inputs) -> Updates:
        root = self._catalog.root
        starter = find_job(root, "train", STARTER_MODEL)
        jobs = [job for job in (find_job(root, "fetch", PUBLIC_MODEL), starter) if job and job.state != "finished"]
        is_needed = not self._catalog.text_models() or (starter is not None and starter.is_alive)
        progress = "".join(job_status(job, job.name) + fragment("log", text=job.log) for job in jobs)
        return {self._panel: gr.update(visible=is_needed), self._progress: progress if is_needed else ""}

    def _start_fetch(self, _: Inputs) -> Updates:
        start_fetch(self._catalog, PUBLIC_MODEL)
        return {}

    def _start_starter(self, _: Inputs) -> Updates:
        submit(self._catalog.root, "train", STARTER_MODEL, command_line("quickstart", self._catalog.shared_flags()))
        return {}
