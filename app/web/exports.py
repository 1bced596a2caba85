"""The page's exports. Each has a folder of its own, since Ollama looks for the name Modelfile."""

import re
from pathlib import Path
from urllib.parse import quote

from ..commands.export import how_to_run
from ..jobs import Job, list_jobs, submit
from .catalog import EXPORTS, Catalog, Model
from .training.goals import command_line
from .widgets import fragment, job_status
from .wording import in_page_words

FOLDER = "transformers"
FORMATS = {
    "q8_0": "GGUF in 8 bits: quick, and nearly exact",
    "iq4_nl": "GGUF in 4 bits: smallest, takes ten minutes",
    "f16": "GGUF in 16 bits: exact, and twice the size",
    "q4_0": "GGUF in 4 bits that Kindling runs too (q4_0)",
    "q4_k_m": "GGUF in q4_k_m, which needs llama.cpp",
    FOLDER: "A folder for transformers",
}
COST_LINE = re.compile(r"^(?:Cost: |On \d|.*The file is worse|.*was not measured).*", re.MULTILINE)


def start_export(catalog: Catalog, model: Model, form: str) -> None:
    output = catalog.root / EXPORTS / _stem(model, form)
    output = output if form == FOLDER else output / f"{output.name}.gguf"
    named = {name: getattr(model.source, name) for name in ("load_from", "lora_weight", "tokenizer")}
    flags = {name: value for name, value in named.items() if value} | catalog.shared_flags(device=False)
    flags |= {"format" if form == FOLDER else "quant": form, "output": output, "overwrite": "1"}
    submit(catalog.root, "export", output.name, command_line("export", flags))


def describe_exports(catalog: Catalog) -> str:
    """Return every export that exists or was asked for, the latest first."""
    root = catalog.root / EXPORTS
    jobs = {job.name.removesuffix(".gguf"): job for job in reversed(list_jobs(catalog.root, "export"))}
    models = {_stem(model, form): model for model in catalog.models().values() for form in FORMATS}
    stems = dict.fromkeys([*jobs, *sorted(folder.name for folder in root.glob("[!.]*/"))])
    cards = "".join(_describe(root / stem, jobs.get(stem), models.get(stem)) for stem in stems)
    return cards and fragment("heading", title="Your exports") + cards


def _describe(folder: Path, job: Job | None, model: Model | None) -> str:
    status = job_status(job, folder.name) if job and job.state != "finished" else ""
    files = sorted((file for file in folder.glob("[!.]*") if file.is_file()), key=lambda file: file.suffix != ".gguf")
    if not files or (job and job.is_alive):
        return status
    names = {file.suffix: Path(file.name) for file in files}
    usage = "Download all of these into one folder, and give that folder to transformers."
    if ".gguf" in names:
        commands = how_to_run(names[".gguf"], None, names.get(".gbnf"), Path("Modelfile"), not model or model.chats)
        usage = f"Download these into one folder, and open a terminal there. {commands}"
    log = job.log.partition(" Run it with")[0] if job and not status else ""
    return status + fragment(
        "export",
        title=folder.name,
        is_stale=bool(model and model.modified > files[0].stat().st_mtime),
        costs=COST_LINE.findall(in_page_words(log)),
        files=[(file.name, megabytes(file.stat().st_size), _address(file)) for file in files],
        usage=usage.splitlines(),
        output=f"$ {job.command_line}\n{log}" if job and log else "",
    )


def _stem(model: Model, form: str) -> str:
    return f"{model.name.replace('/', '-')}-{form}"


def _address(file: Path) -> str:
    """Return the link by which Gradio serves an export, to a browser that has logged in."""
    return f"gradio_api/file={quote(file.resolve().as_posix())}"


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e5 else f"{size / 1e3:,.1f} kB"
