"""The Models tab: list, fetch, export and delete. Fetching and exporting are jobs, so they outlive the page."""

from pathlib import Path
from typing import Any
from urllib.parse import quote

import gradio as gr

from ...base.errors import UserError
from ...formats.lookup import PUBLIC_MODEL
from ...trainer.run.folder import delete_run
from ..commands.fetch import fetched_marker
from ..jobs import find_job, list_jobs, submit
from .catalog import EXPORTS, Catalog, Model
from .training.goals import command_line
from .training.run_state import list_runs
from .widgets import Handler, Inputs, Updates, fragment, job_status, note, offer, on, picker, reporting_to, text_area

QUANTS = ("q8_0", "q4_k_m", "q4_0", "f16")


class ModelsTab:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._table = text_area("models")
        with gr.Row():
            self.model = picker("Model to export or delete", scale=3, min_width=280)
            self.quant = gr.Dropdown(QUANTS, label="Precision", filterable=False)
        with gr.Row():
            self._export = gr.Button("Export as GGUF", variant="primary")
            self._delete = gr.Button("Delete…")
        self._doomed = gr.State(None)  # The name that the question is about.
        with gr.Column(visible=False, variant="panel") as self._question:
            self._question_text = text_area()
            with gr.Row():
                self._confirm = gr.Button("Yes, delete it", variant="stop")
                self._cancel = gr.Button("Keep it")
        self._message = text_area("models-message")
        self._exported = text_area("export")
        with gr.Row(equal_height=True):
            self._hub_id = gr.Textbox(
                PUBLIC_MODEL, label="A public model's Hub id", max_lines=1, scale=3, min_width=280
            )
            self._fetch = gr.Button("Fetch")
        self._fetching = text_area("fetching")

    @property
    def refresh_outputs(self) -> list[gr.Component]:
        return [self._table, self.model, self._exported, self._fetching]

    def connect(self) -> list[object]:
        """Return the events after which the tab's contents change."""
        question = [self._doomed, self._question, self._question_text]
        actions: list[tuple[Any, Handler, list[Any], list[Any]]] = [
            (self._export.click, self._start_export, [self.model, self.quant], []),
            ([self._fetch.click, self._hub_id.submit], self._start_fetch, [self._hub_id], []),
            (self._delete.click, self._ask, [self.model], question),
            (self._cancel.click, lambda _: self._close_question(), [self._doomed], question),
            (self._confirm.click, self._delete_model, [self._doomed], question),
        ]
        return [
            on(trigger, reporting_to(self._message, handler), inputs, [self._message, *outputs])
            for trigger, handler, inputs, outputs in actions
        ]

    def refresh(self, values: Inputs) -> Updates:
        models = self._catalog.models()
        unfinished = [name for name in list_runs(self._catalog) if name not in models]
        rows = [self._row(model) for model in models.values()]
        rows += [{"name": name, "kind": "an unfinished run", "made from": "", "size": ""} for name in unfinished]
        names = [*models, *unfinished]
        chosen = str(values[self.model]) if values[self.model] in names else next(iter(names), "")
        fetches = [job for job in list_jobs(self._catalog.root, "fetch") if job.name not in models]
        return {
            self._table: fragment("table", rows=rows) if rows else note("There is no model yet."),
            self.model: offer(names, values[self.model]),
            self._exported: self._export_status(chosen, values[self.quant]),
            self._fetching: "".join(job_status(job, job.name) for job in fetches[-3:] if job.state != "finished"),
        }

    def _row(self, model: Model) -> dict[str, str]:
        if model.folder is None:
            kind = "named on the command line" if model == self._catalog.requested else "public"
            return {"name": model.name, "kind": kind, "made from": "", "size": ""}
        size = sum(path.stat().st_size for path in model.folder.glob("*.safetensors"))
        base = self._catalog.base_of(model) or ""
        stage = run.stage if (run := model.run) else ""
        return {"name": model.name, "kind": stage, "made from": base, "size": _megabytes(size)}

    def _gguf_path(self, name: str, quant: str) -> Path:
        """Each export has a folder of its own, since Ollama looks for the name Modelfile."""
        stem = f"{name.replace('/', '-')}-{quant}"
        return self._catalog.root / EXPORTS / stem / f"{stem}.gguf"

    def _start_export(self, values: Inputs) -> Updates:
        model = self._catalog.model(values[self.model])
        output = self._gguf_path(model.name, values[self.quant])
        named = {name: getattr(model.source, name) for name in ("load_from", "lora_weight", "tokenizer")}
        flags = {name: value for name, value in named.items() if value} | self._catalog.shared_flags(device=False)
        flags |= {"quant": values[self.quant], "output": output, "overwrite": "1"}
        submit(self._catalog.root, "export", output.name, command_line("export", flags))
        return {}

    def _export_status(self, name: str, quant: str) -> str:
        path = self._gguf_path(name, quant)
        job = find_job(self._catalog.root, "export", path.name)
        if job is None:
            return ""
        written = (path, path.with_name("Modelfile"), path.with_suffix(".gbnf"))
        files = [file for file in written if file.is_file() and job.state == "finished"]
        links = [(file.name, _megabytes(file.stat().st_size), _address(file)) for file in files]
        model = self._catalog.models().get(name)
        configs = model.folder.glob("*config.json") if model and model.folder else ()
        is_stale = bool(files) and any(config.stat().st_mtime > path.stat().st_mtime for config in configs)
        warning = note("The model has changed since this export. Export it again.", "problem") if is_stale else ""
        output = fragment("log", text=f"$ {job.command_line}\n{job.log}")
        return job_status(job, path.name) + warning + fragment("downloads", files=links) + output

    def _start_fetch(self, values: Inputs) -> Updates:
        start_fetch(self._catalog, values[self._hub_id])
        return {}

    def _ask(self, values: Inputs) -> Updates:
        name = str(values[self.model])
        model = self._catalog.models().get(name)
        if model is None and name not in list_runs(self._catalog):
            raise UserError("Choose one of the listed models.")
        text = f"Delete {name}, with its checkpoints and curves? This cannot be undone."
        if model and model.folder is None:
            if not fetched_marker(self._catalog.root, name).exists():
                raise UserError(f"{name} is listed because one of your models, or a flag of the page, names it.")
            text = f"Take {name} off the list? Its download stays in Hugging Face's cache, which other programs share."
        return {self._doomed: name, self._question: gr.update(visible=True), self._question_text: note(text, "")}

    def _close_question(self) -> Updates:
        return {self._doomed: None, self._question: gr.update(visible=False)}

    def _delete_model(self, values: Inputs) -> Updates:
        name: str | None = values[self._doomed]
        if name is None:
            return self._close_question()
        root = self._catalog.root
        folder = root / name
        for job in list_jobs(root):
            if job.is_alive and (job.name == name or str(folder) in job.arguments):
                raise UserError(f"{name} is in use. Wait for this to end, or stop it: {job.command_line}")
        fetched_marker(root, name).unlink(missing_ok=True)
        kept = delete_run(folder, self._catalog.save_dirs()) if folder.exists() else []
        for job in list_jobs(root):
            if job.name == name:
                job.forget()
        remark = f" Your own files in {folder} are still there." if kept else ""
        return self._close_question() | {self._message: note(f"{name} is deleted.{remark}")}


def start_fetch(catalog: Catalog, name: object) -> None:
    hub_id = catalog.hub_id(name)
    _, *flags = command_line("fetch", catalog.shared_flags(device=False))
    submit(catalog.root, "fetch", hub_id, ["fetch", hub_id, *flags])


def _address(file: Path) -> str:
    """Return the link by which Gradio serves an export, to a browser that has logged in."""
    return f"gradio_api/file={quote(file.resolve().as_posix())}"


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e5 else f"{size / 1e3:,.1f} kB"
