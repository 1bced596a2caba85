"""Checkpoints. Each is a complete model folder with the optimizer's state added, and it is written atomically."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from ...base.errors import UserError
from ...base.files import RUN_FILE, atomic_write, read_json, remove, write_json
from ...device.distributed.sharding import gather_to_main, total_norm
from ...device.distributed.world import World
from ...formats.weights import read_tensors, write_tensors
from ...model.language_model import LanguageModel
from ...model.loading import save
from ..optimizer import VALUE_HEAD_NAME, Optimizer
from ..planning.schedule import Cooldown

OPTIMIZER_FILE = "optimizer.safetensors"
VALUE_HEAD_FILE = f"{VALUE_HEAD_NAME}.safetensors"
AVERAGE_FILE = "average.safetensors"
RNG_FILE = "rng.safetensors"
STORED_NAMES = {"micro_batch_limit": "pass_rows", "gradient_checkpointing": "recompute"}


@dataclass
class TrainerState:
    """How far a run has come. The order of the data follows from the step, so no loader has a state."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0  # The time spent in steps, including compiling.
    clock: float = 0.0  # The time that --minutes limits, which includes validation and saving.
    micro_batch_limit: int | None = None  # It is set if the planned batch size does not fit in memory.
    gradient_checkpointing: bool = False
    first_loss: float | None = None
    recent_loss: float | None = None  # A moving average of the training loss.
    best_cost: float | None = None  # The lowest `Validation.cost` so far.
    validations: int = 0  # Those after the start, among which the best weights were chosen.
    validations_since_best: int = 0
    cooldown: Cooldown | None = None  # It is set when patience has run out.

    def micro_batch_size(self, planned: int) -> int:
        return min(planned, self.micro_batch_limit or planned)

    def record_loss(self, loss: float) -> None:
        if self.first_loss is None:
            self.first_loss = loss
        self.recent_loss = loss if self.recent_loss is None else 0.8 * self.recent_loss + 0.2 * loss

    def to_json(self) -> dict[str, Any]:
        """Return the state as run.json stores it, under "position"."""
        return {STORED_NAMES.get(name, name): value for name, value in vars(self).items()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "TrainerState":
        """Read a stored state. What an earlier version did not store keeps its default."""
        names = {STORED_NAMES.get(field.name, field.name): field.name for field in fields(cls)}
        state = cls(**{names[key]: value for key, value in stored.items()})
        state.cooldown = Cooldown(*state.cooldown) if state.cooldown else None
        return state


class Diverged(UserError):
    def __init__(self, step: int, symptom: str = "the loss is no longer a number (NaN)") -> None:
        super().__init__(
            f"Training diverged at step {step}: {symptom}. No model was saved or replaced, and the last checkpoint, "
            "if any, is intact. Start again with a lower --learning_rate, or with --dtype float32."
        )


def save_checkpoint(
    folder: Path, model: LanguageModel, optimizer: Optimizer, state: TrainerState, run: dict[str, Any], world: World
) -> None:
    """Write a checkpoint, and only then remove the previous one. Every rank must call this together."""
    if not total_norm(optimizer.weights.values(), world).isfinite():
        raise Diverged(state.step)
    weights = gather_to_main(model.backbone.state_dict(), world)
    optimizer_state = gather_to_main(optimizer.state_dict(), world)
    average = gather_to_main(optimizer.average.state_dict(), world) if optimizer.average else None
    rng_states = {
        f"{device}/{rank}": tensor
        for rank, rng_state in enumerate(world.all_gather(model.runtime.rng_state()))
        for device, tensor in rng_state.items()
    }
    target = folder / "checkpoints" / f"step-{state.step:09d}"
    if not world.is_main or target.exists():
        return
    with atomic_write(target) as temporary:
        save(model, temporary, weights)
        write_tensors(temporary / OPTIMIZER_FILE, optimizer_state)
        if optimizer.value_head:
            write_tensors(temporary / VALUE_HEAD_FILE, optimizer.value_head.module.state_dict())
        if average:
            write_tensors(temporary / AVERAGE_FILE, average)
        write_tensors(temporary / RNG_FILE, rng_states)
        progress = {"status": "checkpoint", "position": state.to_json(), "scaler": optimizer.scaler.state_dict()}
        write_json(temporary / RUN_FILE, run | progress)
    for older in target.parent.glob("step-*"):
        if older != target:
            remove(older)


def read_state(checkpoint: Path | None) -> TrainerState:
    """Return the checkpoint's state, or that of a run at its first step."""
    return TrainerState.from_json(read_json(checkpoint / RUN_FILE)["position"]) if checkpoint else TrainerState()


def restore_checkpoint(checkpoint: Path, model: LanguageModel, optimizer: Optimizer, world: World) -> None:
    """Restore the optimizer and the random number generators. The weights are loaded like any saved model's."""
    optimizer.load_state_dict(read_tensors(checkpoint / OPTIMIZER_FILE))
    if optimizer.value_head:
        optimizer.value_head.module.load_state_dict(read_tensors(checkpoint / VALUE_HEAD_FILE))
    if optimizer.average:
        optimizer.average.load_state_dict(read_tensors(checkpoint / AVERAGE_FILE))
    optimizer.scaler.load_state_dict(read_json(checkpoint / RUN_FILE)["scaler"])
    rng_state = {
        name.partition("/")[0]: tensor
        for name, tensor in read_tensors(checkpoint / RNG_FILE).items()
        if name.endswith(f"/{world.rank}")
    }
    if rng_state:  # A rank that the run did not have before keeps its seeded state.
        model.runtime.set_rng_state(rng_state)
