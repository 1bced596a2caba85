"""Run the speed benchmarks, and summarize their results."""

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

from ..device.runtime import Runtime
from .kernels import bench_kernels
from .limits import matmul_flops
from .report import Report, megabytes
from .settings import BenchSettings
from .workers.protocol import Measurement, run_interleaved
from .workloads import LORA_RANK, Workload, WorkloadBuilder

log = logging.getLogger(__name__)

WORKLOADS: dict[str, list[Callable[[WorkloadBuilder], Workload]]] = {
    "flops": [partial(WorkloadBuilder.pretraining, preset=preset) for preset in ("26m", "64m")],
    "steps": [partial(WorkloadBuilder.small_steps, preset=preset) for preset in ("5m", "26m")],
    "sft": [partial(WorkloadBuilder.sft, lora_rank=0)],
    "lora": [partial(WorkloadBuilder.sft, lora_rank=LORA_RANK)],
    "labels": [WorkloadBuilder.labels],
    "dpo": [WorkloadBuilder.dpo],
    "grpo": [WorkloadBuilder.grpo],
    "decode": [WorkloadBuilder.decoding],
    "int8": [partial(WorkloadBuilder.quantized_decoding, quantize="int8")],
    "int4": [partial(WorkloadBuilder.quantized_decoding, quantize="int4")],
    "batch": [
        partial(WorkloadBuilder.decoding, quantize=quantize, replies=replies)
        for quantize in ("int8", "int4")
        for replies in (8, 32)
    ],
    "moe": [WorkloadBuilder.moe],
}


def bench_speed(names: Sequence[str], settings: BenchSettings) -> Report:
    runtime = settings.hardware.runtime(training_width=512)
    rows = []
    figures = {}
    summaries = []
    with tempfile.TemporaryDirectory() as folder:
        builder = WorkloadBuilder(settings, runtime, Path(folder))
        for name in names:
            for build in WORKLOADS[name]:
                workload = build(builder)
                workload_rows, peak_rate = _run_workload(workload, runtime, settings.rounds)
                rows += workload_rows
                figures[workload.title] = _headline_figure(workload_rows)
                figures |= workload.figures
                summaries.append(_describe(workload, workload_rows, peak_rate))
                log.info(summaries[-1])
    if len(names) > 1:
        summaries += [bench_kernels(settings).verdict, _time_help()]
    return Report(f"On {runtime}, {runtime.driver}. Rates are per second.", rows, figures, "\n".join(summaries))


def _run_workload(workload: Workload, runtime: Runtime, rounds: int) -> tuple[list[dict[str, Any]], float]:
    """Return a table row for each implementation, and the machine's peak rate, averaged over the rounds."""
    peak_rates: list[float] = []
    installed = {name: worker for name, worker in workload.workers.items() if worker}
    measurements = run_interleaved(installed, rounds, lambda: peak_rates.append(workload.measure_peak(runtime)))
    peak_rate = fmean(peak_rates)
    rows = []
    for name in workload.workers:
        statistics = _statistics(measurements.get(name), seconds_at_peak=workload.cost / peak_rate)
        rows.append({"work": workload.title, "unit": workload.unit, "by": name} | statistics)
        if name in measurements and (rewards := measurements[name][-1].rewards):
            workload.figures.update({f"{name}'s first reward": rewards[0], f"{name}'s last reward": rewards[-1]})
            log.info(f"{name}'s mean reward in each step: {', '.join(f'{reward:.1f}' for reward in rewards)}")
    return rows, peak_rate


def _statistics(measurements: list[Measurement] | None, seconds_at_peak: float) -> dict[str, Any]:
    """Summarize one implementation's rounds. `seconds_at_peak` is the time for one unit of work at the peak rate.

    Comparisons use `overall`, the total work over the total time. A median would hide work that only some steps do.
    """
    if not measurements:
        return {"overall": "absent"} | dict.fromkeys(("median", "lowest", "highest", "share_of_limit", "peak_MB"))
    work, seconds, peak_memory, _ = zip(*measurements, strict=True)
    rates = [measurement.work / measurement.seconds for measurement in measurements]
    overall = sum(work) / sum(seconds)
    exact = {
        "overall": overall,
        "median": median(rates),
        "lowest": min(rates),
        "highest": max(rates),
        "share_of_limit": overall * seconds_at_peak,
    }
    rounded = {name: float(f"{value:.4g}") for name, value in exact.items()}
    return rounded | {"peak_MB": megabytes(peak_memory[-1])}


def _headline_figure(rows: list[dict[str, Any]]) -> float | None:
    """Return the speedup over the first baseline, or the hardware utilization if the workload has no baseline."""
    ours, *baselines = rows
    if not baselines:
        return float(ours["share_of_limit"])
    if baselines[0]["overall"] == "absent":
        return None
    return float(ours["overall"] / baselines[0]["overall"])


def _describe(workload: Workload, rows: list[dict[str, Any]], peak_rate: float) -> str:
    ours, *baselines = rows
    unit = "GFLOP/s in large matmuls" if workload.measure_peak is matmul_flops else "GB/s of memory bandwidth"
    text = f"{workload.title}: {ours['share_of_limit']:.0%} of this machine's {peak_rate / 1e9:,.0f} {unit}"
    for baseline in baselines:
        if baseline["overall"] == "absent":
            text += f"; {baseline['by']} is not installed"
            continue
        text += f"; {ours['overall'] / baseline['overall']:.2f} times the speed of {baseline['by']}"
        if ours["peak_MB"] and baseline["peak_MB"]:
            text += f", with {ours['peak_MB'] / baseline['peak_MB']:.2f} times its memory"
    return text + "".join(f"; {name} {value:.3g}" for name, value in workload.figures.items())


def _time_help() -> str:
    """Time `kindling --help`, and check whether it imports torch."""
    command = [sys.executable, "-X", "importtime", "-m", "kindling.app", "--help"]
    start = time.perf_counter()
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    seconds = time.perf_counter() - start
    return f"kindling --help: {seconds:.2f} s, and torch is {'imported' if 'torch' in imports else 'not imported'}"
