"""The decoder-only transformer. Modules have transformers' names, so its weights load as a Qwen or a Llama.

Training, scoring and decoding all run this one definition. Inside it, a batch is flattened to [tokens, width].
Only attention needs to know where a sequence ends, and the `attend` function carries that information.
A decorator on an equation adds a faster way from `device/kernels/`, which is used only if it gives the same result.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..device.kernels.linear import Embedding, Linear, apply_each, project
from ..device.kernels.norm import with_norm_kernels
from ..device.kernels.packed import Attend, attend_in_rows
from ..device.kernels.rope import Rotate
from ..device.kernels.swiglu import with_swiglu_gradient
from ..device.precision import compute_dtype
from ..formats.config import ModelConfig
from ..formats.weights import Weights
from .backbone import Backbone, Output, ParameterKind, score_head
from .experts import Experts
from .kv_cache import CacheShape, KVCache
from .rope import Rope


@with_norm_kernels
def rms_norm(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    """Compute RMSNorm (Zhang and Sennrich 2019) in float32, and return it as `dtype`."""
    x = x.float()
    return (x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + eps) * weight).to(dtype)


@with_swiglu_gradient
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Compute SwiGLU's activation (Shazeer 2020)."""
    return F.silu(gate) * up


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps, compute_dtype(x))  # That is the type of the products that follow.


class Attention(nn.Module):
    """Grouped-query attention (Ainslie et al. 2023). Qwen3 also normalizes each head's query and key."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.head_dim = config.head_dim
        self.q_proj = Linear(width, config.num_attention_heads * self.head_dim, bias=config.qkv_bias)
        self.k_proj = Linear(width, config.num_key_value_heads * self.head_dim, bias=config.qkv_bias)
        self.v_proj = Linear(width, config.num_key_value_heads * self.head_dim, bias=config.qkv_bias)
        self.o_proj = Linear(config.num_attention_heads * self.head_dim, width, bias=False)
        self.q_norm = RMSNorm(self.head_dim, config.rms_norm_eps) if config.qk_norm else None
        self.k_norm = RMSNorm(self.head_dim, config.rms_norm_eps) if config.qk_norm else None

    def forward(self, x: Tensor, rotate: Rotate, attend: Attend) -> Tensor:
        by_head = (x.shape[0], -1, self.head_dim)
        query, key, value = project(x, self.q_proj, self.k_proj, self.v_proj)
        query, key, value = query.reshape(by_head), key.reshape(by_head), value.reshape(by_head)
        if self.q_norm and self.k_norm:
            query = self.q_norm(query)
            key = self.k_norm(key)
        mixed = attend(rotate(query), rotate(key), value)
        return cast(Tensor, self.o_proj(mixed.reshape(x.shape[0], -1)))


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate_proj = Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = Linear(config.intermediate_size, config.hidden_size, bias=False)
        self.activation = swiglu

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        """Return the output, and None where `Experts` returns its router's probabilities."""
        gate, up = apply_each(x, self.gate_proj, self.up_proj)
        return self.down_proj(self.activation(gate, up)), None


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = Experts(config, swiglu) if config.num_experts else FeedForward(config)

    def forward(self, x: Tensor, rotate: Rotate, attend: Attend) -> tuple[Tensor, Tensor | None]:
        x = x + self.self_attn(self.input_layernorm(x), rotate, attend)
        update, routing = self.mlp(self.post_attention_layernorm(x))
        return x + update, routing


class Transformer(Backbone):
    config: ModelConfig
    fused_layers = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = Embedding.from_pretrained(torch.empty(config.vocab_size, config.hidden_size), False)
        self.rope = Rope(config)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        untied = config.task == "text" and not config.tie_word_embeddings
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False) if untied else None
        self.score = score_head(config)
        self.can_capture = not config.num_experts  # Routing to experts reads their counts.

    def forward(
        self, ids: Tensor, attend: Attend | Sequence[Attend] | None = None, positions: Tensor | None = None
    ) -> Output:
        if attend is None:
            attend = partial(attend_in_rows, rows=len(ids))
        if positions is None:
            positions = torch.arange(ids.size(1), device=ids.device)
        x = self.embed_tokens(ids).flatten(0, 1).to(self.dtype)
        rotate = self.rope(positions.expand_as(ids), compute_dtype(x))
        routings = []
        for index, block in enumerate(self.layers):
            block_attend = attend if callable(attend) else attend[index]
            if self.gradient_checkpointing and torch.is_grad_enabled():
                x, routing = checkpoint(block, x, rotate, block_attend, use_reentrant=False)
            else:
                x, routing = block(x, rotate, block_attend)
            routings.append(routing)
        hidden = self.norm(x).unflatten(0, ids.shape)
        return Output(hidden, torch.stack(routings).unflatten(1, ids.shape) if self.config.num_experts else None)

    @property
    def head(self) -> Tensor:
        return (self.lm_head or self.embed_tokens).weight

    @property
    def blocks(self) -> nn.ModuleList:
        return self.layers

    @property
    def dtype(self) -> torch.dtype:
        return self.norm.weight.dtype

    def new_cache(self, device: torch.device, dtype: torch.dtype) -> KVCache:
        shape = CacheShape(self.config.num_key_value_heads, self.config.head_dim)
        return KVCache(self.config.num_hidden_layers, shape, device, dtype)

    def named_weights(self, state: Weights) -> Weights:
        """A checkpoint has the prefix `model.`, and a matrix for each expert."""
        weights: dict[str, Tensor] = {}
        for name, tensor in state.items():
            if tensor.dim() == 3:  # [experts, out_features, in_features]
                layer, _, projection = name.rpartition(".")
                for index, matrix in enumerate(tensor):
                    weights[f"model.{layer}.experts.{index}.{projection}.weight"] = matrix
            elif name.startswith(("lm_head", "score")):
                weights[name] = tensor
            else:
                weights[f"model.{name}".replace("router", "gate.weight")] = tensor
        return weights

    def parameter_kind(self, name: str) -> ParameterKind:
        if "router" in name:
            return "router"
        if name.startswith(("embed_tokens", "lm_head")):
            return "embedding"
        return "matrix" if name.startswith("layers") and self.get_parameter(name).dim() > 1 else "other"


def new_model(config: ModelConfig, seed: int) -> Transformer:
    """Return a model to train from scratch. It is initialized on the CPU, so a seed gives the same on any device."""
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
