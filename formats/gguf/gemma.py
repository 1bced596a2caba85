"""The tables of Gemma 3 and 4. Their layers have either a sliding window or full attention, each with its own RoPE."""

import re

import torch
from torch import Tensor

from ..weights import Weights
from .family import ROPE_FREQS, Family, Fields, Metadata, full_attention_period, periodic_layers
from .layouts import NORMS_PLUS_ONE, Layout

SLIDING, FULL = "sliding_attention", "full_attention"
PATTERN = "attention.sliding_window_pattern"


class Gemma(Family):
    fixed = {"hidden_activation": "gelu_pytorch_tanh", "attention_bias": False}

    def rope(self, fields: Fields) -> Fields:
        options: Fields = fields["rope_parameters"][FULL]
        return options

    def unsupported_option(self, fields: Fields) -> str | None:
        if fields["rope_parameters"][SLIDING]["rope_type"] != "default":
            return "RoPE scaling in the layers with a sliding window"
        if fields.get("use_bidirectional_attention") not in (None, False, "vision"):
            return "bidirectional attention"
        return super().unsupported_option(fields)

    def to_metadata(self, fields: Fields) -> Metadata:
        return super().to_metadata(fields) | {
            "attention.sliding_window": fields["sliding_window"],
            "rope.freq_base_swa": float(fields["rope_parameters"][SLIDING]["rope_theta"]),
            "final_logit_softcapping": float(fields["final_logit_softcapping"] or 0),
        }

    def to_fields(self, metadata: Metadata, tensors: Weights) -> Fields:
        fields = super().to_fields(metadata, tensors)
        sliding_rope = {"rope_type": "default", "rope_theta": metadata.get("rope.freq_base_swa", 10_000.0)}
        return fields | {
            "rope_parameters": {FULL: fields["rope_parameters"], SLIDING: sliding_rope},
            "sliding_window": metadata.get("attention.sliding_window") or metadata["context_length"],
            "final_logit_softcapping": metadata.get("final_logit_softcapping") or None,
        }


class Gemma3(Gemma):
    model_type = "gemma3_text"
    architecture = "gemma3"
    rope_types = {"default": "", "linear": "factor"}

    def required(self, fields: Fields) -> Fields:
        count = fields["num_hidden_layers"]
        is_27b = count == 62  # llama.cpp knows that size by its number of layers.
        width_per_head = fields["hidden_size"] // fields["num_attention_heads"]
        return self.fixed | {
            "attn_logit_softcapping": None,
            "query_pre_attn_scalar": width_per_head if is_27b else fields["head_dim"],
            "layer_types": periodic_layers(count, full_attention_period(fields["layer_types"]), SLIDING),
        }

    def layouts(self, fields: Fields) -> dict[str, Layout]:
        return NORMS_PLUS_ONE

    def to_metadata(self, fields: Fields) -> Metadata:
        return super().to_metadata(fields) | {PATTERN: full_attention_period(fields["layer_types"])}

    def to_fields(self, metadata: Metadata, tensors: Weights) -> Fields:
        period = metadata.get(PATTERN, 6) if metadata.get("attention.sliding_window") else 1
        if isinstance(period, list):
            layer_types = [SLIDING if slides else FULL for slides in period]
        else:
            layer_types = periodic_layers(metadata["block_count"], period, SLIDING)
        return super().to_fields(metadata, tensors) | {"layer_types": layer_types}


class Gemma4(Gemma):
    model_type = "gemma4_text"
    architecture = "gemma4"
    keys = Family.keys | {
        "attention.key_length_swa": ("head_dim", int),
        "attention.value_length_swa": ("head_dim", int),
        "attention.shared_kv_layers": ("num_kv_shared_layers", int),
        "embedding_length_per_layer_input": ("hidden_size_per_layer_input", int),
    }
    names = {"layer_scalar": "layer_output_scale.weight"}
    rope_types = {"proportional": "partial_rotary_factor"}

    def required(self, fields: Fields) -> Fields:
        return self.fixed | {"enable_moe_block": False, "vocab_size_per_layer_input": fields["vocab_size"]}

    def to_metadata(self, fields: Fields) -> Metadata:
        head_dim, kv_heads = _full_attention_sizes(fields)
        slides = [layer_type == SLIDING for layer_type in fields["layer_types"]]
        metadata = super().to_metadata(fields) | {
            PATTERN: slides,
            "attention.head_count_kv": [fields["num_key_value_heads"] if each else kv_heads for each in slides],
            "attention.key_length": head_dim,
            "attention.value_length": head_dim,
            "rope.dimension_count": head_dim,
            "rope.dimension_count_swa": fields["head_dim"],
        }
        if fields["use_double_wide_mlp"]:
            width = fields["intermediate_size"]
            shared = fields["num_kv_shared_layers"]
            metadata["feed_forward_length"] = [width] * (len(slides) - shared) + [2 * width] * shared
        return metadata

    def extra_tensors(self, fields: Fields) -> dict[str, Tensor]:
        """Full attention rotates only some pairs of a head. A huge divisor keeps the others still."""
        pairs = _full_attention_sizes(fields)[0] // 2
        rotated = int(pairs * self.rope(fields).get("partial_rotary_factor", 1))
        return {ROPE_FREQS: torch.tensor([1.0] * rotated + [1e30] * (pairs - rotated))}

    def to_fields(self, metadata: Metadata, tensors: Weights) -> Fields:
        fields = super().to_fields(metadata, tensors)
        slides = metadata[PATTERN]
        kv_heads, widths = (
            value if isinstance(value, list) else [value] * len(slides)
            for value in (fields["num_key_value_heads"], fields["intermediate_size"])
        )
        first_full = slides.index(False)
        rotated_share = float((tensors[ROPE_FREQS] == 1).double().mean())
        self.rope(fields).update(rope_type="proportional", partial_rotary_factor=rotated_share)
        return fields | {
            "layer_types": [SLIDING if each else FULL for each in slides],
            "num_key_value_heads": kv_heads[0],
            "num_global_key_value_heads": kv_heads[first_full],
            "global_head_dim": metadata["attention.key_length"],
            "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in tensors,
            "intermediate_size": widths[0],
            "use_double_wide_mlp": widths[-1] != widths[0],
        }

    def is_unused(self, gguf_name: str, fields: Fields) -> bool:
        """Published files also have key and value weights for the layers that reuse an earlier layer's cache."""
        first_sharing = fields["num_hidden_layers"] - fields["num_kv_shared_layers"]
        key_or_value = re.match(r"blk\.(\d+)\.attn_[kv]", gguf_name)
        return bool(key_or_value and int(key_or_value[1]) >= first_sharing) or super().is_unused(gguf_name, fields)


def _full_attention_sizes(fields: Fields) -> tuple[int, int]:
    """Return the head size and the number of key-value heads in Gemma 4's layers with full attention.

    A config has them either in fields of their own, or as changes to each of those layers.
    """
    changes: Fields = next(iter((fields.get("per_layer_config") or {}).values()), {})
    head_dim = changes.get("head_dim") or fields.get("global_head_dim") or fields["head_dim"]
    global_heads = fields.get("num_global_key_value_heads") if fields["attention_k_eq_v"] else None
    return head_dim, changes.get("num_key_value_heads") or global_heads or fields["num_key_value_heads"]
