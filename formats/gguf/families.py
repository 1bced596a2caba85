"""The tables of the families whose blocks are close to Llama's."""

import math

import torch
from torch import Tensor

from ...base.errors import UserError
from ..config import Llama3Scaling
from ..weights import Weights
from .family import ROPE_FREQS, Family, Fields, Metadata
from .layouts import Layout, adjacent_pairs


class AdjacentRope(Family):
    """For these families, llama.cpp's RoPE rotates adjacent rows together."""

    def layouts(self, fields: Fields) -> dict[str, Layout]:
        return {
            "attn_q.weight": adjacent_pairs(fields["num_attention_heads"], fields["head_dim"]),
            "attn_k.weight": adjacent_pairs(fields["num_key_value_heads"], fields["head_dim"]),
        }


class Llama(AdjacentRope):
    model_type = architecture = "llama"
    scaling_options = ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor")
    rope_types = Family.rope_types | {"llama3": " ".join(scaling_options)}

    def extra_tensors(self, fields: Fields) -> dict[str, Tensor]:
        rope = self.rope(fields)
        if rope["rope_type"] != "llama3":
            return {}
        trained = rope["rope_theta"] ** -(torch.arange(0, fields["head_dim"], 2) / fields["head_dim"])
        scaling = Llama3Scaling(**{name: rope[name] for name in self.scaling_options})
        return {ROPE_FREQS: 1 / (1 + scaling.ramp(trained) * (1 / scaling.factor - 1))}

    def to_fields(self, metadata: Metadata, tensors: Weights) -> Fields:
        """A file has only the result of Llama 3's scaling, so this finds the options that give that result."""
        fields = super().to_fields(metadata, tensors)
        if ROPE_FREQS not in tensors:
            return fields
        divisors = tensors[ROPE_FREQS]
        factor = round(float(divisors.max()), 4)
        for original in (8192, *(2**power for power in range(4, 21))):
            options = dict(zip(self.scaling_options, (factor, original, 1.0, 4.0), strict=True))
            candidate = fields | {"rope_parameters": self.rope(fields) | options | {"rope_type": "llama3"}}
            if torch.allclose(self.extra_tensors(candidate)[ROPE_FREQS], divisors, rtol=1e-4):
                return candidate
        raise UserError("its RoPE scaling is not Llama 3's. Use the transformers folder that it was made from.")


class Mistral(Llama):
    model_type = "mistral"
    ignores_window = True


class Ministral3(AdjacentRope):
    model_type = "ministral3"
    architecture = "mistral3"
    rope_types = {"yarn": "factor original_max_position_embeddings mscale mscale_all_dim llama_4_scaling_beta"}
    ignores_window = True

    def unsupported_option(self, fields: Fields) -> str | None:
        rope = self.rope(fields)
        if rope.get("mscale_all_dim") and rope.get("mscale") != 1:
            return f"the RoPE option mscale={rope.get('mscale')}"
        return super().unsupported_option(fields)

    def to_metadata(self, fields: Fields) -> Metadata:
        rope = self.rope(fields)
        return super().to_metadata(fields) | {
            "rope.scaling.yarn_log_multiplier": float(rope.get("mscale_all_dim") or 0),
            "attention.temperature_scale": float(rope["llama_4_scaling_beta"]),
        }

    def to_fields(self, metadata: Metadata, tensors: Weights) -> Fields:
        fields = super().to_fields(metadata, tensors)
        rope = self.rope(fields)
        rope["llama_4_scaling_beta"] = metadata.get("attention.temperature_scale", 0.0)
        rope.setdefault("original_max_position_embeddings", metadata["context_length"])
        if multiplier := metadata.get("rope.scaling.yarn_log_multiplier"):
            rope |= {"mscale": 1.0, "mscale_all_dim": multiplier}
        return fields


class SmolLM3(AdjacentRope):
    model_type = architecture = "smollm3"

    def required(self, fields: Fields) -> Fields:
        numbers = range(1, fields["num_hidden_layers"] + 1)
        return self.fixed | {"no_rope_layers": [int(number % 4 != 0) for number in numbers]}


class Granite(AdjacentRope):
    model_type = architecture = "granite"
    keys = Family.keys | {
        "attention.scale": ("attention_multiplier", float),
        "embedding_scale": ("embedding_multiplier", float),
        "residual_scale": ("residual_multiplier", float),
        "logit_scale": ("logits_scaling", float),
    }


class Qwen2(Family):
    model_type = architecture = "qwen2"
    derives_head_dim = True


class Qwen3(Family):
    model_type = architecture = "qwen3"


class Qwen3Moe(Family):
    model_type = "qwen3_moe"
    architecture = "qwen3moe"
    keys = Family.keys | {
        "expert_count": ("num_local_experts", int),
        "expert_used_count": ("num_experts_per_tok", int),
        "expert_feed_forward_length": ("moe_intermediate_size", int),
    }
    fixed = Family.fixed | {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}


class Olmo2(Family):
    model_type = architecture = "olmo2"
    can_tie_head = False
    derives_head_dim = True

    def to_fields(self, metadata: Metadata, tensors: Weights) -> Fields:
        if metadata.get("attention.sliding_window"):
            raise UserError("it is OLMo 3, which Kindling reads only from a transformers folder.")
        return super().to_fields(metadata, tensors)


class Phi3(Family):
    model_type = architecture = "phi3"
    ignores_window = True
    factors = {"rope_factors_long.weight": "long_factor", "rope_factors_short.weight": "short_factor"}
    rope_types = {
        "default": "partial_rotary_factor original_max_position_embeddings",
        "longrope": "partial_rotary_factor original_max_position_embeddings factor attention_factor "
        "long_factor short_factor",
    }
    derives_head_dim = True

    def context_limit(self, fields: Fields) -> tuple[int, str] | None:
        window = super().context_limit(fields)
        rope = self.rope(fields)
        if rope["rope_type"] != "longrope":
            return window
        reason = "with a longer context, llama.cpp gives even short texts LongRoPE's factors for long ones"
        short = (rope["original_max_position_embeddings"], reason)
        return min(window, short) if window else short

    def to_metadata(self, fields: Fields) -> Metadata:
        rope = self.rope(fields)
        metadata = super().to_metadata(fields) | {
            "rope.dimension_count": int(fields["head_dim"] * rope.get("partial_rotary_factor", 1)),
            "attention.sliding_window": fields["sliding_window"] or 0,
        }
        if rope["rope_type"] == "longrope":
            original = rope["original_max_position_embeddings"]
            factor = max(1, rope.get("factor") or fields["max_position_embeddings"] / original)
            default = math.sqrt(1 + math.log(factor) / math.log(original))
            metadata["rope.scaling.attn_factor"] = float(rope.get("attention_factor") or default)
        return metadata

    def extra_tensors(self, fields: Fields) -> dict[str, Tensor]:
        rope = self.rope(fields)
        if rope["rope_type"] != "longrope":
            return {}
        return {name: torch.tensor(rope[option], dtype=torch.float32) for name, option in self.factors.items()}

    def to_fields(self, metadata: Metadata, tensors: Weights) -> Fields:
        fields = super().to_fields(metadata, tensors)
        original = metadata.get("rope.scaling.original_context_length", metadata["context_length"])
        rope = self.rope(fields)
        rope["partial_rotary_factor"] = metadata.get("rope.dimension_count", fields["head_dim"]) / fields["head_dim"]
        if any(name in tensors for name in self.factors):
            rope |= {option: tensors[name].tolist() for name, option in self.factors.items()}
            rope |= {
                "rope_type": "longrope",
                "original_max_position_embeddings": original,
                "factor": max(1.0, metadata["context_length"] / original),
                "attention_factor": metadata.get("rope.scaling.attn_factor", 1.0),
            }
        window = metadata.get("attention.sliding_window") or None
        return fields | {"sliding_window": window, "original_max_position_embeddings": original}
