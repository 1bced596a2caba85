"""Preset sizes for new models, and the rules that derive a full config from a few flags.

From a hidden size of 256 up, Kindling's own presets use multiples of 256, because llama.cpp's k-quants need that.
"""

from dataclasses import replace

from ...base.errors import UserError
from ...formats.config import ModelConfig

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
