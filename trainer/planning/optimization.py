"""Choose the optimizer, its learning rate and its regularization."""

import math
from typing import Any

from ...model.language_model import LanguageModel
from ..algorithm import Stage
from ..optimizer import OptimizerConfig
from ..settings import TrainSettings
from .repetition import NO_REGULARIZATION, regularization
from .schedule import RunLength


def optimizer_name(settings: TrainSettings, is_public: bool) -> str:
    """Return the optimizer that was asked for, or else Muon for a model that it has trained from the start."""
    suits_muon = not (is_public or settings.lora.lora_rank or settings.performance.shard)
    return settings.optimization.optimizer or ("muon" if suits_muon else "adamw")


def choose_optimizer(
    stage: Stage[Any, Any], settings: TrainSettings, model: LanguageModel, length: RunLength, epochs: float
) -> OptimizerConfig:
    """Return the optimizer for a run that is expected to last this many epochs."""
    asked = settings.optimization
    name = optimizer_name(settings, is_public=bool(model.lineage.origin))
    scale = stage.lora_learning_rate_scale if model.lora else stage.learning_rate_scale
    default_rate = _base_learning_rate(model, name, settings.model.is_new) * scale
    learning_rate = asked.learning_rate or float(f"{default_rate:.2g}")

    default = NO_REGULARIZATION
    if stage.is_pretraining and settings.model.is_new:
        default = regularization(epochs, length.rows_per_epoch / length.rows_per_step, learning_rate)
    values = settings.flat()
    chosen = default._replace(**{key: values[key] for key in default._fields if values.get(key) is not None})
    return OptimizerConfig(name, learning_rate, grad_clip=asked.grad_clip, **chosen._asdict())


def _base_learning_rate(model: LanguageModel, optimizer: str, from_scratch: bool) -> float:
    """Return the learning rate for next-token prediction. It is lower for wider models and for trained ones."""
    width = model.backbone.config.hidden_size
    if model.lora:  # An adapter needs several times the learning rate of the weights that it stands in for.
        return min(0.01, 0.3 / width)
    if model.lineage.origin:
        return 0.06 / width
    rate = (6e-3 if optimizer == "muon" else 2.5e-3) * math.sqrt(128 / width)
    return rate if from_scratch or model.lineage.starter else rate / 3
