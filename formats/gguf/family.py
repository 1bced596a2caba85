"""How a model family is stored in a GGUF file. `Family` has what all share, and each subclass what differs.

*Fields* are those of transformers' config.json. *Metadata* are the file's keys, without the architecture's prefix.
"""

import re
from functools import cache
from typing import Any

from torch import Tensor

from ..weights import Weights
from .layouts import UNCHANGED, Layout

Fields = dict[str, Any]
Metadata = dict[str, Any]

EXPERT = re.compile(r"\.experts\.(\d+)\.")  # A file has all of a layer's experts stacked in one tensor.
ROPE_FREQS = "rope_freqs.weight"  # A divisor for each of RoPE's frequencies.
ROPE_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "partial_rotary_factor": 1}
# These options are in every family's keys, or change nothing in how text is computed.
ROPE_BASICS = ("rope_type", "type", "rope_theta", "max_position_embeddings", "mrope_section", "mrope_interleaved")


class Family:
    model_type: str  # transformers' name.
    architecture: str  # llama.cpp's name.

    # The keys that are one field each, with the type that llama.cpp insists on. `is_ours` relies on their order.
    keys: dict[str, tuple[str, type]] = {
        "context_length": ("max_position_embeddings", int),
        "embedding_length": ("hidden_size", int),
        "block_count": ("num_hidden_layers", int),
        "feed_forward_length": ("intermediate_size", int),
        "attention.head_count": ("num_attention_heads", int),
        "attention.head_count_kv": ("num_key_value_heads", int),
        "attention.key_length": ("head_dim", int),
        "attention.value_length": ("head_dim", int),
        "attention.layer_norm_rms_epsilon": ("rms_norm_eps", float),
    }
    # The block's tensors that the gguf package has no right name for. With two names, the rows are split in half.
    names: dict[str, str] = {}
    # The kinds of RoPE that llama.cpp computes for this family, and the options that each may have.
    rope_types = {"default": "", "linear": "factor", "yarn": "factor original_max_position_embeddings"}
    fixed: Fields = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "use_sliding_window": False}
    can_tie_head = True  # Whether llama.cpp uses the embedding if a file has no head.
    derives_head_dim = False  # Whether llama.cpp assumes that the heads add up to the model's width.
    ignores_window = False  # Whether llama.cpp attends to the whole context, even if the model has a sliding window.

    def required(self, fields: Fields) -> Fields:
        """Return the fields that no key can set, with the values that llama.cpp assumes for this model."""
        return self.fixed | (derived_head_dim(fields) if self.derives_head_dim else {})

    def context_limit(self, fields: Fields) -> tuple[int, str] | None:
        """Return the length past which llama.cpp computes something else than the model, and the reason."""
        window = fields.get("sliding_window") if self.ignores_window else None
        return (window, "llama.cpp ignores this family's sliding window") if window else None

    def layouts(self, fields: Fields) -> dict[str, Layout]:
        """Return the tensors that are stored differently, by their GGUF names without the block."""
        return {}

    def rope(self, fields: Fields) -> Fields:
        """Return the RoPE options of the layers with full attention."""
        options: Fields = fields["rope_parameters"]
        return options

    def to_metadata(self, fields: Fields) -> Metadata:
        metadata = {key: kind(fields[name]) for key, (name, kind) in self.keys.items() if fields[name] is not None}
        rope = self.rope(fields)
        metadata["rope.freq_base"] = float(rope["rope_theta"])
        if rope["rope_type"] in ("linear", "yarn"):
            metadata["rope.scaling.type"] = rope["rope_type"]
            metadata["rope.scaling.factor"] = float(rope["factor"])
        if "original_max_position_embeddings" in rope and rope["rope_type"] in ("yarn", "longrope"):
            metadata["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
        return metadata

    def extra_tensors(self, fields: Fields) -> dict[str, Tensor]:
        """Return the tensors that hold a part of the config."""
        return {}

    def to_fields(self, metadata: Metadata, tensors: Weights) -> Fields:
        """Return the config of a file. Raise `KeyError` if it lacks a key that llama.cpp needs too."""
        heads = metadata["attention.head_count"]
        head_dim = metadata.get("attention.key_length", metadata["embedding_length"] // heads)
        defaults = {"attention.head_count_kv": heads, "attention.key_length": head_dim}
        values = defaults | {"attention.value_length": head_dim} | metadata
        fields = {name: _single_value(values[key]) for key, (name, _) in self.keys.items()}

        rope = {"rope_type": "default", "rope_theta": metadata.get("rope.freq_base", 10_000.0)}
        scaling = metadata.get("rope.scaling.type", "linear")
        factor = metadata.get("rope.scaling.factor") or metadata.get("rope.scale_linear") or 1
        if scaling in ("linear", "yarn") and factor != 1:
            rope |= {"rope_type": scaling, "factor": factor}
        if rope["rope_type"] == "yarn":
            original = metadata.get("rope.scaling.original_context_length", metadata["context_length"])
            rope["original_max_position_embeddings"] = original
        is_tied = "output.weight" not in tensors
        return fields | {"model_type": self.model_type, "rope_parameters": rope, "tie_word_embeddings": is_tied}

    def is_unused(self, gguf_name: str, fields: Fields) -> bool:
        """Return whether a file's tensor has no place among the model's weights."""
        return gguf_name in self.extra_tensors(fields)

    def unsupported_option(self, fields: Fields) -> str | None:
        """Return the first option of the model that llama.cpp cannot compute, such as `attention_bias=True`."""
        for name, value in self.required(fields).items():
            if name in fields and (fields[name] or None) != (value or None):
                return f"{name}={fields[name]}"
        rope = self.rope(fields)
        if rope["rope_type"] not in self.rope_types:
            return f"the RoPE scaling {rope['rope_type']}"
        allowed = (*ROPE_BASICS, *self.rope_types[rope["rope_type"]].split())
        for name, value in rope.items():
            if name not in allowed and value not in (None, ROPE_DEFAULTS.get(name)):
                return f"the RoPE option {name}={value}"
        return None

    def gguf_names(self, name: str) -> list[str]:
        """Return the GGUF names of one of the model's tensors. There are none if llama.cpp has no place for it."""
        name = EXPERT.sub(".experts.", name)
        block = re.fullmatch(r"model\.layers\.(\d+)\.(.+)", name)
        if block and block[2] in self.names:
            return [f"blk.{block[1]}.{part}" for part in self.names[block[2]].split()]
        in_first_block = f"model.layers.0.{block[2]}" if block else name
        found = _name_map(self.architecture).get_name(in_first_block, try_suffixes=(".weight", ".bias"))
        return [found.replace("blk.0.", f"blk.{block[1]}.") if block else found] if found else []


@cache
def _name_map(architecture: str) -> Any:
    """Return the table by which llama.cpp's converter names the tensors of a model with one block."""
    import gguf  # Training asks this folder whether a model can be exported, and must run without the package.

    (number,) = (number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    return gguf.get_tensor_name_map(number, 1)


def _single_value(value: Any) -> Any:
    """Return the value of a key that lists the same one for every layer. Any other is returned as it is."""
    return value[0] if isinstance(value, list) and len(set(value)) == 1 else value


def layout_of(gguf_name: str, layouts: dict[str, Layout]) -> Layout:
    return layouts.get(re.sub(r"^blk\.\d+\.", "", gguf_name), UNCHANGED)


def derived_head_dim(fields: Fields) -> Fields:
    return {"head_dim": fields["hidden_size"] // fields["num_attention_heads"]}


def full_attention_period(layer_types: list[str]) -> int:
    """Return n, if every n-th layer has full attention. llama.cpp knows no other pattern in most families."""
    return [*layer_types, "full_attention"].index("full_attention") + 1


def periodic_layers(count: int, period: int, other_type: str) -> list[str]:
    return [other_type if number % period else "full_attention" for number in range(1, count + 1)]
