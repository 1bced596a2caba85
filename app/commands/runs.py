"""`kindling list` shows one line for each training run. Reports compare runs by the same facts."""

import json
import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...base.errors import UserError
from ...base.files import RUN_FILE
from ...base.settings import Settings, setting
from ...eval.verdict import HIGHER_IS_BETTER, metric_name
from ...formats.run import Run, Validation, read_run, read_training_run
from ...trainer.run.locks import is_locked
from ...trainer.run.logs import METRICS, read_log
from ..cli.console import print_table

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class ListSettings(Settings):
    save_dir: str = setting("out", "the folder that holds the runs")
    json: bool = setting(False, "print one JSON object for each run, instead of a table")


class RunSummary:
    """A run's facts, from its record and its log. The attributes are the keys of the --json output."""

    def __init__(self, folder: Path, run: Run, metrics: list[dict[str, Any]]) -> None:
        self.name = folder.resolve().name
        self.stage = run.stage
        self.state = "finished" if run.status == "finished" else "running" if is_locked(folder) else "stopped"
        base: str = run.settings.get("from_weight", "none")
        self.base = None if base.lower() == "none" else base  # None for a model that was trained from scratch.
        self.data: list[str] = run.settings["data_path"]  # Empty for the starter data.
        self.learning_rate: float | None = run.settings.get("learning_rate")
        self.steps: int = metrics[-1]["step"] if metrics else 0

        history = validations(run, metrics)
        best = min(reversed(history), key=lambda validation: validation.cost, default=None)
        metric = history[0].deciding_metric if history else None
        # Bits per byte ranks a run's weights almost as its loss does, and can be compared between tokenizers.
        if metric == "val_loss" and "val_bpb" in history[0].metrics:
            metric = "val_bpb"
        self.metric = metric  # The validation metric that the next values give. None if nothing was held out.
        self.higher_is_better = HIGHER_IS_BETTER[metric] if metric else None
        self.before = history[0].metrics[metric] if metric else None
        self.best = best.metrics[metric] if best and metric else None
        self.best_step = best.step if best else None
        self.final = history[-1].metrics[metric] if metric else None
        self.saved = run.after.get(metric) if run.after and metric else None  # The best weights' or the last ones'.
        self.size_bytes = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())

    def cells(self) -> dict[str, str]:
        """Return the run's row of a table, by column."""
        direction = "higher" if self.higher_is_better else "lower"
        metric = f"{metric_name(self.metric)} ({direction} is better)" if self.metric else ""
        return {
            "run": self.name,
            "stage": self.stage,
            "state": self.state,
            "base": _short_name(self.base) if self.base else "new",
            "data": ", ".join(map(_short_name, self.data)) or "starter data",
            "rate": f"{self.learning_rate:g}" if self.learning_rate else "",
            "steps": f"{self.steps:,}",
            "metric": metric,
            "best": "" if self.best is None else f"{self.best:.3f} at {self.best_step:,}",
            "final": "" if self.final is None else f"{self.final:.3f}",
            "size": f"{self.size_bytes / 1e6:,.1f} MB",
        }


def list_command(settings: ListSettings) -> None:
    root = Path(settings.save_dir).expanduser()
    summaries = []
    for folder in reversed(find_runs(root)):
        try:
            summaries.append(RunSummary(folder, read_training_run(folder), read_log(folder / METRICS)))
        except UserError as error:  # One damaged run should not hide the others.
            log.warning(str(error))
    if settings.json:
        for summary in summaries:
            print(json.dumps(vars(summary)))
    elif summaries:
        print_table([summary.cells() for summary in summaries])
    else:
        log.info(f"There is no training run in {root} yet. `kindling quickstart` makes one.")


def find_runs(folder: Path) -> list[Path]:
    """Return the folder itself if it is a training run, or else the runs inside it, most recently active first."""
    runs = [folder] if _is_training_run(folder) else list(filter(_is_training_run, folder.glob("[!.]*/")))
    return sorted(
        runs, key=lambda run: (run / METRICS if (run / METRICS).is_file() else run).stat().st_mtime, reverse=True
    )


def _is_training_run(folder: Path) -> bool:
    """A run that failed before its first step has logged nothing, and only its run.json tells."""
    if (folder / METRICS).is_file():
        return (folder / RUN_FILE).is_file()
    with suppress(UserError):
        return bool((run := read_run(folder)) and run.rows_per_step)
    return False


def find_save_dirs(root: Path) -> list[Path]:
    """Return a save folder, and the folders in it that are not runs themselves, where a recipe may keep its runs."""
    return [root, *(folder for folder in sorted(root.glob("[!.]*/")) if not (folder / RUN_FILE).exists())]


def validations(run: Run, metrics: list[dict[str, Any]]) -> list[Validation]:
    """Return every validation of a run, starting with the one before training."""
    before = run.before
    if not before:
        return []
    logged = [record for record in metrics if before.keys() <= record.keys()]
    return [Validation(0, before), *(Validation(row["step"], {name: row[name] for name in before}) for row in logged)]


def _short_name(path: str) -> str:
    return Path(path).name or path
