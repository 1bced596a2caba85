"""`kindling report` writes a self-contained HTML page, without scripts, that shows one run or compares several."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from ....base.errors import UserError
from ....base.files import atomic_write
from ....base.settings import Settings, setting
from ....base.wording import plural
from ....eval.verdict import before_and_after, compare_runs, describe_side_effects, metric_name, verdict
from ....formats.run import Run, read_training_run
from ....trainer.run.logs import METRICS, SAMPLES, read_log
from ..runs import RunSummary, find_runs, validations
from .curves import History, draw_comparison, draw_curves, run_color

log = logging.getLogger(__name__)

# A file with this tag is an earlier report, which may be replaced without --overwrite.
SIGNATURE = '<meta name="generator" content="Kindling report">'
TEMPLATE = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(
    resources.files(__package__).joinpath("report.jinja").read_text(encoding="utf-8")
)


@dataclass(frozen=True, kw_only=True)
class ReportSettings(Settings):
    run: tuple[str, ...] = setting(
        (), "the runs to show and compare, by name or folder; all of --save_dir by default", positional=True
    )
    save_dir: str = setting("out", "the folder that holds the runs")
    output: str | None = setting(None, "the file to write; by default report.html in the folder being reported on")
    overwrite: bool = setting(False, "replace that file even if it is not an earlier report")


def report(settings: ReportSettings) -> None:
    root = Path(settings.save_dir).expanduser()
    named = [root / name if (root / name).is_dir() else Path(name).expanduser() for name in settings.run] or [root]
    runs: list[Path] = []
    for folder in named:
        if not find_runs(folder):
            raise UserError(f"There is no training run in {folder}. Name another folder, or run `kindling quickstart`.")
        runs += reversed(find_runs(folder))
    default_folder = named[0] if len(named) == 1 else root if root.is_dir() else Path()
    output = Path(settings.output or default_folder / "report.html").expanduser()
    if output.is_dir() or (output.exists() and not (settings.overwrite or SIGNATURE.encode() in output.read_bytes())):
        raise UserError(f"{output} already exists. Choose another --output, or replace a file with --overwrite.")
    with atomic_write(output) as temporary:
        temporary.write_text(render_runs(runs, whole_page=True, compare=len(named) > 1), encoding="utf-8")
    log.info(f"Saved {output}")


def render_runs(
    folders: list[Path], whole_page: bool = False, compare: bool = False, reword: Callable[[str], str] = str
) -> str:
    """Return the runs' report as an HTML fragment, or as a whole page. With `compare`, their curves are overlaid.

    `reword` is applied to each verdict.
    """
    records = {folder: read_training_run(folder) for folder in folders}
    runs = [_template_values(folder, records[folder]) for folder in folders]
    # These decide a run's held-out data. The rest of its fingerprint names other models.
    splits = {
        (run.data.fingerprint.partition(" ")[0], run.settings.get("val_fraction"), run.settings.get("data_version"))
        for run in records.values()
    }
    return TEMPLATE.render(
        runs=runs,
        reword=reword,
        rows=[(run_color(index), run["cells"]) for index, run in enumerate(runs)] if len(runs) > 1 else [],
        overlaid=draw_comparison([run["history"] for run in runs]) if compare else {},
        same_data=len(splits) == 1,
        differences=compare_runs(records) if compare else [],
        whole_page=whole_page,
        signature=SIGNATURE,
    )


def _template_values(folder: Path, run: Run) -> dict[str, Any]:
    metrics = read_log(folder / METRICS)
    row = RunSummary(folder, run, metrics)
    before = run.before or {}
    after = run.after or (validations(run, metrics)[-1].metrics if before else {})
    history = History(metrics, before, row.best_step)
    is_judged = run.saved_step is not None
    return {
        "name": row.name,
        "stage": run.stage,
        "cells": row.cells(),
        "summary": _summary(run, metrics),
        "held_out": [(metric_name(name), value, after.get(name)) for name, value in before.items()],
        "verdict": verdict(run, Path(row.name)) if is_judged else None,
        "side_effects": describe_side_effects(run).partition("\n")[0] if is_judged else "",
        "examples": before_and_after(run) if is_judged else [],
        "measure": metric_name(run.baselines.get("measure", "")),
        "history": history,
        "curves": draw_curves(history),
        "samples": read_log(folder / SAMPLES)[-8:],
        "settings": {name: value for name, value in (run.settings | run.versions).items() if value not in (None, [])},
    }


def _summary(run: Run, metrics: list[dict[str, Any]]) -> dict[str, str]:
    last = metrics[-1] if metrics else {"step": 0, "tokens": 0, "seconds": 0}
    summary = {"status": "finished" if run.status == "finished" else "not finished"}
    if run.device:
        summary["device"] = ", ".join(run.device.values())
    summary["steps"] = f"{last['step']:,}"
    summary["tokens"] = f"{last['tokens']:,}"
    summary["time"] = f"{last['seconds']:,.0f} s"
    if last["seconds"]:
        summary["speed"] = f"{last['tokens'] / last['seconds']:,.0f} tokens/s"
    if run.held_out.unit:
        summary["held out"] = plural(run.held_out.count, run.held_out.unit)
    if run.peak_memory:
        summary["peak memory"] = f"{run.peak_memory / 1e6:,.0f} MB"
    return summary
