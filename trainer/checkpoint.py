"""Checkpoints. Each is a whole model folder with the optimizer's state added, and appears all at once or not at all."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from ..device.errors import UserError
from ..model.folder import LanguageModel
from ..model.lineage import RUN_FILE
from ..model.storage import draft, read_json, read_tensors, remove, write_json, write_tensors
from .optimizer import Optimizer


@dataclass
class Position:
    step: int = 0
    tokens: int = 0
    seconds: float = 0.0  # Spent on steps, compiling included.
    clock: float = 0.0  # With validation and saving too: what --minutes counts.


class Diverged(UserError):
    def __init__(self, step: int) -> None:
        super().__init__(
            f"The loss is no longer a number (NaN) at step {step}, so training stopped; the last checkpoint, if any, "
            "is intact. Start again with a lower --learning_rate, or with --dtype float32."
        )


def save_checkpoint(
    folder: Path, model: LanguageModel, optimizer: Optimizer, position: Position, run: dict[str, Any]
) -> None:
    """The one before is removed only once this one is whole."""
    target = folder / "checkpoints" / f"step-{position.step:09d}"
    if target.exists():
        return
    if not torch.nn.utils.get_total_norm(optimizer.weights.values()).isfinite():
        raise Diverged(position.step)
    with draft(target) as temporary:
        model.save(temporary)
        write_tensors(temporary / "optimizer.safetensors", optimizer.state())
        if companion := optimizer.companion:
            write_tensors(temporary / f"{companion.name}.safetensors", companion.module.state_dict())
        write_tensors(temporary / "rng.safetensors", model.runtime.rng_state())
        state = {"status": "checkpoint", "position": asdict(position), "scaler": optimizer.scaler.state_dict()}
        write_json(temporary / RUN_FILE, run | state)
    for older in target.parent.glob("step-*"):
        if older != target:
            remove(older)


def restore_checkpoint(checkpoint: Path, model: LanguageModel, optimizer: Optimizer) -> Position:
    """Everything but the weights, which were loaded like any model's."""
    run = read_json(checkpoint / RUN_FILE)
    optimizer.load_state(read_tensors(checkpoint / "optimizer.safetensors"))
    if companion := optimizer.companion:
        companion.module.load_state_dict(read_tensors(checkpoint / f"{companion.name}.safetensors"))
    optimizer.scaler.load_state_dict(run["scaler"])
    model.runtime.set_rng_state(
        {kind: state.clone() for kind, state in read_tensors(checkpoint / "rng.safetensors").items()}
    )
    return Position(**run["position"])
