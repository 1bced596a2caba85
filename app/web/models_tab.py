"""The Models tab. Fetching and exporting are jobs, so they outlive the page."""

import gradio as gr

from ...base.errors import UserError
from ...formats.lookup import PUBLIC_MODEL
from ...trainer.run.folder import check_deletable, delete_run
from ..commands.fetch import fetched_marker
from ..jobs import list_jobs, submit
from .catalog import Catalog, Model, chosen
from .exports import FORMATS, describe_exports, megabytes, start_export
from .training.goals import command_line
from .training.run_state import list_runs
from .widgets import Inputs, Updates, act, fragment, job_status, note, offer, on_job_buttons, picker, text_area
from .wording import STAGES


class ModelsTab:
    """It lists, fetches, exports and deletes models."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._table = text_area("models")
        with gr.Row():
            self.model = picker("Model to export or delete", scale=3, min_width=280)
            choices = [(label, name) for name, label in FORMATS.items()]
            self.format = gr.Dropdown(choices, label="Format", filterable=False, scale=3, min_width=280)
        with gr.Row():
            self._export = gr.Button("Export", variant="primary")
            self._delete = gr.Button("Delete…")
        self._doomed = gr.State(None)  # The name that the question is about.
        with gr.Column(visible=False, variant="panel") as self._question:
            self._question_text = text_area()
            with gr.Row():
                self._confirm = gr.Button("Yes, delete it", variant="stop")
                self._cancel = gr.Button("Keep it")
        self._message = text_area("models-message")
        self._exported = text_area("export")
        gr.HTML(fragment("heading", title="Add a public model"), padding=False)
        with gr.Row(equal_height=True):
            self._hub_id = gr.Textbox(
                PUBLIC_MODEL, label="Its name or address on Hugging Face", max_lines=1, scale=3, min_width=280
            )
            self._fetch = gr.Button("Fetch")
        self._fetch_problem = text_area("fetch-problem")
        self._fetching = text_area("fetching")
        self.refresh_outputs = [self._table, self.model, self._exported, self._fetching]

    def connect(self) -> list[object]:
        """Return the events after which the tab's contents change."""
        message, question = self._message, [self._doomed, self._question, self._question_text]
        return [
            act(self._export.click, self._start_export, message, [self.model, self.format]),
            *(on_job_buttons(area, self._catalog.root, message) for area in (self._exported, self._fetching)),
            act([self._fetch.click, self._hub_id.submit], self._start_fetch, self._fetch_problem, [self._hub_id]),
            act(self._delete.click, self._ask, message, [self.model], question),
            act(self._cancel.click, lambda _: self._close_question(), message, [self._doomed], question),
            act(self._confirm.click, self._delete_model, message, [self._doomed], question),
        ]

    def refresh(self, values: Inputs) -> Updates:
        models = self._listed()
        rows = [self._row(name, model) for name, model in models.items()]
        fetches = list_jobs(self._catalog.root, "fetch")
        return {
            self._table: fragment("table", rows=rows) if rows else note("There is no model yet."),
            self.model: offer(list(models), values[self.model]),
            self._exported: describe_exports(self._catalog),
            self._fetching: "".join(job_status(job, job.name) for job in fetches if job.state != "finished"),
        }

    def _listed(self) -> dict[str, Model | None]:
        """Return the models by name, and then None for each run that has yet to make one."""
        models = self._catalog.models()
        return {**models, **{name: None for name in list_runs(self._catalog) if name not in models}}

    def _row(self, name: str, model: Model | None) -> dict[str, str]:
        kind, base, size = "an unfinished run", "", ""
        if model and model.folder:
            kind, base = (
                STAGES.get(run.stage, run.stage) if (run := model.run) else "",
                self._catalog.base_of(model) or "",
            )
            size = megabytes(sum(path.stat().st_size for path in model.folder.glob("*.safetensors")))
        elif model:
            kind = "named on the command line" if model == self._catalog.requested else "public"
        return {"name": name, "kind": kind, "made from": base, "size": size}

    def _start_export(self, values: Inputs) -> None:
        start_export(self._catalog, self._catalog.model(values[self.model]), values[self.format])

    def _start_fetch(self, values: Inputs) -> None:
        start_fetch(self._catalog, values[self._hub_id])

    def _ask(self, values: Inputs) -> Updates:
        name = str(values[self.model])
        model = chosen(self._listed(), name, "models")
        self._check_unused(name)
        text = f"Delete {name}, with its checkpoints and curves? This cannot be undone."
        if (folder := self._catalog.root / name).exists():
            check_deletable(folder, self._catalog.save_dirs())
        elif model:
            if tuned := [key for key, each in self._catalog.models().items() if self._catalog.base_of(each) == name]:
                raise UserError(f"{name} stays on the list as long as {tuned[0]} does, which was made from it.")
            if model == self._catalog.requested:
                raise UserError(f"{name} stays on the list, because the page was started with it.")
            text = f"Take {name} off the list? Its download stays in Hugging Face's cache, which other programs share."
        else:
            text = f"Take {name} off the list? It has made no model, and any rows that it wrote stay in their folder."
        return {self._doomed: name, self._question: gr.update(visible=True), self._question_text: note(text, "")}

    def _check_unused(self, name: str) -> None:
        for job in list_jobs(self._catalog.root):
            if job.is_alive and (job.name == name or str(self._catalog.root / name) in job.arguments):
                raise UserError(f"{name} is in use. Wait for this to end, or stop it: {job.command_line}")

    def _close_question(self) -> Updates:
        return {self._doomed: None, self._question: gr.update(visible=False)}

    def _delete_model(self, values: Inputs) -> Updates:
        name: str | None = values[self._doomed]
        if name is None:
            return self._close_question()
        root = self._catalog.root
        folder = root / name
        self._check_unused(name)
        outcome = "is deleted" if folder.exists() else "is off the list"
        fetched_marker(root, name).unlink(missing_ok=True)
        kept = delete_run(folder, self._catalog.save_dirs()) if folder.exists() else []
        for job in list_jobs(root):
            if job.name == name:
                job.forget()
        remark = f" Your own files in {folder} are still there." if kept else ""
        return self._close_question() | {self._message: note(f"{name} {outcome}.{remark}")}


def start_fetch(catalog: Catalog, name: object) -> None:
    hub_id = catalog.hub_id(name)
    _, *flags = command_line("fetch", catalog.shared_flags(device=False))
    submit(catalog.root, "fetch", hub_id, ["fetch", hub_id, *flags])
