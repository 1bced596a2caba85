"""Choose the optimizer, its learning rate, and what keeps a model from memorizing a text that it sees many times."""

import math
from dataclasses import replace
from typing import Any

from ...base.errors import UserError
from ...formats.saved_model import SavedModel
from ...model.language_model import LanguageModel
from ..algorithm import Stage
from ..data import TrainingData
from ..optimizer import OPTIMIZERS, OptimizerConfig
from ..settings import TrainSettings
from .schedule import RunLength

TUNING_RATE = 0.06  # The learning rate for tuning an external model, times its width.
LORA_RATE = 0.3  # An adapter needs several times the rate of the weights that it stands in for.
MAX_LORA_LEARNING_RATE = 0.01
ADAPTED_BLOCKS = 2 / 3  # The backward pass stops at the first adapted block, which leaves time for more steps.
REGULARIZED_EPOCHS = 1.5  # From here on, a new model would start to memorize.
FRESH_EPOCHS = 4  # Up to here, repeated text teaches nearly as much as new text (Muennighoff et al. 2023).
MAX_USEFUL_EPOCHS = 32  # Past this, even a regularized model gains next to nothing.
MIN_TIMESCALE_STEPS = 20  # With a shorter memory, the weights cannot grow enough to learn anything.
# Muon's cost grows with a block's side, and the model's with a step's tokens. See benchmarks/learning.md.
TOKENS_PER_BLOCK_SIDE = 4
MIN_BLOCK_SIZE = 255  # No half is then under 128, where a step would learn much less.


def is_narrow_task(asked: TrainSettings, data: TrainingData, is_external: bool) -> bool:
    """An adapter that teaches a public model labels, JSON or short answers has little to preserve, and learns fast."""
    return bool(data.exact_answers and asked.lora.lora_rank and is_external)


def adapted_blocks(asked: TrainSettings, data: TrainingData, base: SavedModel) -> int | None:
    """Return how many of the last blocks a new adapter is on, or None for all of them."""
    if asked.lora.lora_layers or base.adapter or not is_narrow_task(asked, data, bool(base.lineage.origin)):
        return asked.lora.lora_layers
    count = math.ceil(ADAPTED_BLOCKS * base.config.num_hidden_layers)
    return count if count < base.config.num_hidden_layers else None


def optimizer_name(asked: TrainSettings, data: TrainingData, is_external: bool) -> str:
    """Return the optimizer that was asked for. Muon is the default for a narrow task and a model pretrained here."""
    suits_muon = is_narrow_task(asked, data, is_external) or not (is_external or asked.lora.lora_rank)
    return asked.optimization.optimizer or ("muon" if suits_muon and not asked.performance.shard else "adamw")


def choose_optimizer(
    stage: Stage[Any, Any],
    asked: TrainSettings,
    data: TrainingData,
    model: LanguageModel,
    length: RunLength,
    epochs: float,
) -> OptimizerConfig:
    """Return the optimizer for a run that is expected to last this many epochs."""
    given, is_external = stage.optimization(asked), bool(model.lineage.origin)
    name = optimizer_name(asked, data, is_external)
    width = model.backbone.config.hidden_size
    if is_narrow_task(asked, data, is_external):
        rate = min(MAX_LORA_LEARNING_RATE, OPTIMIZERS[name].narrow_task_learning_rate / width)
    elif model.lora:
        rate = min(MAX_LORA_LEARNING_RATE, LORA_RATE / width) * stage.lora_learning_rate_scale
    elif is_external:
        rate = TUNING_RATE / width * stage.learning_rate_scale
    else:
        rate = OPTIMIZERS[name].learning_rate * math.sqrt(128 / width)
        rate = (rate if asked.model.is_new or model.lineage.starter else rate / 3) * stage.learning_rate_scale

    config = OptimizerConfig(name, given.learning_rate or float(f"{rate:.2g}"), grad_clip=given.grad_clip)
    if stage.is_pretraining and asked.model.is_new and epochs >= REGULARIZED_EPOCHS:
        config = _regularized(config, epochs, length.rows_per_epoch / length.rows_per_step)
    values = asked.flat()
    if name != "muon" and values.get("muon_block_size"):
        raise UserError(f"This run uses {name}, so --muon_block_size cannot apply. Leave it out.")
    if name == "muon" and "muon_block_size" in values and asked.model.is_new and not model.runtime.is_accelerator:
        side = length.rows_per_step * data.size.row_length // TOKENS_PER_BLOCK_SIDE
        config = replace(config, muon_block_size=max(MIN_BLOCK_SIZE, side))
    flags = ("weight_decay", "decay_embeddings", "average_weights", "muon_block_size")
    return replace(config, **{flag: values[flag] for flag in flags if values.get(flag) is not None})


def epoch_cap(stage: Stage[Any, Any], asked: TrainSettings) -> int | None:
    """Return the epochs after which a pretraining run that only time limits has nothing more to gain."""
    given = asked.optimization
    if stage.is_pretraining and given.minutes and not (given.epochs or given.max_steps) and given.keep != "last":
        return MAX_USEFUL_EPOCHS if asked.model.is_new else FRESH_EPOCHS  # A trained model is not regularized.
    return None


def _regularized(config: OptimizerConfig, epochs: float, steps_per_epoch: float) -> OptimizerConfig:
    # Decay makes a weight forget an update in 1 / (learning rate x decay) steps. The best value of that is about one
    # epoch in a long run, whatever the size of the data, and more in a short one.
    timescale_in_epochs = max(1.0, math.sqrt(20 / epochs))
    timescale_in_steps = max(MIN_TIMESCALE_STEPS, timescale_in_epochs * steps_per_epoch)
    weight_decay = max(config.weight_decay, 1 / (config.learning_rate * timescale_in_steps))
    return replace(config, weight_decay=float(f"{weight_decay:.2g}"), decay_embeddings=True, average_weights=True)
