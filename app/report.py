"""`kindling report`: one HTML page for a run or a folder of runs. It needs no other file, no script and no network."""

import json
import logging
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2

from ..device.errors import UserError
from ..model.lineage import RUN_FILE, read_run
from ..model.settings import Settings, setting
from ..model.storage import draft
from ..trainer.progress import MEASURE_NAMES
from ..trainer.run_folder import METRICS, SAMPLES
from .curves import draw_curves

log = logging.getLogger(__name__)

SIGNATURE = '<meta name="generator" content="Kindling report">'
TEMPLATE = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(
    resources.files(__package__).joinpath("report.jinja").read_text(encoding="utf-8")
)


@dataclass(frozen=True, kw_only=True)
class ReportSettings(Settings):
    run: str | None = setting(
        None, "a run's name or folder, or a folder of runs; all of --save_dir by default", positional=True
    )
    save_dir: str = setting("out", "the folder that holds the runs")
    output: str | None = setting(None, "the file to write; report.html in the folder that is reported on by default")
    overwrite: bool = setting(False, "replace a file there that is not an earlier report")


def report(settings: ReportSettings) -> None:
    root = Path(settings.save_dir).expanduser()
    folder = root / (settings.run or "")
    folder = folder if folder.is_dir() else Path(settings.run or root).expanduser()
    runs = list_runs(folder)
    if not runs:
        raise UserError(f"There is no training run in {folder}. Name another folder, or run `kindling quickstart`.")
    output = Path(settings.output or folder / "report.html").expanduser()
    if output.is_dir() or (
        output.exists() and not settings.overwrite and SIGNATURE.encode() not in output.read_bytes()
    ):
        raise UserError(f"{output} is already in use. Choose another --output, or replace a file with --overwrite.")
    with draft(output) as temporary:
        temporary.write_text(render_runs(runs[::-1], whole_page=True), encoding="utf-8")
    log.info(f"Saved {output}")


def list_runs(folder: Path) -> list[Path]:
    """The folder itself if it is a training run, else those inside it, the most recently active first."""
    logs = [folder / METRICS] if (folder / METRICS).is_file() else folder.glob(f"[!.]*/{METRICS}")
    return [
        path.parent
        for path in sorted(logs, key=lambda path: -path.stat().st_mtime)
        if path.with_name(RUN_FILE).is_file()
    ]


def render_runs(folders: list[Path], whole_page: bool = False) -> str:
    return TEMPLATE.render(runs=[_describe(folder) for folder in folders], whole_page=whole_page, signature=SIGNATURE)


def _describe(folder: Path) -> dict[str, Any]:
    run, metrics = read_run(folder), _read_lines(folder / METRICS)
    if run is None:
        raise UserError(f"{folder / RUN_FILE} was not written by Kindling. Name another run.")
    last, before = metrics[-1] if metrics else {"step": 0, "tokens": 0, "seconds": 0}, run.get("before", {})
    latest: dict[str, float] = run.get("after") or next(
        (line for line in reversed(metrics) if before and before.keys() <= line.keys()), {}
    )
    facts = {
        "status": "finished" if run["status"] == "finished" else "not finished",
        "device": ", ".join(run.get("device", {}).values()),
        "steps": f"{last['step']:,}",
        "tokens": f"{last['tokens']:,}",
        "time": f"{last['seconds']:,.0f} s",
        "speed": last["seconds"] and f"{last['tokens'] / last['seconds']:,.0f} tokens/s",
        "peak memory": run.get("peak_memory") and f"{run['peak_memory'] / 1e6:,.0f} MB",
    }
    return {
        "name": folder.resolve().name,
        "stage": run["stage"],
        "facts": {name: value for name, value in facts.items() if value},
        "measures": [(MEASURE_NAMES.get(name, name), value, latest.get(name)) for name, value in before.items()],
        "curves": draw_curves(metrics, before),
        "samples": _read_lines(folder / SAMPLES)[-8:],
        "settings": {
            name: value for name, value in (run["settings"] | run["versions"]).items() if value not in (None, [])
        },
    }


def _read_lines(path: Path) -> list[dict[str, Any]]:
    """The last may be half written, by a run that is going on or was killed."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.is_file() else []
    try:
        return [json.loads(line) for line in lines if line.strip()]
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Remove the line that is not JSON.") from None
