"""The config of a model that transformers runs."""

from dataclasses import dataclass, field
from typing import Any

from transformers.models.auto import modeling_auto as auto

from ..config import HEAD_SUFFIXES, ID2LABEL, Config, Shapes, Structure, Task
from ..weights import Weights, stored_tensors
from .modules import CausalLM, build_causal_lm, parse_config
from .weights import from_checkpoint, to_checkpoint

TEXT_MODEL_OF = "text_model_of"  # This key of config.json names the multimodal family that a model was taken from.
CAUSAL_LMS = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
CLASSES: dict[Task, Any] = {
    "text": CAUSAL_LMS,
    "reward": auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "steps": auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
}


@dataclass(frozen=True, kw_only=True)
class HfConfig(Config):
    """The sizes of heads and experts serve only estimates here, since they may differ from layer to layer."""

    fields: dict[str, Any] = field(repr=False, hash=False)  # Those of the text model's config.json.
    measured_structure: Structure = field(repr=False, hash=False)

    @property
    def structure(self) -> Structure:
        return self.measured_structure

    @property
    def text_model_of(self) -> str | None:
        return self.fields.get(TEXT_MODEL_OF)

    @property
    def has_stock_class(self) -> bool:
        return self.model_type in CLASSES[self.task]

    @property
    def short_rope_limit(self) -> int | None:
        """With LongRoPE, the length past which a whole sequence is rotated by other frequencies."""
        rope = self.fields.get("rope_parameters") or {}
        return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None

    def causal_lm(self) -> CausalLM:
        return build_causal_lm(parse_config(self.fields))

    def shapes(self) -> Shapes:
        causal_lm = self.causal_lm()
        return {causal_lm.common_name(name): tuple(tensor.shape) for name, tensor in stored_tensors(causal_lm.module)}

    def to_json(self, with_defaults: bool = False) -> dict[str, Any]:
        if with_defaults:
            return parse_config(self.fields).to_dict()
        own_name = CAUSAL_LMS[self.model_type].removesuffix("ForCausalLM") + HEAD_SUFFIXES[self.task]
        fields = self.fields | {"architectures": [CLASSES[self.task].get(self.model_type, own_name)]}
        return fields if self.task == "text" else fields | {"id2label": ID2LABEL[self.task]}

    def from_checkpoint(self, stored: Weights, source: object) -> Weights:
        return from_checkpoint(self.causal_lm(), self, stored, source)

    def to_checkpoint(self, weights: Weights) -> Weights:
        return to_checkpoint(self.causal_lm(), self, weights)
