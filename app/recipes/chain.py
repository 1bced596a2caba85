"""Run steps in order: pass over those that are done, and resume the one that was stopped.

recipe.json keeps, for each result, what it was made from and a stamp of it. A step is done while both still hold.
"""

import hashlib
import logging
import uuid
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...dataset.cache import Cache
from ...dataset.files import find_files
from ...dataset.settings import DataSettings
from ...device.errors import UserError
from ...model.lineage import FORMAT_VERSION, RUN_FILE, check_format
from ...model.storage import read_json, write_json
from ...trainer.algorithm import Stage
from ...trainer.resume import NOT_STORED
from ...trainer.run_folder import RunFolder, exclusive
from ...trainer.settings import OutputSettings
from ...trainer.train import train
from ..export import ExportSettings
from .reading import Step

log = logging.getLogger(__name__)

LEDGER = "recipe.json"
STAMPED_BYTES = 1 << 16


def run_chain(steps: Sequence[Step], root: Path) -> None:
    with exclusive(root / LEDGER, f"Another recipe is running in {root}. Wait for it, or choose another --save_dir."):
        ledger = Ledger(root)
        inputs = {step.name: _inputs(step, root) for step in steps}
        _check_results(steps, inputs, ledger)
        before = ""
        for number, step in enumerate(steps, start=1):
            log.info(f"\n{number} of {len(steps)}: {step.name}")
            if result := _result(step.settings):
                before = _make(step, result, inputs[step.name] + before, ledger)
            else:  # It measures or shows something, and is run every time.
                step.action(step.settings)


class Ledger:
    def __init__(self, root: Path) -> None:
        self._path = root / LEDGER
        empty: dict[str, Any] = {"format_version": FORMAT_VERSION, "results": {}}
        stored = read_json(self._path) if self._path.exists() else empty
        if not isinstance(stored.get("format_version"), int):
            raise UserError(f"{self._path} was not written by Kindling. Move it, or choose another --save_dir.")
        check_format(stored["format_version"], self._path)
        self._entries: dict[str, dict[str, Any]] = stored["results"]

    def state(self, result: Path, source: str) -> str:
        """One of done, begun and new."""
        entry = self._entry(result)
        if not entry or entry["source"] != source or not _stamp(result):
            return "new"
        if entry["done"]:
            return "done" if _stamp(result) == entry["stamp"] else "new"
        return "begun"

    def attempt(self, result: Path) -> str:
        """It changes whenever the step starts anew, and with it the source of every later step."""
        return str(self._entry(result)["attempt"])

    def begin(self, result: Path, source: str) -> None:
        found = {"stamp": _stamp(result), "earlier": self._entry(result)}
        self._write(result, {"source": source, "attempt": uuid.uuid4().hex[:16], "done": False, **found})

    def finish(self, result: Path) -> None:
        self._write(result, self._entries[result.name] | {"done": True, "stamp": _stamp(result), "earlier": {}})

    def _entry(self, result: Path) -> dict[str, Any]:
        """An attempt that stopped before it had touched the result does not count."""
        entry: dict[str, Any] = self._entries.get(result.name, {})
        return entry["earlier"] if entry and not entry["done"] and entry["stamp"] == _stamp(result) else entry

    def _write(self, result: Path, entry: dict[str, Any]) -> None:
        self._entries[result.name] = entry
        write_json(self._path, {"format_version": FORMAT_VERSION, "results": self._entries})


def _make(step: Step, result: Path, source: str, ledger: Ledger) -> str:
    state, settings, trains = ledger.state(result, source), step.settings, isinstance(step.action, Stage)
    if state == "done":
        log.info(f"Done before: {result}")
        return ledger.attempt(result)
    if state == "new":
        ledger.begin(result, source)
    else:
        settings = replace(settings, overwrite=False, from_resume=True) if trains else replace(settings, overwrite=True)
    if trains:
        train(step.action, settings)
    else:
        step.action(settings)
    ledger.finish(result)
    return ledger.attempt(result)


def _check_results(steps: Sequence[Step], inputs: dict[str, str], ledger: Ledger) -> None:
    """A night's run should not end at its third step, on a folder that was in use from the start."""
    makers: dict[str, str] = {}
    before = ""
    for step in steps:
        if not (result := _result(step.settings)):
            continue
        if makers.setdefault(result.name, step.name) != step.name:
            raise UserError(f"[{makers[result.name]}] and [{step.name}] would both write {result.name}. Rename one.")
        if ledger.state(result, inputs[step.name] + before) != "new":
            before = ledger.attempt(result)
            continue
        before = "anew"
        if not _is_replaceable(step.settings, result):
            raise UserError(
                f"{result} is not what the step {step.name} would make now: its settings, its data or a step before it "
                "differ. Choose another --save_dir, or give --overwrite, which keeps the steps that are still done."
            )


def _is_replaceable(settings: Any, result: Path) -> bool:
    if isinstance(settings, ExportSettings):
        return settings.overwrite or not result.exists()
    with RunFolder(settings) as folder:
        return folder.obstacle() is None


def _result(settings: Any) -> Path | None:
    if isinstance(settings, ExportSettings):  # What a recipe trains is float32.
        return settings.target(settings.quant or ("f32" if settings.as_folder else "q8_0"))
    return settings.folder if isinstance(settings, OutputSettings) else None


def _inputs(step: Step, root: Path) -> str:
    """Of all that decides a step's result, but for the steps before it. Data is known by its content."""
    given = replace(step.settings, typed=frozenset()).given()
    chosen = {name: value for name, value in given.items() if name not in (*NOT_STORED, "output")}
    if isinstance(step.settings, DataSettings):
        files, held_out = (find_files(chosen.pop(name, ())) for name in ("data_path", "val_path"))
        chosen["data"] = Cache(root / ".cache").identify(files, held_out)
    return hashlib.sha256(repr((step.command, sorted(chosen.items()))).encode()).hexdigest()[:16]


def _stamp(result: Path) -> str | None:
    """Of a run's run.json, or of a GGUF's last weights."""
    path = result / RUN_FILE if result.is_dir() else result
    if not path.is_file():
        return None
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - STAMPED_BYTES))
        return hashlib.sha256(file.read()).hexdigest()[:16]
