"""Run races, and tell how each came out."""

import logging
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

from ...device.runtime import Runtime
from .limits import matmul_rate
from .races import LORA_RANK, Arena, Race, RaceSettings
from .report import Report
from .turns import Lap, take_turns

log = logging.getLogger(__name__)

RACES: dict[str, list[Callable[[Arena], Race]]] = {
    "flops": [partial(Arena.pretraining, preset=preset) for preset in ("26m", "64m")],
    "sft": [partial(Arena.tuning, rank=0)],
    "lora": [partial(Arena.tuning, rank=LORA_RANK)],
    "dpo": [Arena.dpo],
    "grpo": [Arena.grpo],
    "decode": [Arena.decoding],
    "moe": [Arena.experts],
}


def bench_speed(names: Sequence[str], settings: RaceSettings) -> Report:
    runtime, rows, figures, verdicts = Runtime.choose(settings.device, settings.dtype, 512), [], {}, []
    with tempfile.TemporaryDirectory() as folder:
        arena = Arena(settings, runtime, Path(folder))
        for race in (make(arena) for name in names for make in RACES[name]):
            own, figure, verdict = _run(race, runtime, settings.rounds)
            log.info(verdict)
            rows += own
            figures[race.title] = figure
            verdicts.append(verdict)
    if len(names) > 1:
        verdicts.append(_time_help())
    return Report(f"On {runtime}, {runtime.driver}. Rates are per second.", rows, figures, "\n".join(verdicts))


def _run(race: Race, runtime: Runtime, rounds: int) -> tuple[list[dict[str, Any]], float | None, str]:
    """The rows; and the ratio to the peer, or with no peer the share of the limit, as a number and in words."""
    limits: list[float] = []
    present = {name: contender for name, contender in race.contenders.items() if contender}
    laps = take_turns(present, rounds, between=lambda: limits.append(race.limit(runtime)))
    limit = fmean(limits)
    rows: list[dict[str, Any]] = [
        {"work": race.title, "unit": race.unit, "by": name} | _summary(laps.get(name), race.cost / limit)
        for name in race.contenders
    ]
    named = f"{limit / 1e9:,.0f} {'GFLOP/s in large products' if race.limit is matmul_rate else 'GB/s from memory'}"
    ours, *peers = rows
    verdict = f"{race.title}: {ours['share_of_limit']:.0%} of this machine's {named}"
    for peer in peers:
        if peer["overall"] == "absent":
            verdict += f"; {peer['by']} is absent"
            continue
        verdict += f"; {ours['overall'] / peer['overall']:.2f} times {peer['by']}"
        if ours["peak_MB"] and peer["peak_MB"]:
            verdict += f", in {ours['peak_MB'] / peer['peak_MB']:.2f} of its memory"
    if not peers:
        return rows, ours["share_of_limit"], verdict
    return rows, None if peers[0]["overall"] == "absent" else ours["overall"] / peers[0]["overall"], verdict


def _summary(laps: list[Lap] | None, seconds_at_limit: float) -> dict[str, Any]:
    """Ratios are of `overall`, all the work over all the time: a median would hide work that only some steps do."""
    if not laps:
        return {"overall": "absent"} | dict.fromkeys(("median", "lowest", "highest", "share_of_limit", "peak_MB"))
    rates, peak = [lap.work / lap.seconds for lap in laps], laps[-1].peak_memory
    overall = sum(lap.work for lap in laps) / sum(lap.seconds for lap in laps)
    found = {"overall": overall, "median": median(rates), "lowest": min(rates), "highest": max(rates)}
    rounded = {
        name: float(f"{rate:.4g}") for name, rate in (found | {"share_of_limit": overall * seconds_at_limit}).items()
    }
    return rounded | {"peak_MB": peak and round(peak / 1e6)}


def _time_help() -> str:
    start, command = time.perf_counter(), [sys.executable, "-X", "importtime", "-m", "kindling.app", "--help"]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    seconds, torch_is = time.perf_counter() - start, "imported" if "torch" in imported else "not imported"
    return f"kindling --help: {seconds:.2f} s, and torch is {torch_is}"
