"""Send a run's metrics to Weights & Biases or TensorBoard as well as to metrics.jsonl. Both are extras."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ..device.extras import import_extra
from ..device.ranks import Ranks
from .settings import TrainSettings

Tracker = Callable[[dict[str, float]], None]


def check_trackers(settings: TrainSettings) -> None:
    """Before any work is done."""
    for name in ("wandb", "tensorboard"):
        if getattr(settings, f"use_{name}"):
            import_extra(name, extra=name, needed_by=f"--use_{name}")


@contextmanager
def open_trackers(settings: TrainSettings, run: dict[str, Any], step: int, ranks: Ranks) -> Iterator[list[Tracker]]:
    """`step` is where the run starts or resumes. `run` gains the id that lets a resumed run continue its page."""
    trackers: list[Tracker] = []
    with ExitStack() as stack:
        if settings.use_wandb and ranks.leads:
            import wandb

            page = wandb.init(
                project=settings.wandb_project or "kindling",
                name=settings.save_weight,
                id=run.get("wandb_id"),
                resume="allow",
                config=run["settings"],
                dir=settings.folder,
            )
            run["wandb_id"] = stack.enter_context(page).id
            page.define_metric("*", step_metric="step")
            trackers.append(page.log)
        if settings.use_tensorboard and ranks.leads:
            from torch.utils.tensorboard import SummaryWriter

            writer = stack.enter_context(SummaryWriter(settings.folder / "tensorboard", purge_step=step + 1))

            def write(metrics: dict[str, float]) -> None:
                for name in metrics.keys() - {"step"}:
                    writer.add_scalar(name, metrics[name], metrics["step"])

            trackers.append(write)
        yield trackers
