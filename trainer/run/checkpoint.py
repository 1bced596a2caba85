"""Checkpoints. Each is a complete model folder with the optimizer's state added, and it is written atomically."""

from dataclasses import replace
from pathlib import Path

from ...base.errors import UserError
from ...base.files import atomic_write, remove
from ...device.distributed.sharding import gather_to_main, total_norm
from ...device.distributed.world import World
from ...formats.run import Run, read_training_run
from ...formats.weights import read_tensors, write_tensors
from ...model.language_model import LanguageModel
from ...model.loading import save
from ..optimizer import VALUE_HEAD_NAME, Optimizer

OPTIMIZER_FILE = "optimizer.safetensors"
VALUE_HEAD_FILE = f"{VALUE_HEAD_NAME}.safetensors"
AVERAGE_FILE = "average.safetensors"
RNG_FILE = "rng.safetensors"


class Diverged(UserError):
    def __init__(self, step: int, symptom: str = "the loss is no longer a number (NaN)") -> None:
        super().__init__(
            f"Training diverged at step {step}: {symptom}. No model was saved or replaced, and the last checkpoint, "
            "if any, is intact. Start again with a lower --learning_rate, or with --dtype float32."
        )


def save_checkpoint(folder: Path, model: LanguageModel, optimizer: Optimizer, run: Run, world: World) -> None:
    """Write a checkpoint, and only then remove the previous one. Every rank must call this together."""
    if not total_norm(optimizer.weights.values(), world).isfinite():
        raise Diverged(run.position.step)
    weights = gather_to_main(model.backbone.state_dict(), world)
    optimizer_state = gather_to_main(optimizer.state_dict(), world)
    average = gather_to_main(optimizer.average.state_dict(), world) if optimizer.average else None
    rng_states = {
        f"{device}/{rank}": tensor
        for rank, rng_state in enumerate(world.all_gather(model.runtime.rng_state()))
        for device, tensor in rng_state.items()
    }
    target = folder / "checkpoints" / f"step-{run.position.step:09d}"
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
        replace(run, status="checkpoint", scaler=optimizer.scaler.state_dict()).write(temporary)
    for older in target.parent.glob("step-*"):
        if older != target:
            remove(older)


def restore_checkpoint(checkpoint: Path, model: LanguageModel, optimizer: Optimizer, world: World) -> None:
    """Restore the optimizer and the random number generators. The weights are loaded like any saved model's."""
    optimizer.load_state_dict(read_tensors(checkpoint / OPTIMIZER_FILE))
    if optimizer.value_head:
        optimizer.value_head.module.load_state_dict(read_tensors(checkpoint / VALUE_HEAD_FILE))
    if optimizer.average:
        optimizer.average.load_state_dict(read_tensors(checkpoint / AVERAGE_FILE))
    optimizer.scaler.load_state_dict(read_training_run(checkpoint).scaler or {})
    rng_state = {
        name.partition("/")[0]: tensor
        for name, tensor in read_tensors(checkpoint / RNG_FILE).items()
        if name.endswith(f"/{world.rank}")
    }
    if rng_state:  # A rank that the run did not have before keeps its seeded state.
        model.runtime.set_rng_state(rng_state)
