"""The Models tab, and the offer of a first model. Fetching and exporting are jobs, so they outlive the page."""

from pathlib import Path
from urllib.parse import quote

import gradio as gr

from ...base.errors import UserError
from ...formats.lookup import PUBLIC_MODEL
from ...trainer.run.folder import delete_run
from ..commands.fetch import fetched_marker
from ..jobs import find_job, list_jobs, submit
from .catalog import EXPORTS, Catalog, Model, chosen
from .training.goals import command_line
from .training.run_state import list_runs
from .widgets import Inputs, Updates, act, fragment, job_status, note, offer, picker, text_area

QUANTS = ("q8_0", "iq4_nl", "q4_k_m", "q4_0", "f16")
STARTER_MODEL = "full_sft"  # The name of the quickstart's chat model.


class Welcome:
    """What the Chat tab shows while there is no model yet."""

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
        """Return the events that start a job."""
        handlers = {self._fetch: lambda _: start_fetch(self._catalog, PUBLIC_MODEL), self._starter: self._start_starter}
        return [act(button.click, handler, self._problem, [button]) for button, handler in handlers.items()]

    def refresh(self, _: Inputs) -> Updates:
        root = self._catalog.root
        starter = find_job(root, "train", STARTER_MODEL)
        jobs = [job for job in (find_job(root, "fetch", PUBLIC_MODEL), starter) if job and job.state != "finished"]
        is_needed = not self._catalog.text_models() or (starter is not None and starter.is_alive)
        progress = "".join(job_status(job, job.name) + fragment("log", text=job.log) for job in jobs)
        return {self._panel: gr.update(visible=is_needed), self._progress: progress if is_needed else ""}

    def _start_starter(self, _: Inputs) -> None:
        submit(self._catalog.root, "train", STARTER_MODEL, command_line("quickstart", self._catalog.shared_flags()))


class ModelsTab:
    """It lists, fetches, exports and deletes models."""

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
        self.refresh_outputs = [self._table, self.model, self._exported, self._fetching]

    def connect(self) -> list[object]:
        """Return the events after which the tab's contents change."""
        message, question = self._message, [self._doomed, self._question, self._question_text]
        return [
            act(self._export.click, self._start_export, message, [self.model, self.quant]),
            act([self._fetch.click, self._hub_id.submit], self._start_fetch, message, [self._hub_id]),
            act(self._delete.click, self._ask, message, [self.model], question),
            act(self._cancel.click, lambda _: self._close_question(), message, [self._doomed], question),
            act(self._confirm.click, self._delete_model, message, [self._doomed], question),
        ]

    def refresh(self, values: Inputs) -> Updates:
        models = self._listed()
        rows = [self._row(name, model) for name, model in models.items()]
        name = str(values[self.model]) if values[self.model] in list(models) else next(iter(models), "")
        fetches = [job for job in list_jobs(self._catalog.root, "fetch") if not models.get(job.name)]
        return {
            self._table: fragment("table", rows=rows) if rows else note("There is no model yet."),
            self.model: offer(list(models), values[self.model]),
            self._exported: self._export_status(name, models.get(name), values[self.quant]),
            self._fetching: "".join(job_status(job, job.name) for job in fetches[-3:] if job.state != "finished"),
        }

    def _listed(self) -> dict[str, Model | None]:
        """Return the models by name, and then None for each run that has yet to make one."""
        models = self._catalog.models()
        return {**models, **{name: None for name in list_runs(self._catalog) if name not in models}}

    def _row(self, name: str, model: Model | None) -> dict[str, str]:
        kind, base, size = "an unfinished run", "", ""
        if model and model.folder:
            kind, base = run.stage if (run := model.run) else "", self._catalog.base_of(model) or ""
            size = _megabytes(sum(path.stat().st_size for path in model.folder.glob("*.safetensors")))
        elif model:
            kind = "named on the command line" if model == self._catalog.requested else "public"
        return {"name": name, "kind": kind, "made from": base, "size": size}

    def _gguf_path(self, name: str, quant: str) -> Path:
        """Each export has a folder of its own, since Ollama looks for the name Modelfile."""
        stem = f"{name.replace('/', '-')}-{quant}"
        return self._catalog.root / EXPORTS / stem / f"{stem}.gguf"

    def _start_export(self, values: Inputs) -> None:
        model = self._catalog.model(values[self.model])
        output = self._gguf_path(model.name, values[self.quant])
        named = {name: getattr(model.source, name) for name in ("load_from", "lora_weight", "tokenizer")}
        flags = {name: value for name, value in named.items() if value} | self._catalog.shared_flags(device=False)
        flags |= {"quant": values[self.quant], "output": output, "overwrite": "1"}
        submit(self._catalog.root, "export", output.name, command_line("export", flags))

    def _export_status(self, name: str, model: Model | None, quant: str) -> str:
        path = self._gguf_path(name, quant)
        job = find_job(self._catalog.root, "export", path.name)
        if job is None:
            return ""
        written = (path, path.with_name("Modelfile"), path.with_suffix(".gbnf"))
        files = [file for file in written if file.is_file() and job.state == "finished"]
        links = [(file.name, _megabytes(file.stat().st_size), _address(file)) for file in files]
        is_stale = files and model and model.modified > path.stat().st_mtime
        warning = note("The model has changed since this export. Export it again.", "problem") if is_stale else ""
        output = fragment("log", text=f"$ {job.command_line}\n{job.log}")
        return job_status(job, path.name) + warning + fragment("downloads", files=links) + output

    def _start_fetch(self, values: Inputs) -> None:
        start_fetch(self._catalog, values[self._hub_id])

    def _ask(self, values: Inputs) -> Updates:
        name = str(values[self.model])
        model = chosen(self._listed(), name, "models")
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
