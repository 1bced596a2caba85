"""Turn the flags that describe a model's shape into a config, or check them against a saved model's."""

from dataclasses import replace

from ...base.errors import UserError
from ...formats.config import Config, ModelConfig
from ..settings import ModelSettings, TrainSettings
from .presets import PRESETS, with_experts, with_width

SIZES = [name for name in PRESETS if not name.startswith("minimind")]  # From the smallest to the largest.
SIZE_FLAGS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")


def new_config(settings: TrainSettings, vocab_size: int) -> ModelConfig:
    """Return the preset, or else the one nearest in width, changed by whichever flags were given."""
    asked = settings.model
    nearest = min(SIZES, key=lambda name: abs(PRESETS[name].hidden_size - (asked.hidden_size or 256)))
    config = PRESETS[asked.preset or nearest]
    config = with_width(config, asked.hidden_size or config.hidden_size, asked.num_attention_heads)
    config = replace(
        config,
        vocab_size=settings.vocabulary.vocab_size or vocab_size,
        num_hidden_layers=asked.num_hidden_layers or config.num_hidden_layers,
        num_key_value_heads=asked.num_key_value_heads or config.num_key_value_heads,
    )
    use_moe = bool(config.num_experts) if asked.use_moe is None else asked.use_moe
    if use_moe:
        return with_experts(config, asked.num_experts or 4, asked.num_experts_per_tok or 1)
    if asked.num_experts or asked.num_experts_per_tok:
        raise UserError("--num_experts and --num_experts_per_tok shape a mixture of experts. Add --use_moe 1.")
    return with_experts(config, 0, 0)


def has_size(settings: ModelSettings) -> bool:
    """Return whether the user chose the model's size."""
    return any(getattr(settings, name) for name in ("preset", *SIZE_FLAGS))


def preset_name(config: Config) -> str:
    """Return the name of the preset that an automatically sized model was built from."""
    size = (config.hidden_size, config.num_hidden_layers)
    return next(name for name in SIZES if (PRESETS[name].hidden_size, PRESETS[name].num_hidden_layers) == size)


def shape_flags(config: Config) -> dict[str, int]:
    """Return the values of the flags that describe this config."""
    names = (*SIZE_FLAGS, "vocab_size", "num_experts", "num_experts_per_tok")
    return {name: getattr(config, name) for name in names} | {"use_moe": bool(config.num_experts)}


def check_shape(settings: TrainSettings, config: Config) -> None:
    """Raise `UserError` if a shape flag contradicts the saved model that the run starts from."""
    actual = shape_flags(config)
    values = settings.flat()
    asked = {name: values[name] for name in actual}
    if settings.model.preset:
        preset = new_config(settings, config.vocab_size)
        asked |= {name: getattr(preset, name) for name in (*SIZE_FLAGS, "num_experts")}
    for name, value in asked.items():
        if value is not None and value != actual[name]:
            flag = "preset" if values[name] is None else name
            raise UserError(
                f"--{flag} asks for {name} {int(value)}, but the model has {int(actual[name])}. "
                "Leave it out: a saved model knows its shape."
            )
