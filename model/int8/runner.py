"""Decode a lone sequence in 8 bits on an x86 CPU, with as few calls as possible.

There, a small model's products take half of a token's time. The rest goes to calling modules and tensor operations,
each on a few hundred numbers. So this is `Transformer.forward` again for exactly one token, in NumPy, whose calls
cost a fraction of torch's. The tests hold the two equal.
"""

import math
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...device.kernels.attention import INFERENCE_ATTENTION
from ...device.kernels.int8 import BlockMatrix, Floats
from ..inference.cache import KVCache
from ..inference.runner import ModelRunner
from ..io.folder import LanguageModel
from ..norm import RMSNorm
from ..transformer import Block, Transformer
from .linear import Int8Linear
from .weight import Int8Weight

Layer = Callable[[Floats], Floats]


def has_single_token_path(model: LanguageModel) -> bool:
    runtime = model.runtime
    is_dense = isinstance(model.transformer, Transformer) and not model.transformer.config.num_experts
    if not (is_dense and model.quantize and runtime.dtype == torch.float32):
        return False
    layers = (module.weight for module in model.transformer.modules() if isinstance(module, Int8Linear))
    return all(isinstance(cast(Int8Weight, weight).matrix, BlockMatrix) for weight in (model.transformer.head, *layers))


class SingleTokenRunner(ModelRunner):
    """Prompts and batches take the usual path, and share the KV cache with this one."""

    _transformer: Transformer
    cache: KVCache

    def __init__(self, model: LanguageModel, float32_logits: bool) -> None:
        super().__init__(model, float32_logits, use_graphs=False)
        self._blocks = [_SingleTokenBlock(cast(Block, block)) for block in self._transformer.blocks]
        self._norm = _norm(self._transformer.norm)
        self._lm_head = cast(BlockMatrix, cast(Int8Weight, self._transformer.head).matrix).times_vector
        config = self._transformer.config
        group = config.num_attention_heads // config.num_key_value_heads
        self._query = torch.empty(1, config.num_key_value_heads, group, config.head_dim)  # Only its shape is used.

    @torch.inference_mode()
    def decode(self, tokens: Sequence[int], positions: Sequence[int]) -> Tensor:
        if len(tokens) > 1 or self.cache.prefix_len:
            return super().decode(tokens, positions)
        (position,) = positions
        window = self.reserve(1, position + 1)
        cache = self.cache.block[:, :, :1, :, :window]  # [layers, key or value, 1, kv_heads, window, head_dim]
        keys, values = cache.unbind(1)
        if not INFERENCE_ATTENTION.works(INFERENCE_ATTENTION.case_of(self._query, keys[0], values[0], keys)):
            return super().decode(tokens, positions)
        slots = cache.numpy()[:, :, 0, :, position]
        rotate = self._rotation(position)
        x = self._transformer.embed_tokens(torch.tensor(tokens)).numpy()[0]
        layers = zip(self._blocks, keys.unbind(), values.unbind(), slots, strict=True)
        for block, layer_keys, layer_values, slot in layers:
            x += block.attention(x, rotate, layer_keys, layer_values, slot)
            x += block.feed_forward(x)
        return torch.from_numpy(self._lm_head(self._norm(x))[None, : self._vocab_size])

    def _rotation(self, position: int) -> Layer:
        """Return RoPE for [heads, head_dim]. It turns each pair (a, b) into (a, b) cos + (b, a) (-sin, sin)."""
        rope = self._transformer.rope
        angles = rope.frequencies.numpy() * np.float32(position)
        cos = np.cos(angles) * rope.gain
        sin = np.sin(angles) * rope.gain
        signed_sin = np.stack([-sin, sin])

        def rotate(heads: Floats) -> Floats:
            pairs = heads.reshape(len(heads), 2, -1)
            rotated: Floats = pairs * cos + pairs[:, ::-1] * signed_sin
            return rotated.reshape(heads.shape)

        return rotate


class _SingleTokenBlock:
    def __init__(self, block: Block) -> None:
        attention, mlp = block.self_attn, block.mlp
        self._head_dim = attention.head_dim
        self._attention_norm = _norm(block.input_layernorm)
        self._qkv_proj = _linear(attention.q_proj, attention.k_proj, attention.v_proj)
        self._q_norm = _head_norm(attention.q_norm) if attention.q_norm else None
        self._k_norm = _head_norm(attention.k_norm) if attention.k_norm else None
        self._o_proj = _linear(attention.o_proj)
        self._mlp_norm = _norm(block.post_attention_layernorm)
        self._gate_up_proj = _linear(mlp.get_submodule("gate_proj"), mlp.get_submodule("up_proj"))
        self._down_proj = _linear(mlp.get_submodule("down_proj"))

    def attention(self, x: Floats, rotate: Layer, keys: Tensor, values: Tensor, slot: Floats) -> Floats:
        """`slot` [key or value, kv_heads, head_dim] is this token's place in `keys` and `values`."""
        kv_heads = slot.shape[1]
        heads = self._qkv_proj(self._attention_norm(x)).reshape(-1, self._head_dim)  # Queries, keys, then values.
        query_and_key = heads[:-kv_heads]
        if self._q_norm and self._k_norm:
            query_and_key[:-kv_heads] = self._q_norm(query_and_key[:-kv_heads])
            query_and_key[-kv_heads:] = self._k_norm(query_and_key[-kv_heads:])
        query_and_key = rotate(query_and_key)
        slot[0] = query_and_key[-kv_heads:]
        slot[1] = heads[-kv_heads:]
        # The query heads that share a key-value head are treated as its query positions, so the cache is read once.
        query = torch.from_numpy(query_and_key[:-kv_heads].reshape(1, kv_heads, -1, self._head_dim))
        return self._o_proj(F.scaled_dot_product_attention(query, keys, values).numpy().ravel())

    def feed_forward(self, x: Floats) -> Floats:
        gate, up = self._gate_up_proj(self._mlp_norm(x)).reshape(2, -1)
        half = gate / 2
        silu = half * np.tanh(half) + half  # Unlike gate / (1 + exp(-gate)), this cannot overflow.
        return self._down_proj(np.multiply(silu, up))


def _linear(*modules: nn.Module) -> Layer:
    """Return the function that gives these layers' outputs, end to end."""
    layer, *others = cast(Sequence[Int8Linear], modules)
    if others and not layer.fused:
        parts = [_linear(module) for module in modules]
        return lambda x: np.concatenate([part(x) for part in parts])
    whole = layer.fused.whole if others and layer.fused else layer
    product = cast(BlockMatrix, whole.matrix).times_vector
    if whole.bias is None:
        return product
    bias = whole.bias.numpy()
    return lambda x: product(x) + bias


def _norm(norm: RMSNorm) -> Layer:
    weight, eps = norm.weight.numpy(), norm.eps
    return lambda x: x * weight / math.sqrt(float(x.dot(x)) / len(x) + eps)


def _head_norm(norm: RMSNorm) -> Layer:
    """Return `_norm` for each row of [heads, head_dim]."""
    weight, eps = norm.weight.numpy(), norm.eps
    return lambda heads: heads * weight / np.sqrt((heads * heads).sum(axis=1, keepdims=True) / len(weight) + eps)
