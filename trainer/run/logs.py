"""A run's logs: metrics.jsonl and samples.jsonl, and on request Weights & Biases and TensorBoard, which are extras."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ...base.errors import UserError
from ...base.files import atomic_write
from ...formats.run import Run
from ..settings import TrainSettings

METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"

Tracker = Callable[[dict[str, float]], None]


def read_log(path: Path) -> list[dict[str, Any]]:
    """Return a log's records. A run that is still going, or was killed, may have left a partial last line."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.is_file() else []
    records = []
    for number, line in enumerate(lines, start=1):
        try:
            record = json.loads(line) if line.strip() else None
        except ValueError:
            record = {}
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            records.append(record)
        elif record is not None:
            raise UserError(f"{path} is damaged at line {number}. Remove that line, which loses only what it logged.")
    return records


def append_to_log(path: Path, record: object) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(record) + "\n")


def trim_logs(folder: Path, step: int) -> None:
    """Forget the steps after a checkpoint, and a last line that a crash cut short."""
    for path in (folder / METRICS, folder / SAMPLES):
        lines = [json.dumps(record) + "\n" for record in read_log(path) if record["step"] <= step]
        with atomic_write(path) as temporary:
            temporary.write_text("".join(lines), encoding="utf-8")


@contextmanager
def open_trackers(settings: TrainSettings, folder: Path, run: Run) -> Iterator[list[Tracker]]:
    """Yield a function for each place that metrics go to. `run` gains the id with which W&B continues it."""
    trackers: list[Tracker] = [partial(append_to_log, folder / METRICS)]
    with ExitStack() as stack:
        if settings.monitor.use_wandb:
            import wandb

            wandb_run = wandb.init(
                project=settings.monitor.wandb_project or "kindling",
                name=settings.output.save_weight,
                id=run.wandb_id,
                resume="allow",
                config=run.settings,
                dir=settings.output.folder,
            )
            run.wandb_id = stack.enter_context(wandb_run).id
            wandb_run.define_metric("*", step_metric="step")
            trackers.append(wandb_run.log)
        if settings.monitor.use_tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            writer = stack.enter_context(SummaryWriter(folder / "tensorboard", purge_step=run.position.step + 1))

            def write(metrics: dict[str, float]) -> None:
                for name in metrics.keys() - {"step"}:
                    writer.add_scalar(name, metrics[name], metrics["step"])

            trackers.append(write)
        yield trackers
