"""Find a model's GGUF table, and say what stands in the way of an export. This needs no gguf package."""

from ...text.tokenizer import Tokenizer
from ..config import Config
from .families import Granite, Llama, Ministral3, Mistral, Olmo2, Phi3, Qwen2, Qwen3, Qwen3Moe, SmolLM3
from .family import Family, Fields, derived_head_dim
from .gemma import Gemma3, Gemma4
from .hybrids import ATTENTION_TYPES, GraniteHybrid, GraniteWithoutMamba, Lfm2, Qwen35
from .pre_tokenizers import unsupported_step

FAMILIES = [
    *(Llama(), Mistral(), Ministral3(), Qwen2(), Qwen3(), Qwen3Moe(), Qwen35(), Gemma3(), Gemma4()),
    *(Granite(), GraniteHybrid(), Lfm2(), Olmo2(), Phi3(), SmolLM3()),
]
BY_MODEL_TYPE = {family.model_type: family for family in FAMILIES}
# A file does not tell Mistral from Llama, and computes the same as either. The first family of the list is taken.
BY_ARCHITECTURE = {family.architecture: family for family in reversed(FAMILIES)}


def gguf_obstacle(config: Config, tokenizer: Tokenizer) -> str | None:
    """Return why the model cannot be exported as GGUF, or None if it can."""
    if config.model_type not in BY_MODEL_TYPE:
        return f"Kindling writes no GGUF files of the {config.model_type} family"
    family, fields = family_of(config)
    if option := family.unsupported_option(fields):
        return f"llama.cpp does not support {option} in a {config.model_type} model"
    if step := unsupported_step(tokenizer):
        return f"its tokenizer uses {step}, and Kindling knows no equivalent in llama.cpp"
    return None


def gguf_context(config: Config) -> tuple[int, str | None]:
    """Return the context length of the model's GGUF file, and the reason if that is less than the model's."""
    family, fields = family_of(config)
    limit = family.context_limit(fields)
    return limit if limit and limit[0] < config.max_position_embeddings else (config.max_position_embeddings, None)


def family_of(config: Config) -> tuple[Family, Fields]:
    """Return the model's table, and its config.json with every default filled in."""
    fields = config.to_json(with_defaults=True)
    if not fields.get("head_dim"):
        fields |= derived_head_dim(fields)
    family = BY_MODEL_TYPE[config.model_type]
    if isinstance(family, GraniteHybrid) and set(fields["layer_types"]) <= set(ATTENTION_TYPES):
        return GraniteWithoutMamba(), fields
    return family, fields
