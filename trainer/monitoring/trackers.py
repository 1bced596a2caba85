"""Send a run's metrics to Weights & Biases or TensorBoard as well as to metrics.jsonl. Both are optional extras."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ...base.extras import import_extra
from ...device.distributed.world import World
from ..settings import MonitorSettings, TrainSettings

Tracker = Callable[[dict[str, float]], None]


def check_trackers(settings: MonitorSettings) -> None:
    """Raise `UserError` if a requested tracker is not installed."""
    for name in ("wandb", "tensorboard"):
        if getattr(settings, f"use_{name}"):
            import_extra(name, extra=name, needed_by=f"--use_{name}")


@contextmanager
def open_trackers(
    settings: TrainSettings, folder: Path, run: dict[str, Any], step: int, world: World
) -> Iterator[list[Tracker]]:
    """Yield a function for each tracker. `run` gains the id with which a resumed run continues its W&B run."""
    trackers: list[Tracker] = []
    with ExitStack() as stack:
        if settings.monitor.use_wandb and world.is_main:
            import wandb

            wandb_run = wandb.init(
                project=settings.monitor.wandb_project or "kindling",
                name=settings.output.save_weight,
                id=run.get("wandb_id"),
                resume="allow",
                config=run["settings"],
                dir=settings.output.folder,
            )
            run["wandb_id"] = stack.enter_context(wandb_run).id
            wandb_run.define_metric("*", step_metric="step")
            trackers.append(wandb_run.log)
        if settings.monitor.use_tensorboard and world.is_main:
            from torch.utils.tensorboard import SummaryWriter

            writer = stack.enter_context(SummaryWriter(folder / "tensorboard", purge_step=step + 1))

            def write(metrics: dict[str, float]) -> None:
                for name in metrics.keys() - {"step"}:
                    writer.add_scalar(name, metrics[name], metrics["step"])

            trackers.append(write)
        yield trackers
