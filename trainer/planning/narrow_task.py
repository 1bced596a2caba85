"""Choose the defaults of an adapter that teaches a public model labels, JSON or short answers.

Such a model has little general skill to preserve, so it can learn fast. benchmarks/learning.md has the measurements.
"""

import logging
import math
from typing import Any

from ...formats.saved_model import SavedModel
from ..algorithm import S
from ..data import ChatData, TrainingData

log = logging.getLogger(__name__)

ADAPTED_BLOCKS = 2 / 3  # The backward pass stops at the first adapted block, which leaves time for more steps.
LEARNING_RATE_TIMES_WIDTH = {"muon": 2.0, "adamw": 0.9}
MAX_LEARNING_RATE = 0.01


def with_narrow_task_defaults(settings: S, base: SavedModel | None, data: TrainingData) -> S:
    """Fill in the optimizer, its learning rate and the blocks to adapt, where the user left them open."""
    is_narrow = isinstance(data, ChatData) and data.exact_answers
    if not (is_narrow and settings.lora.lora_rank and base and base.lineage.origin):
        return settings
    asked = settings.optimization
    optimizer = asked.optimizer or ("adamw" if settings.performance.shard else "muon")
    default_rate = min(MAX_LEARNING_RATE, LEARNING_RATE_TIMES_WIDTH[optimizer] / base.config.hidden_size)
    choices: dict[str, Any] = {
        "optimizer": optimizer,
        "learning_rate": asked.learning_rate or float(f"{default_rate:.2g}"),
    }
    num_blocks = base.config.num_hidden_layers
    num_adapted = math.ceil(ADAPTED_BLOCKS * num_blocks)
    if not (settings.lora.lora_layers or base.adapter) and num_adapted < num_blocks:
        choices["lora_layers"] = num_adapted
        log.info(f"The replies are short or JSON, so LoRA adapts the last {num_adapted} of {num_blocks} blocks.")
    return settings.updated(**choices)
