"""A model's architecture and sizes. The fields have the names that they have in transformers' config.json."""

from dataclasses import dataclass
from typing import Literal

from ..device.errors import UserError

Family = Literal["qwen3", "qwen3_moe", "qwen2", "llama"]
# What the model's head predicts: the next token, one score for a reply, or a score for each reasoning step.
Task = Literal["text", "reward", "steps"]
TASK_NAMES = {"text": "a language model", "reward": "a reward model", "steps": "a process reward model"}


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


@dataclass(frozen=True)
class ModelConfig:
    """Everything needed to build a `Transformer`. Sizes that do not fit together raise `UserError`."""

    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    intermediate_size: int  # In a mixture of experts, this is the size of one expert.
    model_type: Family = "qwen3"
    num_experts: int = 0
    num_experts_per_tok: int = 0
    norm_topk_prob: bool = True
    max_position_embeddings: int = 2048
    rope_theta: float = 10_000.0
    rope_scaling: Yarn | Llama3Scaling | None = None
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = True
    task: Task = "text"  # In config.json, the `architectures` field gives this.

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

    def parameters(self, active: bool = False) -> int:
        """Return the number of parameters, or with `active` the number that one token uses."""
        embedding = self.vocab_size * self.hidden_size
        lm_head = embedding if self.task == "text" and not self.tie_word_embeddings else 0
        norm = self.hidden_size
        return embedding + self.num_hidden_layers * self._block_size(active) + norm + lm_head

    @property
    def block_parameters(self) -> int:
        return self.num_hidden_layers * self._block_size(active=False)

    @property
    def adapter_width(self) -> int:
        """The sum of the input and output widths of the blocks' matrices."""
        heads = 2 * self.head_dim * (self.num_attention_heads + self.num_key_value_heads)
        return self.num_hidden_layers * (7 * self.hidden_size + heads + 3 * self.intermediate_size)

    def _block_size(self, active: bool) -> int:
        q_size = self.num_attention_heads * self.head_dim
        kv_size = self.num_key_value_heads * self.head_dim
        attention = 2 * self.hidden_size * (q_size + kv_size)
        if self.qkv_bias:
            attention += q_size + 2 * kv_size
        if self.qk_norm:
            attention += 2 * self.head_dim

        experts = self.num_experts_per_tok if active else self.num_experts
        mlp = 3 * self.hidden_size * self.intermediate_size * (experts or 1)
        router = self.hidden_size * self.num_experts
        norm = self.hidden_size
        return attention + mlp + router + 2 * norm

    def __str__(self) -> str:
        experts = f", {self.num_experts_per_tok} of {self.num_experts} experts" if self.num_experts else ""
        return (
            f"{self.parameters() / 1e6:.1f}M parameters ({self.model_type}, width {self.hidden_size}, "
            f"{self.num_hidden_layers} layers{experts}, vocabulary {self.vocab_size:,})"
        )
