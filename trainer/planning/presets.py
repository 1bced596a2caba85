"""Preset sizes for new models, and the rules that derive a config from the flags or check a saved one against them.

From a hidden size of 256 up, Kindling's own presets use multiples of 256, because llama.cpp's k-quants need that.
"""

from dataclasses import replace

from ...base.errors import UserError
from ...formats.config import Config, ModelConfig
from ..settings import SIZES, ModelSettings, TrainSettings

VOCAB_SIZE = 6400

# The columns are vocab_size, hidden_size, layers, attention heads, key-value heads, head_dim and intermediate_size.
_MINIMIND = ModelConfig(VOCAB_SIZE, 768, 8, 8, 4, 96, 2432, rope_theta=1e6)
PRESETS = {
    "1m": ModelConfig(VOCAB_SIZE, 128, 3, 4, 2, 32, 384),
    "2m": ModelConfig(VOCAB_SIZE, 192, 3, 3, 3, 64, 512),
    "5m": ModelConfig(VOCAB_SIZE, 256, 4, 4, 2, 64, 768),
    "8m": ModelConfig(VOCAB_SIZE, 256, 8, 4, 2, 64, 768),
    "15m": ModelConfig(VOCAB_SIZE, 512, 4, 8, 2, 64, 1536),
    "26m": ModelConfig(VOCAB_SIZE, 512, 8, 8, 4, 64, 1280),
    "64m": ModelConfig(VOCAB_SIZE, 768, 9, 12, 4, 64, 2048),
    "125m": ModelConfig(VOCAB_SIZE, 768, 19, 12, 4, 64, 2048),
    "350m": ModelConfig(VOCAB_SIZE, 1024, 28, 16, 8, 64, 3072),
    "minimind-64m": _MINIMIND,
    "minimind-198m-moe": replace(_MINIMIND, model_type="qwen3_moe", num_experts=4, num_experts_per_tok=1),
}
SIZE_FLAGS = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")


def with_width(config: ModelConfig, width: int, heads: int | None = None) -> ModelConfig:
    """Return the config with `width` as its hidden size. Unless `heads` is given, head_dim is kept close to 64."""
    if width == config.hidden_size and heads in (None, config.num_attention_heads):
        return config
    if width % 8:
        raise UserError(f"--hidden_size {width} does not divide into heads. Choose a multiple of 8, ideally of 256.")
    if heads is None:
        target_head_dim = min(64, width / 2)
        candidates = [count for count in range(1, width // 8 + 1) if width % (8 * count) == 0]
        heads = min(candidates, key=lambda count: abs(width / count - target_head_dim))
    if width % heads:
        raise UserError(f"--hidden_size {width} does not divide into {heads} heads. Change one of the two.")
    return replace(
        config,
        hidden_size=width,
        num_attention_heads=heads,
        num_key_value_heads=heads // 2 if heads % 2 == 0 else heads,
        head_dim=width // heads,
        intermediate_size=config.intermediate_size if width == config.hidden_size else 3 * width,
    )


def with_experts(config: ModelConfig, experts: int, per_token: int) -> ModelConfig:
    """Return the config as a mixture of experts, or as a dense model if `experts` is 0."""
    family = "qwen3_moe" if experts else "qwen3"
    return replace(config, model_type=family, num_experts=experts, num_experts_per_tok=per_token if experts else 0)


def new_config(settings: TrainSettings, vocab_size: int, preset: str | None = None) -> ModelConfig:
    """Return the preset, or else the one nearest in width, changed by whichever flags were given."""
    asked = settings.model
    nearest = min(SIZES, key=lambda name: abs(PRESETS[name].hidden_size - (asked.hidden_size or 256)))
    config = PRESETS[asked.preset or preset or nearest]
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
