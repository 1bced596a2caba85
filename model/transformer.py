"""The decoder-only transformer. Modules have transformers' names, so its weights are a stock Qwen or Llama's."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..device.attention import Attend, causal_attention
from ..device.kernels import compute_dtype
from .config import ModelConfig
from .experts import Experts
from .norm import RMSNorm
from .rope import Rope, Rotation, rotate
from .swiglu import swiglu


class Attention(nn.Module):
    """Grouped-query attention (Ainslie et al. 2023), with queries and keys normalised per head in Qwen3."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width, self.head_dim = config.hidden_size, config.head_dim
        self.q_proj = nn.Linear(width, config.num_attention_heads * self.head_dim, bias=config.qkv_bias)
        self.k_proj = nn.Linear(width, config.num_key_value_heads * self.head_dim, bias=config.qkv_bias)
        self.v_proj = nn.Linear(width, config.num_key_value_heads * self.head_dim, bias=config.qkv_bias)
        self.o_proj = nn.Linear(config.num_attention_heads * self.head_dim, width, bias=False)
        self.q_norm = RMSNorm(self.head_dim, config.rms_norm_eps) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(self.head_dim, config.rms_norm_eps) if config.qk_norm else nn.Identity()

    def forward(self, x: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        heads = (*x.shape[:2], -1, self.head_dim)
        query = rotate(self.q_norm(self.q_proj(x).view(heads)), rotation)
        key = rotate(self.k_norm(self.k_proj(x).view(heads)), rotation)
        value = self.v_proj(x).view(heads)
        mixed = attend(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2))
        return cast(Tensor, self.o_proj(mixed.transpose(1, 2).flatten(2)))


class FeedForward(nn.Module):
    """SwiGLU (Shazeer 2020)."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        """The output, and None where `Experts` returns its routing."""
        return self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x))), None


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = Experts(config) if config.num_experts else FeedForward(config)

    def forward(self, x: Tensor, rotation: Rotation, attend: Attend) -> tuple[Tensor, Tensor | None]:
        x = x + self.self_attn(self.input_layernorm(x), rotation, attend)
        update, routing = self.mlp(self.post_attention_layernorm(x))
        return x + update, routing


class Output(NamedTuple):
    hidden: Tensor  # [rows, length, width]
    routing: Tensor | None  # [layers, rows, length, experts]


class Transformer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding.from_pretrained(torch.empty(config.vocab_size, config.hidden_size), False)
        self.rope = Rope(config)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        untied = config.task == "text" and not config.tie_word_embeddings
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False) if untied else None
        self.score = score_head(config)
        self.recompute = False  # Activation checkpointing: keep only each block's input, and run it again backward.

    @property
    def dtype(self) -> torch.dtype:
        """That of the stream between the blocks. Under LoRA, the frozen matrices may be stored in a narrower one."""
        return self.norm.weight.dtype

    @property
    def head(self) -> Tensor:
        """[vocabulary, width]. Applying it is left to the caller, who rarely needs logits at every position."""
        return (self.lm_head or self.embed_tokens).weight

    def forward(
        self, ids: Tensor, attend: Attend | Sequence[Attend] = causal_attention, positions: Tensor | None = None
    ) -> Output:
        """`ids` is [rows, length]. `attend` decides who sees whom; a KV cache passes one for each layer."""
        if positions is None:
            positions = torch.arange(ids.size(1), device=ids.device).unsqueeze(0)
        x = self.embed_tokens(ids).to(self.dtype)
        rotation = self.rope(positions, compute_dtype(x))
        routings = []
        for index, block in enumerate(self.layers):
            arguments = (x, rotation, attend if callable(attend) else attend[index])
            if self.recompute and torch.is_grad_enabled():
                x, routing = checkpoint(block, *arguments, use_reentrant=False)
            else:
                x, routing = block(*arguments)
            routings.append(routing)
        return Output(self.norm(x), torch.stack(routings) if self.config.num_experts else None)

    def logits(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden.to(self.head.dtype), self.head).float()

    def scores(self, hidden: Tensor) -> Tensor:
        """A reward, or the log-odds that a step is right. Half precision would round close scores together."""
        assert self.score
        with torch.amp.autocast(hidden.device.type, enabled=False):
            logits = F.linear(hidden.float(), *(weight.float() for weight in self.score.parameters()))
        return logits[..., 0] if self.config.task == "reward" else logits[..., 1] - logits[..., 0]


def score_head(config: ModelConfig) -> nn.Linear | None:
    """In the shapes of transformers' sequence and token classifiers."""
    per_step = config.task == "steps"
    return None if config.task == "text" else nn.Linear(config.hidden_size, 2 if per_step else 1, bias=per_step)


def new_model(config: ModelConfig, seed: int) -> Transformer:
    """A model ready to be trained from scratch. It is drawn on the CPU, so a seed means the same on every device."""
    model = Transformer(config)
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            nn.init.constant_(weight, 0 if name.endswith("bias") else 1)
        elif "embed_tokens" in name or "lm_head" in name:
            # The first updates move every row of a tied table the same way. Rows that start small end up alike.
            nn.init.normal_(weight, std=min(0.08, 1.28 / math.sqrt(config.hidden_size)), generator=generator)
        elif name.startswith("score"):
            nn.init.zeros_(weight)
        elif "router" in name:
            nn.init.normal_(weight, std=0.01, generator=generator)
        else:
            nn.init.normal_(weight, std=0.5 / math.sqrt(weight.size(-1)), generator=generator)
    return model
