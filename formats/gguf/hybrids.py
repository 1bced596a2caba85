"""The tables of the families that have recurrent or convolutional layers between their attention layers."""

import re

from ..weights import Weights
from .families import Granite
from .family import Family, Fields, Metadata, full_attention_period, periodic_layers
from .layouts import AS_COLUMN, AS_ROW, CONVOLUTION, NEGATIVE_EXP, NORMS_PLUS_ONE, Layout, tiled_heads

KV_HEADS = "attention.head_count_kv"
ATTENTION_TYPES = ("full_attention", "attention")


class Qwen35(Family):
    model_type = "qwen3_5_text"
    architecture = "qwen35"
    keys = Family.keys | {
        "ssm.conv_kernel": ("linear_conv_kernel_dim", int),
        "ssm.state_size": ("linear_key_head_dim", int),
        "ssm.group_count": ("linear_num_key_heads", int),
        "ssm.time_step_rank": ("linear_num_value_heads", int),
    }
    names = {"linear_attn.dt_bias": "ssm_dt.bias"}
    rope_types = {kind: f"{options} partial_rotary_factor" for kind, options in Family.rope_types.items()}

    def required(self, fields: Fields) -> Fields:
        period = full_attention_period(fields["layer_types"])
        return self.fixed | {
            "linear_value_head_dim": fields["linear_key_head_dim"],
            "layer_types": periodic_layers(fields["num_hidden_layers"], period, "linear_attention"),
        }

    def layouts(self, fields: Fields) -> dict[str, Layout]:
        heads = (fields["linear_num_key_heads"], fields["linear_num_value_heads"])
        size = fields["linear_value_head_dim"]
        per_head = tiled_heads(*heads, 1)
        after_queries_and_keys = tiled_heads(*heads, size, after=2 * heads[0] * fields["linear_key_head_dim"])
        return NORMS_PLUS_ONE | {
            "attn_qkv.weight": after_queries_and_keys,
            "attn_gate.weight": tiled_heads(*heads, size),
            "ssm_alpha.weight": per_head,
            "ssm_beta.weight": per_head,
            "ssm_conv1d.weight": after_queries_and_keys.then(CONVOLUTION),
            "ssm_a": per_head.then(NEGATIVE_EXP),
            "ssm_dt.bias": per_head,
            "ssm_out.weight": tiled_heads(*heads, size, dim=1),
        }

    def to_metadata(self, fields: Fields) -> Metadata:
        rope = self.rope(fields)
        return super().to_metadata(fields) | {
            "ssm.inner_size": fields["linear_num_value_heads"] * fields["linear_value_head_dim"],
            "full_attention_interval": full_attention_period(fields["layer_types"]),
            "rope.dimension_count": int(fields["head_dim"] * rope.get("partial_rotary_factor", 1)),
            "rope.dimension_sections": [*rope.get("mrope_section", (11, 11, 10)), 0],
        }

    def to_fields(self, metadata: Metadata, tensors: Weights) -> Fields:
        fields = super().to_fields(metadata, tensors)
        self.rope(fields).update(
            partial_rotary_factor=metadata["rope.dimension_count"] / fields["head_dim"],
            mrope_section=metadata["rope.dimension_sections"][:3],
            mrope_interleaved=True,
        )
        count = metadata["block_count"] - metadata.get("nextn_predict_layers", 0)
        layer_types = periodic_layers(count, metadata.get("full_attention_interval", 4), "linear_attention")
        return fields | {"num_hidden_layers": count, "layer_types": layer_types}

    def is_unused(self, gguf_name: str, fields: Fields) -> bool:
        """Published files have one more block, which drafts tokens for speculative decoding."""
        block = re.match(r"blk\.(\d+)\.", gguf_name)
        return bool(block and int(block[1]) >= fields["num_hidden_layers"])


class Lfm2(Family):
    model_type = architecture = "lfm2"
    keys = Family.keys | {
        "attention.layer_norm_rms_epsilon": ("norm_eps", float),
        "shortconv.l_cache": ("conv_L_cache", int),
    }
    fixed = {"conv_bias": False}
    derives_head_dim = True

    def layouts(self, fields: Fields) -> dict[str, Layout]:
        return {"shortconv.conv.weight": CONVOLUTION}

    def to_metadata(self, fields: Fields) -> Metadata:
        width = fields["intermediate_size"]
        if fields["block_auto_adjust_ff_dim"]:
            width = int(2 * width / 3)
            if fields["block_ffn_dim_multiplier"] is not None:
                width = int(fields["block_ffn_dim_multiplier"] * width)
                width += -width % fields["block_multiple_of"]
        return super().to_metadata(fields) | {"feed_forward_length": width, KV_HEADS: _kv_heads_by_layer(fields)}

    def to_fields(self, metadata: Metadata, tensors: Weights) -> Fields:
        fields = super().to_fields(metadata, tensors) | _layers_from_kv_heads(metadata, "full_attention", "conv")
        return fields | {"block_auto_adjust_ff_dim": False}


class GraniteHybrid(Granite):
    """Granite 4 with Mamba 2 layers, and without experts."""

    model_type = "granitemoehybrid"
    architecture = "granitehybrid"
    keys = Granite.keys | {
        "feed_forward_length": ("shared_intermediate_size", int),
        "ssm.conv_kernel": ("mamba_d_conv", int),
        "ssm.state_size": ("mamba_d_state", int),
        "ssm.group_count": ("mamba_n_groups", int),
        "ssm.time_step_rank": ("mamba_n_heads", int),
    }
    names = {
        "shared_mlp.input_linear.weight": "ffn_gate.weight ffn_up.weight",
        "shared_mlp.output_linear.weight": "ffn_down.weight",
        "mamba.dt_bias": "ssm_dt.bias",
    }
    # llama.cpp normalizes each group by itself and transformers all together, so they agree only on a single group.
    fixed = Family.fixed | {"num_local_experts": 0, "mamba_expand": 2, "mamba_proj_bias": False, "mamba_n_groups": 1}

    def layouts(self, fields: Fields) -> dict[str, Layout]:
        return super().layouts(fields) | {
            "ssm_conv1d.weight": CONVOLUTION,
            "ssm_a": NEGATIVE_EXP.then(AS_COLUMN),
            "ssm_d": AS_COLUMN,
            "ssm_norm.weight": AS_ROW,
        }

    def to_metadata(self, fields: Fields) -> Metadata:
        return super().to_metadata(fields) | {
            KV_HEADS: _kv_heads_by_layer(fields),
            "ssm.inner_size": 2 * fields["hidden_size"],
            "rope.scaling.finetuned": fields["position_embedding_type"] == "rope",  # For Granite, it turns RoPE on.
        }

    def to_fields(self, metadata: Metadata, tensors: Weights) -> Fields:
        fields = super().to_fields(metadata, tensors) | _layers_from_kv_heads(metadata, "attention", "mamba")
        return fields | {
            "intermediate_size": fields["shared_intermediate_size"],
            "num_experts_per_tok": 0,
            "mamba_conv_bias": any(name.endswith("ssm_conv1d.bias") for name in tensors),
            "position_embedding_type": "rope" if metadata.get("rope.scaling.finetuned", True) else "nope",
        }


class GraniteWithoutMamba(Granite):
    """Granite 4 with attention in every layer is an ordinary Granite to llama.cpp."""

    model_type = "granitemoehybrid"
    keys = Granite.keys | {"feed_forward_length": ("shared_intermediate_size", int)}
    names = GraniteHybrid.names
    fixed = Family.fixed | {"num_local_experts": 0, "position_embedding_type": "rope"}


def _kv_heads_by_layer(fields: Fields) -> list[int]:
    """llama.cpp knows a layer without attention by its having no key-value heads."""
    return [fields["num_key_value_heads"] if kind in ATTENTION_TYPES else 0 for kind in fields["layer_types"]]


def _layers_from_kv_heads(metadata: Metadata, attention_type: str, other_type: str) -> Fields:
    layer_types = [attention_type if heads else other_type for heads in metadata[KV_HEADS]]
    return {"num_key_value_heads": max(metadata[KV_HEADS]), "layer_types": layer_types}
