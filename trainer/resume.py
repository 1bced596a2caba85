"""The settings of a resumed run: those that were stored, with the few changes that leave it the same run."""

import math
from dataclasses import replace
from typing import Any

from ..device.errors import UserError
from .algorithm import S

LENGTH = ("epochs", "max_steps", "minutes")
BATCH = ("batch_size", "accumulation_steps")
# These describe the command or the machine, so they are never taken from the stored run.
NOT_STORED = ("save_dir", "save_weight", "overwrite", "from_resume", "device", "num_workers", "max_memory", "shard")
# These leave the gradient as it was.
NEUTRAL = (
    *("log_interval", "val_interval", "save_interval", "use_wandb", "wandb_project", "use_tensorboard"),
    *("use_compile", "gradient_checkpointing"),
)
MAY_CHANGE = (*LENGTH, *BATCH, *NEUTRAL, "data_path", "val_path")  # Data may have moved: it is known by its content.


def resumed_settings(settings: S, run: dict[str, Any], known: dict[str, Any], ranks: int) -> S:
    """`known` holds what was never set but can be read from the model, such as its width."""
    stored: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in run["settings"].items()
    }
    stored = {name: value for name, value in stored.items() if name not in NOT_STORED}
    given = {name: value for name, value in settings.given().items() if name not in NOT_STORED and value != "auto"}
    for name, value in given.items():
        was = known.get(name) if stored.get(name) is None else stored[name]
        if name not in MAY_CHANGE and value != was:
            raise UserError(
                f"--{name} is {value}, but the run was started {'without it' if was is None else f'with {was}'}. "
                "Leave it out to resume, or start a new run with another --save_weight."
            )
    if any(name in given and given[name] != stored[name] for name in LENGTH):
        stored |= dict.fromkeys(LENGTH)
    rows = math.ceil(run["rows_per_step"] / ranks)  # For each.
    usual = max(size for size in range(1, stored["batch_size"] + 1) if rows % size == 0)
    batch_size = given.get("batch_size") or max(1, rows // given.get("accumulation_steps", rows // usual))
    passes = given.get("accumulation_steps") or rows // batch_size
    if batch_size * passes != rows:
        raise UserError(
            f"This run takes {run['rows_per_step']} rows a step. To resume on {ranks} rank(s), leave out "
            f"--batch_size and --accumulation_steps, or their product must still be {rows}."
        )
    given |= {"batch_size": batch_size, "accumulation_steps": passes}
    return replace(settings, **stored | given)


def is_longer(settings: S, run: dict[str, Any], rows_per_epoch: int) -> bool:
    """Whether these settings leave a finished run something more to do."""
    position, rows = run["position"], run["rows_per_step"]
    if all(getattr(settings, name) == run["settings"][name] for name in LENGTH):
        return False
    done = {
        "epochs": position["step"] * rows / rows_per_epoch,
        "max_steps": position["step"],
        "minutes": position["clock"] / 60,
    }
    return all(getattr(settings, name) is None or getattr(settings, name) > done[name] for name in LENGTH)
