"""The shape of a model. Field names are those of transformers' config.json."""

from dataclasses import dataclass
from typing import Literal

from ..device.errors import UserError

Family = Literal["qwen3", "qwen3_moe", "qwen2", "llama"]
Task = Literal["text", "reward", "steps"]  # What the head gives: the next token, a reply's score, or each step's.
TASK_NAMES = {"text": "a language model", "reward": "a reward model", "steps": "a process reward model"}


@dataclass(frozen=True)
class Yarn:
    """YaRN (Peng et al. 2023): stretch the slow rotations by `factor`, and leave the fast ones as they were trained."""

    factor: float
    original_max_position_embeddings: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    attention_factor: float | None = None  # None means the paper's 0.1 ln(factor) + 1.


@dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3.1's stretch: the same idea as YaRN, with a ramp that is linear in the number of turns."""

    factor: float
    original_max_position_embeddings: int
    low_freq_factor: float
    high_freq_factor: float


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    intermediate_size: int  # Of one expert, in a mixture.
    model_type: Family = "qwen3"
    num_experts: int = 0
    num_experts_per_tok: int = 0
    norm_topk_prob: bool = True
    max_position_embeddings: int = 2048
    rope_theta: float = 10_000.0
    rope_scaling: Yarn | Llama3Scaling | None = None
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = True
    task: Task = "text"  # config.json tells it by the architecture's name.

    def __post_init__(self) -> None:
        sizes = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
        for name in (*sizes, "head_dim", "intermediate_size", "max_position_embeddings"):
            if not isinstance(getattr(self, name), int) or getattr(self, name) < 1:
                raise UserError(f"{name} must be a positive whole number, not {getattr(self, name)!r}.")
        if self.num_attention_heads % self.num_key_value_heads:
            raise UserError(
                f"{self.num_attention_heads} attention heads cannot share {self.num_key_value_heads} key-value heads "
                "evenly. Choose a num_key_value_heads that divides num_attention_heads."
            )
        if self.head_dim % 2:
            raise UserError(f"Heads are {self.head_dim} wide, but RoPE rotates pairs. Choose a shape with even heads.")
        if (self.model_type == "qwen3_moe") != (0 < self.num_experts_per_tok <= self.num_experts):
            raise UserError(f"Cannot route each token to {self.num_experts_per_tok} of {self.num_experts} experts.")

    @property
    def qk_norm(self) -> bool:
        return self.model_type in ("qwen3", "qwen3_moe")

    @property
    def qkv_bias(self) -> bool:
        return self.model_type == "qwen2"

    def parameters(self, active: bool = False) -> int:
        """The number of weights, or with `active` the number that one token passes through."""
        queries, keys = self.num_attention_heads * self.head_dim, self.num_key_value_heads * self.head_dim
        attention = 2 * self.hidden_size * (queries + keys)
        attention += self.qkv_bias * (queries + 2 * keys) + self.qk_norm * 2 * self.head_dim
        experts = (self.num_experts_per_tok if active else self.num_experts) or 1
        feed_forward = self.hidden_size * (3 * self.intermediate_size * experts + self.num_experts)
        tables = 1 if self.tie_word_embeddings or self.task != "text" else 2
        layer = attention + feed_forward + 2 * self.hidden_size
        return self.num_hidden_layers * layer + (tables * self.vocab_size + 1) * self.hidden_size

    def __str__(self) -> str:
        experts = f", {self.num_experts_per_tok} of {self.num_experts} experts" if self.num_experts else ""
        return (
            f"{self.parameters() / 1e6:.1f}M parameters ({self.model_type}, width {self.hidden_size}, "
            f"{self.num_hidden_layers} layers{experts}, vocabulary {self.vocab_size:,})"
        )
