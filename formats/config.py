"""A model's architecture and sizes, and the tensors that follow from them. Fields have config.json's names."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor

from ..base.errors import UserError
from .weights import EMBEDDING, LM_HEAD, LazyWeights, Weights, check_tensors

# What the model's head predicts: the next token, one score for a reply, or a score for each reasoning step.
Task = Literal["text", "reward", "steps"]
TASK_NAMES = {"text": "a language model", "reward": "a reward model", "steps": "a process reward model"}
HEAD_SUFFIXES: dict[Task, str] = {
    "text": "ForCausalLM",
    "reward": "ForSequenceClassification",
    "steps": "ForTokenClassification",
}
ID2LABEL = {"reward": {"0": "reward"}, "steps": {"0": "wrong", "1": "right"}}
ARCHITECTURES = {"qwen3": "Qwen3", "qwen3_moe": "Qwen3Moe", "qwen2": "Qwen2", "llama": "Llama"}

Shapes = Mapping[str, tuple[int, ...]]


def task_of(fields: dict[str, Any]) -> Task:
    """Return the task that config.json's `architectures` names. One that names none is for text generation."""
    name = " ".join(map(str, fields.get("architectures") or ()))
    return next((task for task, suffix in HEAD_SUFFIXES.items() if name.endswith(suffix)), "text")


@dataclass(frozen=True)
class Config(ABC):
    """What Kindling may ask about any model without its weights. `config_json.py` chooses the subclass."""

    can_extend_context: ClassVar[bool] = False  # Whether it can be trained on rows longer than its context.
    reports_routing: ClassVar[bool] = False  # Whether a mixture of experts gives what a load-balancing loss needs.
    has_memory_formula: ClassVar[bool] = False  # Whether its activations' size follows from the sizes below.

    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    intermediate_size: int  # In a mixture of experts, this is the size of one expert.
    model_type: str = "qwen3"
    num_experts: int = 0
    num_experts_per_tok: int = 0
    max_position_embeddings: int = 2048
    tie_word_embeddings: bool = True
    task: Task = "text"  # In config.json, the `architectures` field gives this.

    @property
    @abstractmethod
    def structure(self) -> "Structure":
        """The model's parts, and how large they are."""

    @abstractmethod
    def shapes(self) -> Shapes:
        """Return the shape of each of the model's tensors, in the network's order."""

    @abstractmethod
    def to_json(self, with_defaults: bool = False) -> dict[str, Any]:
        """Return the fields of config.json."""

    @abstractmethod
    def from_checkpoint(self, stored: Weights, source: object) -> Weights:
        """Return the tensors that the model needs, in its order. Raise `UserError` if `stored` does not match."""

    def to_checkpoint(self, weights: Weights) -> Weights:
        """Undo `from_checkpoint`."""
        return weights

    def with_yarn(self, yarn: "Yarn") -> Self:
        """Return the config with its context stretched by YaRN."""
        raise UserError(f"--inference_rope_scaling is not supported for {self.model_type}. Leave it out.")

    @property
    def text_model_of(self) -> str | None:
        """The multimodal family whose text model this is, or None."""
        return None

    @property
    def has_stock_class(self) -> bool:
        """Whether transformers can load this model. It has no classifier class for some families."""
        return True

    def zero_score_head(self) -> dict[str, Tensor]:
        """Return a classifier's head as zeros, which score all inputs alike. A language model has none."""
        if self.task == "steps":
            return {"score.weight": torch.zeros(2, self.hidden_size), "score.bias": torch.zeros(2)}
        return {"score.weight": torch.zeros(1, self.hidden_size)} if self.task == "reward" else {}

    def parameters(self, active: bool = False) -> int:
        """Return the number of parameters, or with `active` the number that one token uses."""
        parts = self.structure
        has_own_head = self.task == "text" and not self.tie_word_embeddings
        total = parts.other_parameters + parts.block_parameters + has_own_head * self.vocab_size * self.hidden_size
        if active and self.num_experts:
            total -= parts.expert_parameters * (self.num_experts - self.num_experts_per_tok) // self.num_experts
        return total

    def __str__(self) -> str:
        family = f"the text model of {self.text_model_of}" if self.text_model_of else self.model_type
        experts = f", {self.num_experts_per_tok} of {self.num_experts} experts" if self.num_experts else ""
        return (
            f"{self.parameters() / 1e6:.1f}M parameters ({family}, width {self.hidden_size}, "
            f"{self.num_hidden_layers} layers{experts}, vocabulary {self.vocab_size:,})"
        )


@dataclass(frozen=True)
class Structure:
    linear_layers: Shapes  # Those that LoRA can adapt, as (outputs, inputs) by names such as layers.0.mlp.up_proj.
    block_parameters: int
    expert_parameters: int  # The part of `block_parameters` that is in experts.
    other_parameters: int  # Those outside the blocks, without the head.
    head_name: str  # The name of a language model's output matrix. A tied one is the embedding.
    peft_prefix: str = "model"  # Where the decoder is in the model that transformers makes of the checkpoint.
    has_distinct_names: bool = True  # Whether a name such as q_proj is known to match only layers of the blocks.
    stores_transposed: bool = False  # GPT-2 stores its matrices as [inputs, outputs].


@dataclass(frozen=True)
class Yarn:
    """YaRN (Peng et al. 2023) divides the low RoPE frequencies by `factor`, and leaves the high ones unchanged."""

    factor: float
    original_max_position_embeddings: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float | None = None  # None means the paper's 0.1 ln(factor) + 1.


@dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3.1's RoPE scaling works like YaRN, with a ramp that is linear in the number of rotations."""

    factor: float
    original_max_position_embeddings: int
    low_freq_factor: float
    high_freq_factor: float

    def ramp(self, frequencies: Tensor) -> Tensor:
        """Return how far each frequency is stretched, from 0 to 1."""
        turns = self.original_max_position_embeddings * frequencies / (2 * math.pi)
        return ((self.high_freq_factor - turns) / (self.high_freq_factor - self.low_freq_factor)).clamp(0, 1)


ROPE_TYPES: dict[str, type[Yarn | Llama3Scaling]] = {"yarn": Yarn, "llama3": Llama3Scaling}


@dataclass(frozen=True)
class ModelConfig(Config):
    """The config of Kindling's own `Transformer`. Sizes that do not fit together raise `UserError`."""

    can_extend_context = reports_routing = has_memory_formula = True

    norm_topk_prob: bool = True
    rope_theta: float = 10_000.0
    rope_scaling: Yarn | Llama3Scaling | None = None
    rms_norm_eps: float = 1e-6

    def __post_init__(self) -> None:
        sizes = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
        for name in (*sizes, "head_dim", "intermediate_size", "max_position_embeddings"):
            if not isinstance(getattr(self, name), int) or getattr(self, name) < 1:
                raise UserError(f"{name} must be a positive integer, not {getattr(self, name)!r}.")
        if self.num_attention_heads % self.num_key_value_heads:
            raise UserError(
                f"{self.num_attention_heads} attention heads cannot share {self.num_key_value_heads} key-value heads "
                "evenly. Choose a num_key_value_heads that divides num_attention_heads."
            )
        if self.head_dim % 2:
            raise UserError(f"head_dim is {self.head_dim}, but RoPE rotates pairs of values. Choose an even head_dim.")
        if (self.model_type == "qwen3_moe") != (0 < self.num_experts_per_tok <= self.num_experts):
            raise UserError(f"Cannot route each token to {self.num_experts_per_tok} of {self.num_experts} experts.")

    @property
    def qk_norm(self) -> bool:
        return self.model_type in ("qwen3", "qwen3_moe")

    @property
    def qkv_bias(self) -> bool:
        return self.model_type == "qwen2"

    @property
    def structure(self) -> Structure:
        block, layers = self._block_shapes(), self.num_hidden_layers
        matrices = [name.removesuffix(".weight") for name in block if name.endswith("_proj.weight")]
        linear = [name for name in matrices if "experts" not in name]
        return Structure(
            {f"layers.{index}.{name}": block[f"{name}.weight"] for index in range(layers) for name in linear},
            block_parameters=layers * sum(map(math.prod, block.values())),
            expert_parameters=layers * self.num_experts * 3 * self.hidden_size * self.intermediate_size,
            other_parameters=(self.vocab_size + 1) * self.hidden_size,
            head_name=EMBEDDING if self.tie_word_embeddings else LM_HEAD,
        )

    def shapes(self) -> Shapes:
        block = self._block_shapes()
        shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (self.vocab_size, self.hidden_size)}
        for index in range(self.num_hidden_layers):
            shapes |= {f"model.layers.{index}.{name}": shape for name, shape in block.items()}
        shapes["model.norm.weight"] = (self.hidden_size,)
        if self.task == "text" and not self.tie_word_embeddings:
            shapes[LM_HEAD] = shapes[EMBEDDING]
        return shapes | {name: tuple(zeros.shape) for name, zeros in self.zero_score_head().items()}

    def _block_shapes(self) -> Shapes:
        width, inner = self.hidden_size, self.intermediate_size
        queries, keys = self.num_attention_heads * self.head_dim, self.num_key_value_heads * self.head_dim
        shapes: dict[str, tuple[int, ...]] = {"input_layernorm.weight": (width,)}
        for name, outputs in (("q_proj", queries), ("k_proj", keys), ("v_proj", keys)):
            shapes[f"self_attn.{name}.weight"] = (outputs, width)
            if self.qkv_bias:
                shapes[f"self_attn.{name}.bias"] = (outputs,)
        shapes["self_attn.o_proj.weight"] = (width, queries)
        if self.qk_norm:
            shapes["self_attn.q_norm.weight"] = shapes["self_attn.k_norm.weight"] = (self.head_dim,)
        shapes["post_attention_layernorm.weight"] = (width,)
        if self.num_experts:
            shapes["mlp.gate.weight"] = (self.num_experts, width)
        owners = [f"mlp.experts.{index}" for index in range(self.num_experts)] or ["mlp"]
        for name, shape in (("gate_proj", (inner, width)), ("up_proj", (inner, width)), ("down_proj", (width, inner))):
            shapes |= {f"{owner}.{name}.weight": shape for owner in owners}
        return shapes

    def from_checkpoint(self, stored: Weights, source: object) -> Weights:
        expected = {name: torch.empty(shape, device="meta") for name, shape in self.shapes().items()}
        # Older checkpoints also store RoPE's frequencies, which follow from the config.
        stored_names = {name: name for name in stored if not name.endswith("rotary_emb.inv_freq")}
        # Tied weights may be stored as the embedding, as the head, or as both.
        if self.tie_word_embeddings and LM_HEAD in stored_names:
            del stored_names[LM_HEAD]
            if EMBEDDING not in stored_names:
                stored_names[EMBEDDING] = LM_HEAD
            elif not torch.equal(stored[EMBEDDING], stored[LM_HEAD]):
                raise UserError(f"{source}: tie_word_embeddings is set, but {LM_HEAD} differs from the embedding.")

        def get_tensor(name: str) -> Tensor:
            return stored[stored_names[name]]

        check_tensors(expected, LazyWeights(stored_names, get_tensor), source, "its config")
        return LazyWeights(expected, get_tensor)

    def with_yarn(self, yarn: Yarn) -> Self:
        if self.rope_scaling:
            raise UserError("This model already uses RoPE scaling. Leave --inference_rope_scaling out.")
        context = int(yarn.factor * yarn.original_max_position_embeddings)
        return replace(self, rope_scaling=yarn, max_position_embeddings=context)

    def to_json(self, with_defaults: bool = False) -> dict[str, Any]:
        """RoPE and the experts are given for both transformers 4 and 5, since mlx-lm reads only the older form."""
        architecture = ARCHITECTURES[self.model_type] + HEAD_SUFFIXES[self.task]
        fields = {"architectures": [architecture], "hidden_act": "silu", **asdict(self)}
        del fields["task"]
        if self.task != "text":
            fields["id2label"] = ID2LABEL[self.task]
        rope: dict[str, Any] = {"rope_type": "default"}
        for rope_type, scaling_class in ROPE_TYPES.items():
            if isinstance(self.rope_scaling, scaling_class):
                rope = {key: value for key, value in vars(self.rope_scaling).items() if value is not None}
                rope["rope_type"] = rope_type
        fields["rope_parameters"] = rope | {"rope_theta": self.rope_theta}
        fields["rope_scaling"] = fields["rope_parameters"] if self.rope_scaling else None
        if not self.num_experts:
            return {key: value for key, value in fields.items() if "expert" not in key and key != "norm_topk_prob"}
        return fields | {
            "num_local_experts": self.num_experts,
            "moe_intermediate_size": self.intermediate_size,
            "decoder_sparse_step": 1,
            "mlp_only_layers": [],
        }
