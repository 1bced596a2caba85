"""What is kept and said of a finished run."""

import logging
from dataclasses import replace
from pathlib import Path

from ..model.lineage import Lineage
from .memory import gigabytes
from .progress import format_measures
from .run_folder import Run

log = logging.getLogger(__name__)


def with_stage(lineage: Lineage, run: Run) -> Lineage:
    names = [path if path.startswith("hf://") else Path(path).name for path in run["settings"]["data_path"]]
    summary = {
        "stage": run["stage"],
        "data": names or ["Kindling's generated starter data"],
        "steps": run["position"]["step"],
        "tokens": run["position"]["tokens"],
    }
    return replace(lineage, stages=[*lineage.stages, summary | {"before": run["before"], "after": run["after"]}])


def conclude(run: Run, path: Path) -> None:
    position = run["position"]
    steps, tokens, seconds = position["step"], position["tokens"], position["seconds"]
    log.info(f"Saved {path}: {steps:,} steps, {tokens:,} tokens in {seconds:.0f} s ({tokens / seconds:,.0f} tokens/s)")
    if run["peak_memory"]:
        log.info(f"Peak memory: {gigabytes(run['peak_memory'])}; the estimate was {gigabytes(run['estimated_memory'])}")
    if run["after"]:
        log.info(f"Held out, before -> after: {format_measures(run['after'], run['before'])}")
    if run["after"].get("val_loss", 0) > 1.01 * run["before"].get("val_loss", 0):
        log.warning(
            "The held-out loss rose, so the model memorised more than it learnt. Try more data, or fewer --epochs."
        )
