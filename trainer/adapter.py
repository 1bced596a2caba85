"""The adapter that a LoRA run trains: a new one, or the one that the run starts from."""

import logging
from dataclasses import replace

from ..base.errors import UserError
from ..formats.adapter import Adapter
from ..formats.saved_model import SavedModel
from ..model.lora import new_adapter, select_layers
from .settings import TrainSettings

log = logging.getLogger(__name__)


def choose_adapter(settings: TrainSettings, base: SavedModel) -> Adapter:
    """Return the base's own adapter if it has one, after checking that the flags describe it. Else make a new one."""
    lora = settings.lora
    targets = (lora.lora_targets or "").replace(",", " ").split()
    layers = select_layers(base.config, targets, lora.lora_layers)
    existing = base.adapter
    if existing is None:
        if base.config.num_experts:
            log.info("In a mixture of experts, LoRA leaves the experts as they are.")
        alpha = lora.lora_alpha or 2 * lora.lora_rank
        dropout = lora.lora_dropout or 0
        return new_adapter(base.config, layers, lora.lora_rank, alpha, dropout, settings.optimization.seed)

    same_layers = set(layers) == set(existing.matrices)
    matches = {
        "lora_rank": lora.lora_rank == existing.rank,
        "lora_alpha": lora.lora_alpha in (None, existing.alpha),
        "lora_targets": same_layers or not lora.lora_targets,
        "lora_layers": same_layers or not lora.lora_layers,
    }
    given = settings.given()
    for flag, is_match in matches.items():
        if flag in given and not is_match:
            raise UserError(
                f"--{flag} does not describe the adapter {base.path}, of rank {existing.rank}, which this run would "
                "go on training. Leave it out, or merge that adapter first: kindling export --format transformers"
            )
    return existing if lora.lora_dropout is None else replace(existing, dropout=lora.lora_dropout)
