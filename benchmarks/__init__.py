"""`kindling bench` measures Kindling against other tools, on this machine and in one run."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.table import Table

from ..base.errors import UserError
from .data import bench_data
from .documents import bench_documents
from .drafts import bench_drafts
from .kernels import bench_kernels
from .plot import draw_speeds
from .pretrain import bench_pretrain
from .report import Report
from .serving.throughput import bench_serve
from .serving.turns import bench_turns
from .settings import SPEED_BENCHMARKS, BenchSettings
from .speed import bench_speed
from .structured import bench_structured

__all__ = ["BenchSettings", "bench"]

BENCHMARKS: dict[str, Callable[[BenchSettings], Report]] = {
    "speed": partial(bench_speed, SPEED_BENCHMARKS),
    **{name: partial(bench_speed, [name]) for name in SPEED_BENCHMARKS},
    "kernels": bench_kernels,
    "pretrain": bench_pretrain,
    "serve": bench_serve,
    "turns": bench_turns,
    "structured": bench_structured,
    "drafts": bench_drafts,
    "data": bench_data,
    "documents": bench_documents,
}


def bench(settings: BenchSettings) -> None:
    settings.check_flags()
    plot = Path(settings.plot).expanduser() if settings.plot else None
    if plot and (plot.exists() or plot.suffix not in (".svg", ".png")):
        raise UserError(f"--plot must name a new .svg or .png file, not {plot}.")
    report = BENCHMARKS[settings.benchmark](settings)
    if settings.json:
        print(json.dumps(vars(report), indent=2))
    else:
        _show(report)
    if plot:
        draw_speeds(report.rows, plot)


def _show(report: Report) -> None:
    table = Table(*(name.replace("_", " ") for name in report.rows[0]), box=None, pad_edge=False)
    for row in report.rows:
        table.add_row(*(f"{value:,}" if isinstance(value, int | float) else value or "" for value in row.values()))
    console = Console(markup=False, highlight=False, width=160)
    console.print(report.setup, "", table, "", report.verdict, sep="\n")
