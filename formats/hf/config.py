"""The config of a model that transformers runs, and the reasons for which a checkpoint cannot be used."""

import copy
import json
from dataclasses import dataclass, field
from typing import Any

import transformers
from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto import modeling_auto as auto

from ...base.errors import UserError
from ..config import HEAD_SUFFIXES, ID2LABEL, Config, Shapes, Structure, Task, task_of
from ..weights import Weights, stored_tensors
from .modules import CausalLM, build_causal_lm, count_parameters, is_stacked_experts, parse_config
from .weights import from_checkpoint, to_checkpoint

DEFAULT_CONTEXT = 4096  # For a model without position embeddings, whose config states no limit.
# Each of these keys can name code on the Hub for transformers to download and run.
CODE_KEYS = ("auto_map", "custom_pipelines", "attn_implementation", "experts_implementation")
CHOOSE_ANOTHER = "Choose a causal language model, such as ibm-granite/granite-4.0-350m."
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


def hf_config_from_json(fields: dict[str, Any]) -> HfConfig:
    """Build the config of a causal language model, or of the text model in a multimodal checkpoint."""
    family = _known_family(fields)
    try:
        whole = parse_config(_without_code(fields))
        text = _text_config(whole, fields)
        causal_lm = build_causal_lm(copy.deepcopy(text))
    except UserError:
        raise
    except Exception as error:  # noqa: BLE001  A family's own checks raise all kinds of errors.
        reason = " ".join(str(error).split())[:300]
        raise UserError(f"transformers cannot build this {family} model: {type(error).__name__}: {reason}") from None
    # AutoModelForCausalLM gives some multimodal families whole, and only the text model of others.
    is_wrapped = text is not whole and CAUSAL_LMS.get(family) != type(causal_lm.module).__name__
    return _describe(text, causal_lm, task_of(fields), "model.language_model" if is_wrapped else causal_lm.decoder_name)


def _known_family(fields: dict[str, Any]) -> str:
    family = fields.get("model_type")
    if not isinstance(family, str):
        raise UserError("model_type is missing. Give a folder that transformers saved.")
    if family in CONFIG_MAPPING:
        return family
    if "auto_map" in fields:
        raise UserError(
            f"model_type {family!r} needs the repository's own code (trust_remote_code), which Kindling never runs. "
            "Look for a version of the model that transformers supports itself."
        )
    raise UserError(
        f"model_type {family!r} is not in transformers {transformers.__version__}, so the family may be newer than "
        "that. Upgrade with: pip install --upgrade transformers"
    )


def _without_code(value: Any) -> Any:
    """Return config.json's contents without the keys that can name remote code."""
    if not isinstance(value, dict):
        return value
    return {key: _without_code(item) for key, item in value.items() if not str(key).strip("_").startswith(CODE_KEYS)}


def _text_config(whole: PreTrainedConfig, fields: dict[str, Any]) -> PreTrainedConfig:
    """Return the config of the causal language model that the checkpoint is or holds."""
    family = whole.model_type
    if whole.is_encoder_decoder:
        raise UserError(f"{family} is an encoder-decoder, and Kindling runs only decoders. {CHOOSE_ANOTHER}")
    if family in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(whole, "is_decoder", False):
        raise UserError(f"{family} is an encoder, which reads text and cannot write it. {CHOOSE_ANOTHER}")
    text = whole.get_text_config(decoder=True)
    if text.model_type not in CAUSAL_LMS:
        raise UserError(f"{family} has no causal language model in transformers. {CHOOSE_ANOTHER}")
    if text is not whole:
        setattr(text, TEXT_MODEL_OF, family)
        if "tie_word_embeddings" in fields:
            text.tie_word_embeddings = fields["tie_word_embeddings"]
    return text


def _describe(config: PreTrainedConfig, causal_lm: CausalLM, task: Task, peft_prefix: str) -> HfConfig:
    def size(*names: str) -> int:
        """Return the first of these fields that is a positive number, or 0. Families spell them differently."""
        values = (vars(config).get(config.attribute_map.get(name, name)) for name in names)
        return next((value for value in values if isinstance(value, int) and value > 0), 0)

    blocks = causal_lm.blocks
    head = causal_lm.module.get_output_embeddings().weight
    vocab_size, width = head.shape
    heads = size("num_attention_heads") or 1
    experts = sum(weight.numel() for name, weight in blocks.named_parameters() if is_stacked_experts(name, weight))
    fields = json.loads(config.to_json_string())
    for key in ("architectures", "id2label", "label2id", "dtype", "transformers_version"):
        fields.pop(key, None)
    structure = Structure(
        {name: tuple(causal_lm.decoder.get_parameter(f"{name}.weight").shape) for name in causal_lm.linear_layers},
        block_parameters=count_parameters(blocks),
        expert_parameters=experts,
        other_parameters=count_parameters(causal_lm.decoder) - count_parameters(blocks),
        head_name=causal_lm.common_name(
            next(name for name, each in causal_lm.module.named_parameters() if each is head)
        ),
        peft_prefix=peft_prefix,
        has_distinct_names=False,  # A vision encoder, for one, may have the same.
        stores_transposed=bool(causal_lm.transposed),
    )
    return HfConfig(
        fields=fields,
        measured_structure=structure,
        model_type=fields["model_type"],
        vocab_size=vocab_size,
        hidden_size=width,
        num_hidden_layers=len(list(blocks.children())),
        max_position_embeddings=size("max_position_embeddings", "max_seq_len") or DEFAULT_CONTEXT,
        tie_word_embeddings=any(head is weight for weight in causal_lm.decoder.parameters()),
        num_attention_heads=heads,
        num_key_value_heads=size("num_key_value_heads") or heads,
        head_dim=size("head_dim") or width // heads,
        intermediate_size=size("moe_intermediate_size" if experts else "", "intermediate_size") or 4 * width,
        num_experts=size("num_experts", "num_local_experts", "n_routed_experts") if experts else 0,
        num_experts_per_tok=size("num_experts_per_tok", "top_k_experts") if experts else 0,
        task=task,
    )
