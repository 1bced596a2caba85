"""Choose the size of a new model: the one that will be best when the run ends."""

import logging
from typing import Any

from ...device.runtime import Runtime
from ...formats.config import ModelConfig
from ...model.language_model import LanguageModel
from ...model.transformer import new_model
from ..algorithm import Stage
from ..data import TrainingData
from ..settings import SIZES, TrainSettings
from .fitting import available_memory, memory_estimator
from .optimization import FRESH_EPOCHS
from .plan import planned_tokens
from .presets import has_size, new_config
from .speed import estimated_speed, measured_speed

log = logging.getLogger(__name__)

MAX_SECONDS = 8 * 3600  # Without --minutes, no size is chosen that would train for longer than a night.


def choose_config(stage: Stage[Any, Any], settings: TrainSettings, data: TrainingData, world_size: int) -> ModelConfig:
    """Return the shape that the flags give, or else the largest preset that the data and the time can train well."""
    vocab_size = len(data.tokenizer)
    if has_size(settings.model):
        return new_config(settings, vocab_size)
    run_tokens = planned_tokens(stage.optimization(settings), data.size, stage.epochs, world_size)
    useful_tokens = min(run_tokens, FRESH_EPOCHS * data.size.tokens)
    chosen = SIZES[0]
    for name in SIZES[1:]:
        config = new_config(settings, vocab_size, name)
        needed = tokens_needed(config)
        if useful_tokens < needed or _affordable_tokens(config, settings, data, world_size) < needed:
            break
        chosen = name
    limits = "the time and the data" if settings.optimization.minutes else "the data"
    log.info(f"Size: --preset {chosen}, the largest that {limits} can train well")
    return new_config(settings, vocab_size, chosen)


def tokens_needed(config: ModelConfig) -> float:
    """Return how many tokens a model has to see before it beats the next smaller one, given the same time.

    Per parameter it is about 2.5 for our smallest models, and nears the 20 of Hoffmann et al. 2022 for the largest.
    """
    parameters = config.parameters(active=True)
    return float(parameters * 2.5 * (parameters / 2.5e6) ** 0.4)


def _affordable_tokens(config: ModelConfig, settings: TrainSettings, data: TrainingData, world_size: int) -> float:
    """Return how many tokens a model of this size could be trained on in the time, or 0 if it does not fit."""
    in_float32 = Runtime.choose(settings.hardware.device, "float32")
    estimator = memory_estimator(settings, config, in_float32, data, world_size)
    if not estimator.fit(available_memory(estimator, weights_loaded=False), 1, gradient_checkpointing=False):
        return 0
    minutes = settings.optimization.minutes
    if not minutes:
        return MAX_SECONDS * world_size * estimated_speed(config, in_float32)
    runtime = settings.hardware.runtime(config.hidden_size)
    model = LanguageModel(new_model(config, seed=0).to(runtime.device), data.tokenizer, runtime)
    return 60 * minutes * world_size * measured_speed(model, settings, data.size.row_length)
