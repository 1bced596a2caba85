"""Run a recipe's steps in order. Finished steps are skipped, and an interrupted step is resumed."""

import logging
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from ...base.errors import UserError
from ...base.interrupt import Interrupted
from ...dataset.documents.search.index import find_documents
from ...dataset.files.file_types import is_table
from ...dataset.files.paths import find_files
from ...device.training import awake
from ...eval.client import is_url
from ...formats.lookup import locate_config
from ...trainer.algorithm import Stage
from ...trainer.run.folder import RecipeStep, RunFolder
from ...trainer.run.locks import exclusive
from ...trainer.starter import default_models
from ...trainer.train import train
from .reading import Step
from .results import MANIFEST_FILE, ExportManifest, Provenance, Status, output_hash, step_provenance, step_status

log = logging.getLogger(__name__)

MODEL_FLAGS = ("from_weight", "teacher", "reward_model_path", "load_from", "prm", "reference", "judge")
# Rows that were made from a table follow these, and keep any corrections.
FOLLOWED = {"the data", "decline", "minutes"}


def run_steps(steps: Sequence[Step], root: Path) -> None:
    busy_message = f"Another recipe is running in {root}. Wait for it, or choose another --save_dir."
    with exclusive(root / MANIFEST_FILE, busy_message), awake():
        manifest = ExportManifest(root)
        # Check every step first, so that an overnight run does not fail at its third step because of a typo.
        _check_inputs(steps)
        _check_outputs(steps, manifest)
        previous_hash = ""
        for number, step in enumerate(steps, start=1):
            log.info(f"\nStep {number} of {len(steps)}: {step.name}")
            if step.command == "eval" and (empty := _empty_test_file(steps, step)):
                log.warning(f"Nothing is measured, because no question was kept in {empty}. Give more documents.")
                continue
            if step.output is None:
                step.action(step.settings)
                continue
            provenance = step_provenance(step, previous_hash)
            status = step_status(step, provenance, manifest)
            if status.state == "done":
                log.info(f"Done before: {step.output}")
            elif step.trains:
                _train(step, RecipeStep(provenance, _later_outputs(steps, step)), status)
            else:
                _write_file(step, provenance, status, manifest)
            if step.trains:  # Later steps depend on no export, and on synthesized rows only as their data.
                previous_hash = output_hash(step.output)


def _empty_test_file(steps: Sequence[Step], step: Step) -> str | None:
    """Return the step's data, if that is a file of held-out questions in which `synthesize` has left none."""
    test_files = (each.settings.test_output for each in steps if each.command == "synthesize")
    used = (name for name in test_files if _data_paths(step) == [name])
    return next((name for name in used if not Path(name).expanduser().stat().st_size), None)


def _later_outputs(steps: Sequence[Step], step: Step) -> frozenset[Path]:
    """Return what the steps after this one write. They all run again if this one does."""
    return frozenset(later.output for later in steps[steps.index(step) + 1 :] if later.output)


def _train(step: Step, recipe: RecipeStep, status: Status) -> None:
    settings = step.settings
    if not isinstance(step.action, Stage):  # Training a tokenizer cannot be resumed.
        step.action(settings, recipe)
        return
    if status.state == "interrupted":
        settings = settings.updated(overwrite=False, from_resume=True)
    try:
        train(step.action, settings, recipe=recipe)
    except Interrupted as stop:
        stop.args = (f"Stopped during {step.name}, and saved a checkpoint. Run the same command again to continue.",)
        raise


def _write_file(step: Step, provenance: Provenance, status: Status, manifest: ExportManifest) -> None:
    """Export or synthesize. An interrupted export begins again, and interrupted rows are continued."""
    assert step.output
    settings = step.settings
    if step.command == "synthesize":
        # The step's record has to stand before its first row does, so any old rows are moved aside now.
        follows = status.changed and status.changed <= FOLLOWED and not settings.reads_documents
        begins_again = status.state == "new" and settings.overwrite and not follows
        for path in filter(Path.exists, settings.files) if begins_again else ():
            names = (path.with_name(f"{path.name}.old{number or ''}") for number in count())
            path.replace(next(name for name in names if not name.exists()))
        settings = settings.updated(overwrite=False)
    elif status.state == "interrupted":
        settings = settings.updated(overwrite=True)
    manifest.record(step.output, provenance, done=False)
    step.action(settings)
    manifest.record(step.output, provenance, done=True)


def _check_inputs(steps: Sequence[Step]) -> None:
    """Raise UserError if a data file or a model is missing that no earlier step creates."""
    created: set[Path] = set()
    for step in steps:
        values = step.settings.flat()
        root = Path(values.get("save_dir", "")).expanduser()
        find_documents(values.get("documents", ()))
        if step.command == "synthesize":
            find_documents(values["data_path"])
            created |= {path.resolve() for path in step.settings.files}
        else:
            find_files([path for path in _data_paths(step) if Path(path).expanduser().resolve() not in created])
        # A stage that runs on the starter data first trains its default models, if they are missing.
        uses_starter_data = isinstance(step.action, Stage) and not values["data_path"]
        made_on_demand = default_models(step.settings) if uses_starter_data else {}
        for flag in MODEL_FLAGS:
            names = values.get(flag) or ()
            for name in [names] if isinstance(names, str) else names:
                if flag in made_on_demand:
                    created |= {(root / name).resolve(), (root / "pretrain").resolve()}
                will_exist = (root / name).resolve() in created or Path(name).resolve() in created
                if will_exist or is_url(name) or is_table(name) or name.lower() == "none":
                    continue
                try:
                    locate_config(name, root)
                except UserError as error:
                    raise UserError(f"No step before {step.name} makes its {flag}. {error}") from None
        if step.output:
            created.add(step.output.resolve())


def _data_paths(step: Step) -> list[str]:
    values = step.settings.flat()
    return [*values.get("data_path", ()), *values.get("val_path", ())]


def _check_outputs(steps: Sequence[Step], manifest: ExportManifest) -> None:
    """Raise UserError if two steps have the same output, or if a step would replace something without permission."""
    writers: dict[str, str] = {}  # The name of the step that writes each output.
    previous_hash = ""
    unwritten: set[Path] = set()  # The files of rows that a step has yet to write, or to finish.
    for step in steps:
        output = step.output
        if output is None:
            continue
        if output.name in writers:
            raise UserError(f"[{writers[output.name]}] and [{step.name}] would both write {output.name}. Rename one.")
        writers[output.name] = step.name
        if any(Path(path).expanduser().resolve() in unwritten for path in _data_paths(step)):
            status = Status("new", "its data is being synthesized again")
        else:
            status = step_status(step, step_provenance(step, previous_hash), manifest)
        if step.command == "synthesize" and status.state != "done":
            unwritten |= {path.resolve() for path in step.settings.files}
        if not step.trains:
            may_write = step.settings.overwrite or not output.exists()
        else:
            # The placeholder matches no stored hash, so every step after one that has to run is out of date too.
            previous_hash = output_hash(output) if status.state == "done" else "not trained yet"
            with RunFolder(step.settings.output, _later_outputs(steps, step)) as folder:
                may_write = not folder.needs_overwrite()
                if status.state == "new" and may_write and (obstacle := folder.obstacle()):
                    raise UserError(f"The step {step.name} cannot run. {obstacle}")
        if status.state == "new" and not may_write:
            raise UserError(
                f"The step {step.name} would replace {output}: {status.reason}. Choose another --save_dir, "
                "or pass --overwrite, which keeps the steps that are up to date."
            )
