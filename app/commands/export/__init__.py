"""The `kindling export` command. It writes a complete and checked export, or nothing."""

import glob
import logging
import re
import shutil
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ....base.errors import UserError
from ....base.files import atomic_write, remove, remove_leftovers
from ....base.settings import Settings, setting
from ....base.wording import shell_line
from ....formats.export.defaults import GRAMMAR_START, label_grammar
from ....formats.export.transformers_folder import write_folder
from ....formats.gguf.support import gguf_context, gguf_obstacle
from ....formats.replacement import commit_replacement, staging_folder, taking_turns
from ....formats.run import read_run
from ....formats.saved_model import SavedModel
from ....model.inference.sampling import Sampling
from ....trainer.run.dependents import describe_dependent
from ...inference_settings import SourceSettings
from .cost import report_cost
from .llama_cpp import find_program
from .quantizing import BLOCK_QUANTS, K_QUANTS, CalibrationSettings, write_gguf
from .verify import verify_gguf

log = logging.getLogger(__name__)

FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
CALIBRATED = (*BLOCK_QUANTS, *K_QUANTS)


@dataclass(frozen=True, kw_only=True)
class ExportSettings(Settings):
    TITLE = "Export"

    format: str | None = setting(
        None,
        "the format to write; gguf by default, or transformers if --output names a folder",
        choices=("gguf", "transformers"),
    )
    quant: str | None = setting(
        None,
        "the precision of the weights; by default q8_0 for gguf, and for transformers the model's own dtype "
        "(f32 with an adapter); iq4_nl is the best in 4 bits; the k-quants need llama.cpp",
        choices=(*FLOATS, "q8_0", *CALIBRATED),
    )
    output: str | None = setting(
        None, "the file or folder to write; by default it is named after the model, in --save_dir"
    )
    merge: bool = setting(True, "merge a LoRA adapter into its base; 0 writes the adapter separately")
    verify: bool | None = setting(
        None, "run the GGUF file in llama.cpp and compare it with the model; on by default if llama.cpp is on PATH"
    )
    system: str | None = setting(
        None, 'the system prompt to export with; by default the one that the model was trained with; "" for none'
    )
    temperature: float | None = setting(
        None,
        f"the export's default temperature; {Sampling.temperature}, or 0 for a model that gives exact answers",
        least=0,
    )
    overwrite: bool = setting(False, "replace an existing export")
    push_to_hub: str | None = setting(None, "also upload the export to this Hugging Face repository, as owner/name")
    private: bool = setting(True, "with --push_to_hub: keep the repository private; 0 publishes it")
    model: SourceSettings = SourceSettings()
    calibration: CalibrationSettings = CalibrationSettings()

    @property
    def as_folder(self) -> bool:
        """Whether to write a transformers folder, as opposed to a GGUF file."""
        if self.format:
            return self.format == "transformers"
        if not self.output or self.output.lower().endswith(".gguf"):
            return False
        return self.quant in (None, *FLOATS)

    def target(self, quant: str) -> Path:
        """Return the path to write, which is --output or a name made from the model and `quant`."""
        suffix = "" if self.as_folder else ".gguf"
        default = self.model.root / f"{self.model.name.rpartition('/')[2]}-{quant}{suffix}"
        return Path(self.output or default).expanduser()

    def sampling(self, saved: SavedModel) -> Sampling:
        """Return the sampling settings that the export carries."""
        given = {} if self.temperature is None else {"temperature": self.temperature}
        return Sampling.from_flat(given).for_model(saved.lineage)

    def check_flags(self) -> None:
        """Raise `UserError` if the flags conflict, or need a llama.cpp program that is not installed."""
        if "private" in self.given() and self.push_to_hub is None:
            raise UserError("--private is for --push_to_hub. Give that too, or leave --private out.")
        if self.model.quantize:
            raise UserError("--quantize is for running a model. To export it so, give --quant q8_0 or q4_0.")
        if (given := self.calibration.changed()) and self.quant not in CALIBRATED:
            raise UserError(f"--{min(given)} is for a --quant below 8 bits, such as iq4_nl. Give one, or leave it out.")
        if self.calibration.calibration_path and self.calibration.minutes == 0:
            raise UserError("--minutes 0 rounds without any text. Leave out that, or --calibration_path.")
        if self.as_folder and (self.verify or self.quant not in (None, *FLOATS)):
            flag = "--verify" if self.verify else f"--quant {self.quant}"
            raise UserError(f"{flag} is for --format gguf. A transformers folder takes --quant {', '.join(FLOATS)}.")
        if self.verify:
            find_program("llama-server", "--verify")
        if self.quant in K_QUANTS:
            find_program("llama-quantize", f"--quant {self.quant}")


def export(settings: ExportSettings) -> Path:
    """Export the model, and return the file or folder that was written."""
    settings.check_flags()
    saved = settings.model.open_with_system(settings.system)
    if not settings.as_folder or settings.temperature is not None:
        saved.require("text")
    if not settings.as_folder and (obstacle := gguf_obstacle(saved.config, saved.tokenizer)):
        raise UserError(f"This model cannot become a GGUF file: {obstacle}. Export with --format transformers instead.")
    if settings.temperature is not None:
        saved = replace(saved, lineage=replace(saved.lineage, greedy=settings.temperature == 0))
    if control := next((token for token in saved.tokenizer.control if token in (saved.lineage.system or "")), None):
        log.warning(f"The system prompt has {control}. It is text here, but a control token in Ollama and elsewhere.")
    if not settings.merge and not saved.adapter:
        raise UserError(f"{settings.model.load_from} has no adapter to write separately. Leave --merge out.")
    quant = settings.quant or (_default_float_type(saved) if settings.as_folder else "q8_0")
    if settings.merge:
        saved = saved.merged()
    name = settings.model.name.rpartition("/")[2]
    output = settings.target(quant)
    repository = None
    if settings.push_to_hub is not None:
        from ....formats.upload import FOLDER_PATTERNS, Repository

        gguf_patterns = [glob.escape(path.name) for path in _gguf_paths(saved, output)]
        replaces = FOLDER_PATTERNS if settings.as_folder else gguf_patterns
        repository = Repository(settings.push_to_hub, settings.private, settings.overwrite, replaces)
        repository.check()  # A wrong name or token is reported before the export's minutes are spent.
    write = _export_folder if settings.as_folder else _export_gguf
    # Each export chooses names and clears drafts by what it finds in the folder.
    with taking_turns(output.resolve().parent if settings.as_folder else output.parent, "export"):
        files = write(settings, saved, name, quant, output)
    if repository:
        try:
            address = repository.upload(files)
        except UserError as error:
            raise UserError(f"{error} The export is in {output}, and a second try needs --overwrite.") from None
        log.info(f"Uploaded to {address}, which is {'private' if repository.private else 'public'}.")
    return output


def _default_float_type(saved: SavedModel) -> str:
    """Return the type that the weights are stored in, or f32 for a model with an adapter."""
    if saved.adapter:
        return "f32"  # In the base model's half precision, the adapter's small changes would be rounded away.
    stored_dtype = next(iter(saved.weights.values())).dtype
    return next((name for name, dtype in FLOATS.items() if dtype == stored_dtype), "f32")


def _export_folder(settings: ExportSettings, saved: SavedModel, name: str, quant: str, output: Path) -> list[Path]:
    """Write a transformers folder, and return its files. The user's own files in an earlier export are kept."""
    output = output.resolve()
    run = read_run(output)
    if output in (saved.path.resolve(), Path(saved.base.name)) or (run and run.stage != "export"):
        raise UserError(f"{output} holds the model itself, or a training run. Choose another --output.")
    if output.is_file() or any(output.glob("[!.]*")):
        _check_replaceable(output, bool(run), settings.overwrite, [settings.model.root, output.parent])

    staging = staging_folder(output)
    if staging.exists() and not ((staged := read_run(staging)) and staged.stage == "export"):
        raise UserError(f"{staging} is in the way. Move it, or choose another --output.")
    remove(staging)
    remove_leftovers(staging)
    with atomic_write(staging) as temporary:
        write_folder(temporary, saved, name, FLOATS[quant], settings.sampling(saved).flat())
    files = [output / path.name for path in staging.iterdir()]
    commit_replacement(output)
    log.info(f"Saved {output}, in {quant}")
    return files


def _gguf_paths(saved: SavedModel, output: Path) -> list[Path]:
    """Return the model's GGUF file, and then its unmerged adapter's if it has one."""
    return [output.with_name(f"{output.stem}-base.gguf"), output] if saved.adapter else [output]


def _export_gguf(settings: ExportSettings, saved: SavedModel, name: str, quant: str, output: Path) -> list[Path]:
    """Write and return a GGUF file and its Modelfile. An unmerged adapter goes to `output`, and its base beside it."""
    from ....formats.export import ollama
    from ....formats.gguf import writer

    if output.is_dir() or not output.name.isprintable() or '"' in output.name:
        raise UserError(
            f"--output {output} must name a file, such as model.gguf, without quotes or control characters."
        )
    model_path = _gguf_paths(saved, output)[0]
    adapter_path = output if saved.adapter else None
    modelfile_path = ollama.modelfile_path(output)
    sampling = settings.sampling(saved).flat()
    context, reason = gguf_context(saved.config)
    if reason:
        log.warning(f"The file's context is limited to {context:,} tokens, because {reason}.")
    modelfile = ollama.modelfile(saved, model_path, adapter_path, sampling).encode()

    protected = [model_path, output]
    # An identical Modelfile is no obstacle: it is left behind when its GGUF file is moved away.
    if not (modelfile_path.is_file() and modelfile_path.read_bytes() == modelfile):
        protected.append(modelfile_path)
    for path in filter(Path.exists, protected):
        if path.resolve() == Path(saved.base.name).resolve():
            raise UserError(f"{path} holds the model itself. Choose another --output.")
        is_export = ollama.is_ours(path) if path == modelfile_path else writer.is_ours(path)
        _check_replaceable(path, is_export, settings.overwrite, [settings.model.root])
    grammar_path = output.with_name(output.name.removesuffix(".gguf") + ".gbnf") if saved.lineage.labels else None
    if grammar_path and grammar_path.exists() and not grammar_path.read_bytes().startswith(GRAMMAR_START.encode()):
        raise _not_an_export(grammar_path)
    files = [*_gguf_paths(saved, output), modelfile_path, *filter(None, [grammar_path])]
    for path in files:
        remove_leftovers(path)

    with ExitStack() as stack:  # No file gets its final name until all are written and verified.
        stack.enter_context(atomic_write(modelfile_path)).write_bytes(modelfile)
        if grammar_path:
            stack.enter_context(atomic_write(grammar_path)).write_bytes(label_grammar(saved).encode())
        temporary_model = stack.enter_context(atomic_write(model_path))
        write_gguf(temporary_model, saved, name, quant, sampling, settings.calibration)
        if quant in CALIBRATED:
            report_cost(saved, temporary_model, settings.model.root)

        temporary_adapter = None
        if saved.adapter:
            temporary_adapter = stack.enter_context(atomic_write(output))
            writer.write_adapter(temporary_adapter, saved.adapter, saved.config, name)

        if settings.verify is None and not shutil.which("llama-server"):
            log.info("Not verified: llama.cpp is not on PATH.")
        elif settings.verify is None or settings.verify:
            verify_gguf(saved, temporary_model, temporary_adapter, quant, is_quantized=quant not in FLOATS)

    advice = how_to_run(model_path, adapter_path, grammar_path, modelfile_path, saved.lineage.chats)
    log.info(f"Saved {output} ({output.stat().st_size / 1e6:,.1f} MB) and {modelfile_path}. {advice}")
    return files


def how_to_run(model: Path, adapter: Path | None, grammar: Path | None, modelfile: Path, chats: bool) -> str:
    command = ["llama-cli" if chats else "llama-completion", "-m", str(model)]
    command += ["--lora", str(adapter)] if adapter else []
    command += ["--grammar-file", str(grammar)] if grammar else []
    command += [] if chats else ["-n", "200", "-p", "Once upon a time"]
    llama_cpp = f"Run it with llama.cpp:\n  {shell_line(*command)}\n"
    if adapter:
        return llama_cpp + "Ollama loads no adapters from release 0.34.1 on. For Ollama, export without --merge 0."
    name = re.sub(r"[^a-z0-9]", "-", model.stem.lower()).strip("-") or "kindling"
    return (
        llama_cpp + f"Or with Ollama:\n  {shell_line('ollama', 'create', name, '-f', modelfile)}\n  ollama run {name}"
    )


def _check_replaceable(path: Path, is_export: bool, overwrite: bool, save_dirs: list[Path]) -> None:
    """Raise `UserError` unless the path is an earlier export, which the user wants replaced and nothing needs."""
    if not is_export:
        raise _not_an_export(path)
    if not overwrite:
        raise UserError(f"{path} already exists. Choose another --output, or replace it with --overwrite.")
    for save_dir in save_dirs:
        if dependent := describe_dependent(path, save_dir):
            raise UserError(f"{dependent}, or choose another --output.")


def _not_an_export(path: Path) -> UserError:
    return UserError(f"{path} already exists, and Kindling did not export it. Move it, or choose another --output.")
