"""The architecture and sizes of a model that transformers runs."""

import copy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..config import ModelConfig, Task

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

TEXT_MODEL_OF = "text_model_of"  # This key of config.json names the multimodal family that a model was taken from.


@dataclass(frozen=True)
class HfConfig:
    """The fields of a text model's config.json, with what Kindling reads from them and from the model's shapes."""

    fields: dict[str, Any] = field(repr=False, hash=False)
    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    max_position_embeddings: int
    tie_word_embeddings: bool
    # These sizes serve only estimates, since they may differ from layer to layer.
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    intermediate_size: int
    num_experts: int
    num_experts_per_tok: int

    block_parameters: int
    expert_parameters: int  # The part of `block_parameters` that is in stacked experts.
    other_parameters: int  # Those outside the blocks, without the head.
    adapter_width: int  # The sum of the input and output widths of every matrix that LoRA can adapt.
    peft_prefix: str  # Where the decoder is in the model that transformers makes of the checkpoint.
    stores_transposed: bool  # GPT-2 stores its matrices as [inputs, outputs].
    task: Task = "text"

    @property
    def model_type(self) -> str:
        return str(self.fields["model_type"])

    @property
    def text_model_of(self) -> str | None:
        """The multimodal family whose text model this is, or None."""
        return self.fields.get(TEXT_MODEL_OF)

    @property
    def short_rope_limit(self) -> int | None:
        """With LongRoPE, the length past which a whole sequence is rotated by other frequencies."""
        rope = self.fields.get("rope_parameters") or {}
        return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None

    def transformers_config(self) -> "PreTrainedConfig":
        return parse_config(self.fields)

    def parameters(self, active: bool = False) -> int:
        """Return the number of parameters, or with `active` the number that one token uses."""
        has_own_head = self.task == "text" and not self.tie_word_embeddings
        total = self.other_parameters + self.block_parameters + has_own_head * self.vocab_size * self.hidden_size
        if active and self.num_experts:
            total -= self.expert_parameters * (self.num_experts - self.num_experts_per_tok) // self.num_experts
        return total

    def __str__(self) -> str:
        family = f"the text model of {self.text_model_of}" if self.text_model_of else self.model_type
        experts = f", {self.num_experts_per_tok} of {self.num_experts} experts" if self.num_experts else ""
        return (
            f"{self.parameters() / 1e6:.1f}M parameters ({family}, width {self.hidden_size}, "
            f"{self.num_hidden_layers} layers{experts}, vocabulary {self.vocab_size:,})"
        )


Config = ModelConfig | HfConfig


def parse_config(fields: dict[str, Any]) -> "PreTrainedConfig":
    """Return transformers' own config for the contents of a config.json. It never looks for remote code."""
    from transformers import CONFIG_MAPPING

    config_class = CONFIG_MAPPING[fields["model_type"]]
    return config_class.from_dict(config_class._decode_special_floats(copy.deepcopy(fields)))
