"""Keep the weights that did best in validation, as a model folder of their own."""

import shutil
from pathlib import Path
from typing import Any, NamedTuple

from ...base.files import RUN_FILE, atomic_write, remove, write_json
from ...device.distributed.sharding import gather_to_main
from ...device.distributed.world import World
from ...formats.lineage import read_run
from ...formats.replacement import BEST, commit_replacement, staging_folder
from ...model.language_model import LanguageModel
from ...model.loading import save
from .checkpoint import TrainerState
from .record import Run, with_finished_stage

HIGHER_IS_BETTER = dict.fromkeys(("val_loss", "val_bpb", "general_bpb"), False) | dict.fromkeys(
    ("accuracy", "margin", "auc", "reward", "exact_match", "macro_f1", "valid_json", "field_f1"), True
)
TIE_BREAK = 1e-6  # The loss counts this little beside exact match, so it only decides between equal scores.


class Validation(NamedTuple):
    step: int
    metrics: dict[str, float]
    evidence: dict[str, Any] = {}  # What `gather_evidence` returned for these weights.

    @property
    def deciding_metric(self) -> str:
        """The metric that decides which weights are best. In reinforcement learning, that is the reward."""
        if "val_loss" not in self.metrics:
            return "reward"
        return "exact_match" if "exact_match" in self.metrics else "val_loss"

    @property
    def cost(self) -> float:
        """The deciding metric as a number of which less is better."""
        if self.deciding_metric == "exact_match":
            return TIE_BREAK * self.metrics["val_loss"] - self.metrics["exact_match"]
        return self.metrics["val_loss"] if self.deciding_metric == "val_loss" else -self.metrics["reward"]


def read_best(folder: Path) -> Validation | None:
    """Return the validation of the best weights that are saved in a run's folder."""
    run = read_run(folder / BEST)
    return Validation(run["position"]["step"], run["after"], run.get("best", {}).get("evidence", {})) if run else None


def save_best(
    folder: Path, model: LanguageModel, state: TrainerState, run: Run, validation: Validation, world: World
) -> None:
    """Save the current weights as the best. Every rank must call this together."""
    weights = gather_to_main(model.backbone.state_dict(), world)
    if not world.is_main:
        return
    record = run | {"status": "best", "position": state.to_json(), "after": validation.metrics}
    record["best"] = validation._asdict()
    record |= with_finished_stage(model.lineage, record, state.step, state.tokens).to_json()
    target = folder / BEST
    is_first = read_run(target) is None
    remove(staging_folder(target))
    with atomic_write(target if is_first else staging_folder(target)) as temporary:
        save(model, temporary, weights)
        write_json(temporary / RUN_FILE, record)
    if not is_first:
        commit_replacement(target)


def copy_best_weights(folder: Path) -> None:
    """Make the best weights those of the run's saved model."""
    for source in (folder / BEST).glob("*.safetensors"):
        with atomic_write(folder / source.name) as temporary:
            shutil.copyfile(source, temporary)
