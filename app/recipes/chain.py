"""Run steps in order: pass over those that are done, and resume the one that was stopped."""

import glob
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...dataset.files import find_files
from ...device.errors import UserError
from ...device.training import awake
from ...eval.remote import is_address
from ...model.lookup import locate_config
from ...model.storage import DRAFT_PREFIX, remove
from ...trainer.algorithm import Stage
from ...trainer.interrupt import Interrupted
from ...trainer.run_folder import RunFolder, exclusive
from ...trainer.train import train
from ..export import export
from .reading import Step
from .results import LEDGER, Ledger, Source, State, run_state, source_of, stamp

log = logging.getLogger(__name__)

MODEL_FLAGS = ("from_weight", "teacher", "reward_model_path", "load_from", "prm", "reference")


def run_chain(steps: Sequence[Step], root: Path) -> None:
    refusal = f"Another recipe is running in {root}. Wait for it, or choose another --save_dir."
    with exclusive(root / LEDGER, refusal), awake():
        ledger, before = Ledger(root), ""
        # A night's run should not end at its third step, on a mistake that was there from the start.
        _check_inputs(steps)
        _check_results(steps, ledger)
        for number, step in enumerate(steps, start=1):
            log.info(f"\n{number} of {len(steps)}: {step.name}")
            if step.result is None:
                step.action(step.settings)
                continue
            source = source_of(step, before)
            state = _state(step, source, ledger)
            if state.kind == "done":
                log.info(f"Done before: {step.result}")
            elif step.command == "export":
                _export(step, source, state, ledger)
            else:
                _train(step, source, state)
            before = before if step.command == "export" else stamp(step.result)


def _state(step: Step, source: Source, ledger: Ledger) -> State:
    assert step.result
    return ledger.state(step.result, source) if step.command == "export" else run_state(step, source)


def _train(step: Step, source: Source, state: State) -> None:
    settings = replace(step.settings, recipe=source)
    if not isinstance(step.action, Stage):
        step.action(settings)
        return
    try:
        train(step.action, replace(settings, overwrite=False, from_resume=True) if state.kind == "begun" else settings)
    except Interrupted as stop:
        stop.args = (f"Stopped and saved in {step.name}. Run the same command again to continue.",)
        raise


def _export(step: Step, source: Source, state: State, ledger: Ledger) -> None:
    assert step.result
    for unfinished in step.result.parent.glob(f"{DRAFT_PREFIX}*-{glob.escape(step.result.name)}"):
        remove(unfinished)
    ledger.record(step.result, source, done=False)
    export(replace(step.settings, overwrite=True) if state.kind == "begun" else step.settings)
    ledger.record(step.result, source, done=True)


def _check_inputs(steps: Sequence[Step]) -> None:
    """Each file must be there, and each model too, unless an earlier step makes it."""
    made: set[Path] = set()
    for step in steps:
        values = vars(step.settings)
        find_files([*values.get("data_path", ()), *values.get("val_path", ())])
        from_starter = step.action.made_by if isinstance(step.action, Stage) and not values["data_path"] else {}
        for flag in MODEL_FLAGS:
            names, root = values.get(flag) or (), Path(values.get("save_dir", "")).expanduser()
            for name in [names] if isinstance(names, str) else names:
                if flag in from_starter and name == from_starter[flag].settings().save_weight:
                    made |= {(root / name).resolve(), (root / "pretrain").resolve()}
                is_made = not made.isdisjoint({(root / name).resolve(), Path(name).resolve()})
                if not (is_made or is_address(name) or name.lower() == "none"):
                    try:
                        locate_config(name, root)
                    except UserError as error:
                        raise UserError(f"No step before {step.name} makes its {flag}. {error}") from None
        made |= {step.result.resolve()} if step.result else set()


def _check_results(steps: Sequence[Step], ledger: Ledger) -> None:
    makers: dict[str, str] = {}
    before = ""
    for step in steps:
        if not (result := step.result):
            continue
        if makers.setdefault(result.name, step.name) != step.name:
            raise UserError(f"[{makers[result.name]}] and [{step.name}] would both write {result.name}. Rename one.")
        state = _state(step, source_of(step, before), ledger)
        if step.command == "export":
            is_free = step.settings.overwrite or not result.exists()
        else:
            before = stamp(result) if state.kind == "done" else "to be made"
            with RunFolder(step.settings) as folder:
                is_free = folder.obstacle() is None
        if state.kind == "new" and not is_free:
            raise UserError(
                f"The step {step.name} would replace {result}: {state.why}. Choose another --save_dir, "
                "or give --overwrite, which keeps the steps that are still done."
            )
