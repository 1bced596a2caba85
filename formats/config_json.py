"""Read config.json, and choose the backbone: what Kindling's transformer lacks, transformers runs."""

import dataclasses
from contextlib import suppress
from typing import Any

from ..base.errors import UserError
from .config import ARCHITECTURES, HEAD_SUFFIXES, ROPE_TYPES, Config, Llama3Scaling, ModelConfig, Yarn, task_of

# Kindling's transformer lacks these options, so each must have the value that turns it off.
REQUIRED_VALUES = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "attention_dropout": 0,
    "use_sliding_window": False,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}


class _NeedsTransformers(Exception):
    """The config has a family or an option that Kindling's transformer lacks."""


def config_from_json(fields: dict[str, Any]) -> Config:
    """Build a config from the fields of config.json. The caller puts the file's name before any error message."""
    with suppress(_NeedsTransformers):
        return _own_config(fields)
    from .hf.config import hf_config_from_json

    return hf_config_from_json(fields)


def _own_config(fields: dict[str, Any]) -> ModelConfig:
    family = fields.get("model_type")
    if not isinstance(family, str) or family not in ARCHITECTURES:
        raise _NeedsTransformers
    known = [ARCHITECTURES[family] + suffix for suffix in HEAD_SUFFIXES.values()]
    if (architectures := fields.get("architectures")) and " ".join(map(str, architectures)) not in known:
        raise UserError(f"architectures is {architectures}, but one of {', '.join(known)} is needed.")
    has_other_option = any(fields.get(name) not in (None, required) for name, required in REQUIRED_VALUES.items())
    if has_other_option or set(fields.get("layer_types") or []) - {"full_attention"}:
        raise _NeedsTransformers
    try:
        heads = fields["num_attention_heads"]
        experts: dict[str, Any] = {}
        if family == "qwen3_moe":
            experts = {
                "num_experts": fields.get("num_experts") or fields["num_local_experts"],
                "num_experts_per_tok": fields["num_experts_per_tok"],
                "norm_topk_prob": fields.get("norm_topk_prob", False),
            }
        rope = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
        return ModelConfig(
            model_type=family,
            task=task_of(fields),
            vocab_size=fields["vocab_size"],
            hidden_size=fields["hidden_size"],
            num_hidden_layers=fields["num_hidden_layers"],
            num_attention_heads=heads,
            num_key_value_heads=fields.get("num_key_value_heads") or heads,
            head_dim=fields.get("head_dim") or (128 if family == "qwen3" else fields["hidden_size"] // heads),
            intermediate_size=fields["moe_intermediate_size" if experts else "intermediate_size"],
            max_position_embeddings=fields["max_position_embeddings"],
            rope_theta=float(rope.get("rope_theta") or fields.get("rope_theta") or 10_000),
            rope_scaling=_rope_scaling(rope, fields["max_position_embeddings"]),
            rms_norm_eps=fields.get("rms_norm_eps", 1e-6),
            tie_word_embeddings=fields.get("tie_word_embeddings", False),
            **experts,
        )
    except KeyError as missing:
        raise UserError(f"the field {missing} is missing.") from None


def _rope_scaling(rope: dict[str, Any], max_positions: int) -> Yarn | Llama3Scaling | None:
    """Return the scaling that the RoPE fields describe. Raise KeyError if a required option is missing."""
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    if rope_type != "default" and rope_type not in ROPE_TYPES:
        raise _NeedsTransformers
    defaults = {"truncate": True, "partial_rotary_factor": 1}
    options = {
        key: value
        for key, value in rope.items()
        if key not in ("rope_type", "type", "rope_theta") and value not in (None, defaults.get(key))
    }
    fields = dataclasses.fields(ROPE_TYPES[rope_type]) if rope_type in ROPE_TYPES else ()
    if options.keys() - {field.name for field in fields}:
        raise _NeedsTransformers
    if rope_type == "default":
        return None
    options.setdefault("original_max_position_embeddings", max_positions)
    for field in fields:
        if field.default is dataclasses.MISSING and field.name not in options:
            raise KeyError(field.name)
    return ROPE_TYPES[rope_type](**options)
