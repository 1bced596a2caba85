"""The adapter that a LoRA run trains: a new one, or the one that it starts from."""

import logging
from dataclasses import replace

from ..device.errors import UserError
from ..model.config import ModelConfig
from ..model.folder import SavedModel
from ..model.lora import Adapter, adaptable_layers, new_adapter
from .settings import TrainSettings

log = logging.getLogger(__name__)


def choose_adapter(settings: TrainSettings, base: SavedModel) -> Adapter:
    names, given, old = _layers(settings, base.config), settings.given(), base.adapter
    if old is None:
        if base.config.num_experts:
            log.info("In a mixture of experts, LoRA adapts attention only.")
        alpha = settings.lora_alpha or 2 * settings.lora_rank
        return new_adapter(base.config, names, settings.lora_rank, alpha, settings.lora_dropout or 0, settings.seed)
    same_layers = set(names) == set(old.matrices)
    agrees = {
        "lora_rank": settings.lora_rank == old.rank,
        "lora_alpha": settings.lora_alpha in (None, old.alpha),
        "lora_targets": same_layers or not settings.lora_targets,
        "lora_layers": same_layers or not settings.lora_layers,
    }
    if flag := next((name for name in agrees if name in given and not agrees[name]), None):
        raise UserError(
            f"--{flag} does not describe the adapter {base.path}, of rank {old.rank}, which this run would go on "
            "training. Leave it out, or merge that adapter first: kindling export --format transformers"
        )
    return old if settings.lora_dropout is None else replace(old, dropout=settings.lora_dropout)


def _layers(settings: TrainSettings, config: ModelConfig) -> list[str]:
    layers = adaptable_layers(config)
    kinds = dict.fromkeys(name.rpartition(".")[2] for name in layers)
    targets = (settings.lora_targets or "").replace(",", " ").split() or list(kinds)
    if unknown := [target for target in targets if target not in kinds]:
        raise UserError(f"--lora_targets names {unknown[0]}, and this model has only {','.join(kinds)}.")
    first = config.num_hidden_layers - (settings.lora_layers or config.num_hidden_layers)
    if first < 0:
        raise UserError(f"--lora_layers is {settings.lora_layers}, and this model has only {config.num_hidden_layers}.")
    return [name for name in layers if name.rpartition(".")[2] in targets and int(name.split(".")[1]) >= first]
