"""`kindling bench`: Kindling beside a peer, on this machine and in one run."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.table import Table

from ...device.errors import UserError
from ...model.settings import Settings, setting
from .data import DataBenchSettings, bench_data
from .pretrain import PretrainBenchSettings, bench_pretrain
from .report import Report
from .serve import ServeBenchSettings, bench_serve

BENCHMARKS: dict[str, tuple[type[Settings], Callable[[Any], Report]]] = {
    "pretrain": (PretrainBenchSettings, bench_pretrain),
    "serve": (ServeBenchSettings, bench_serve),
    "data": (DataBenchSettings, bench_data),
}


@dataclass(frozen=True, kw_only=True)
class BenchSettings(DataBenchSettings, ServeBenchSettings, PretrainBenchSettings):
    benchmark: str = setting("pretrain", "what to measure", choices=tuple(BENCHMARKS), positional=True)
    json: bool = setting(False, "print JSON instead of a table")


def bench(settings: BenchSettings) -> None:
    kind, measure = BENCHMARKS[settings.benchmark]
    if foreign := settings.given().keys() - {"benchmark", "json", *(field.name for field in kind.fields())}:
        raise UserError(f"--{min(foreign)} does not apply to `kindling bench {settings.benchmark}`. Leave it out.")
    report = measure(settings.part(kind))
    if settings.json:
        print(json.dumps(vars(report), indent=2))
        return
    table = Table(*(name.replace("_", " ") for name in report.rows[0]), box=None, pad_edge=False)
    for row in report.rows:
        table.add_row(*(f"{value:,}" if isinstance(value, int | float) else str(value) for value in row.values()))
    console = Console(markup=False, highlight=False, width=120)
    console.print(report.setup, "", table, "", report.verdict, sep="\n")
