"""The model's equations once more, with no kernel, cache or hand-written gradient, to check the fast paths by."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..model.config import ModelConfig


def plain_logits(config: ModelConfig, weights: Mapping[str, Tensor], ids: Tensor) -> Tensor:
    """For one sequence [length] of a Qwen3 or Qwen3-MoE with a tied head. `weights` is its state dict."""
    half, repeats = config.head_dim // 2, config.num_attention_heads // config.num_key_value_heads
    angles = torch.arange(len(ids))[:, None] / config.rope_theta ** (torch.arange(half) / half)
    future = torch.ones(len(ids), len(ids), dtype=torch.bool).triu(1)

    def norm(x: Tensor, name: str) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + config.rms_norm_eps) * weights[f"{name}.weight"]

    def rotate(x: Tensor) -> Tensor:
        a, b = x[..., :half], x[..., half:]
        return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], dim=-1)

    def attention(x: Tensor, name: str) -> Tensor:
        q, k, v = ((x @ weights[f"{name}.{n}_proj.weight"].T).view(len(x), -1, 2 * half).transpose(0, 1) for n in "qkv")
        q, k = rotate(norm(q, f"{name}.q_norm")), rotate(norm(k, f"{name}.k_norm"))
        scores = q @ k.repeat_interleave(repeats, 0).mT / config.head_dim**0.5
        mixed: Tensor = scores.masked_fill(future, -torch.inf).softmax(-1) @ v.repeat_interleave(repeats, 0)
        return mixed.transpose(0, 1).flatten(1) @ weights[f"{name}.o_proj.weight"].T

    def feed_forward(x: Tensor, name: str) -> Tensor:
        suffix = "" if config.num_experts else ".weight"
        gate, up, down = (weights[f"{name}.{n}_proj{suffix}"].mT for n in ("gate", "up", "down"))
        output = (x @ gate * (x @ gate).sigmoid() * (x @ up)) @ down
        if not config.num_experts:
            return output
        chances = (x @ weights[f"{name}.router"].T).softmax(-1)
        gates = chances * (chances >= chances.topk(config.num_experts_per_tok).values[:, -1:])
        return (output * (gates / gates.sum(-1, keepdim=True)).T[..., None]).sum(0)

    x = weights["embed_tokens.weight"][ids]
    for layer in (f"layers.{number}" for number in range(config.num_hidden_layers)):
        x = x + attention(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn")
        x = x + feed_forward(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
    return norm(x, "norm") @ weights["embed_tokens.weight"].T
