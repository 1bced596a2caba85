"""The shape of a new model: from flags, or the size that will be best when the run ends."""

import logging
from collections.abc import Callable
from dataclasses import replace

from ..device.errors import UserError
from ..model.config import ModelConfig
from ..model.presets import PRESETS, with_experts, with_width
from .settings import ShapeSettings

log = logging.getLogger(__name__)

LADDER = [name for name in PRESETS if not name.startswith("minimind")]
SIZE_FLAGS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
FRESH_EPOCHS = 4  # Up to here, repeated text teaches nearly as much as new text (Muennighoff et al. 2023).


def new_config(settings: ShapeSettings, vocab_size: int) -> ModelConfig:
    """The preset, or else the one nearest in width, changed by whichever flags were given."""
    nearest = min(LADDER, key=lambda name: abs(PRESETS[name].hidden_size - (settings.hidden_size or 256)))
    config = PRESETS[settings.preset or nearest]
    config = with_width(config, settings.hidden_size or config.hidden_size, settings.num_attention_heads)
    config = replace(
        config,
        vocab_size=settings.vocab_size or vocab_size,
        num_hidden_layers=settings.num_hidden_layers or config.num_hidden_layers,
        num_key_value_heads=settings.num_key_value_heads or config.num_key_value_heads,
    )
    if not (bool(config.num_experts) if settings.use_moe is None else settings.use_moe):
        if settings.num_experts or settings.num_experts_per_tok:
            raise UserError("--num_experts and --num_experts_per_tok shape a mixture of experts. Add --use_moe 1.")
        return with_experts(config, 0, 0)
    return with_experts(config, settings.num_experts or 4, settings.num_experts_per_tok or 1)


def has_size(settings: ShapeSettings) -> bool:
    return any(getattr(settings, name) for name in ("preset", *SIZE_FLAGS))


def tokens_wanted(config: ModelConfig) -> float:
    """How many tokens a model has to see before it beats the next smaller one given the same time.

    Per parameter it is about 2.5 for our smallest models, and nears the 20 of Hoffmann et al. 2022 for the largest.
    """
    parameters = config.parameters(active=True)
    return float(parameters * 2.5 * (parameters / 2.5e6) ** 0.4)


def choose_preset(
    settings: ShapeSettings, vocab_size: int, tokens_seen: Callable[[ModelConfig], float], most: float
) -> str:
    """The largest preset that will see the tokens it wants. `most` is what the data can supply."""
    chosen = LADDER[0]
    for name in LADDER[1:]:
        config = new_config(replace(settings, preset=name), vocab_size)
        if most < tokens_wanted(config) or tokens_seen(config) < tokens_wanted(config):
            break
        chosen = name
    return chosen


def check_shape(settings: ShapeSettings, config: ModelConfig) -> None:
    """Shape flags given with a loaded model must describe it."""
    asked = {
        name: getattr(settings, name)
        for name in (*SIZE_FLAGS, "vocab_size", "num_experts", "num_experts_per_tok", "use_moe")
    }
    actual = vars(config) | {"use_moe": bool(config.num_experts)}
    if settings.preset:
        preset = new_config(settings, config.vocab_size)
        asked |= {name: getattr(preset, name) for name in (*SIZE_FLAGS, "num_experts")}
    for name, value in asked.items():
        if value is not None and value != actual[name]:
            flag = name if getattr(settings, name) is not None else "preset"
            raise UserError(
                f"--{flag} asks for {name} {int(value)}, but the model has {int(actual[name])}. "
                "Leave it out: a saved model knows its shape."
            )
