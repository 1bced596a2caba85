"""`kindling bench`: Kindling beside a peer, on this machine and in one run."""

import json
from dataclasses import dataclass

from rich.console import Console
from rich.table import Table

from ...model.settings import setting
from .pretrain import PretrainBenchSettings, bench_pretrain

BENCHMARKS = {"pretrain": bench_pretrain}


@dataclass(frozen=True, kw_only=True)
class BenchSettings(PretrainBenchSettings):
    benchmark: str = setting("pretrain", "what to measure", choices=tuple(BENCHMARKS), positional=True)
    json: bool = setting(False, "print JSON instead of a table")


def bench(settings: BenchSettings) -> None:
    report = BENCHMARKS[settings.benchmark](settings)
    if settings.json:
        print(json.dumps(vars(report), indent=2))
        return
    table = Table(*(name.replace("_", " ") for name in report.rows[0]), box=None, pad_edge=False)
    for row in report.rows:
        table.add_row(*(f"{value:,}" if isinstance(value, int | float) else str(value) for value in row.values()))
    console = Console(markup=False, highlight=False, width=120)
    console.print(report.setup, "", table, "", report.verdict, sep="\n")
