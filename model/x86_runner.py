"""Decode our transformer in float32, 8 bits or 4 on an x86 CPU, with one call for all of its blocks.

There, a small model's products take only half of a token's time. The rest would go to calling modules and tensor
operations, each on a few hundred numbers. device/kernels/x86/transformer.cpp has the blocks' equations a second time,
and is used only for a model on which it gives what they do.
"""

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..device.kernels.matmul import FEW_ROWS_ON_X86, suits_x86
from ..device.kernels.quantized.layers import QuantizedLinear
from ..device.kernels.quantized.tiles import TILE_HEIGHT, TiledMatrix, bits_of
from ..device.kernels.x86.library import has_kernels, kernels
from ..device.proof.fast_path import FastPath
from ..device.proof.trial import Case
from .kv_cache import KVCache
from .lora import AdaptedLinear
from .quantized.frozen import FrozenLinear
from .runner import ModelRunner
from .transformer import Block, FeedForward, Transformer

# Up to so many tokens, a step is bound by reading the weights.
FLOAT_STEP_TOKENS = 9
QUANTIZED_STEP_TOKENS = 4

Field = int | Tensor | None  # A field of one of the kernel's structures. A tensor stands for its address.


class X86Runner(ModelRunner):
    """Whatever the kernel does not take goes the usual way, over the same KV cache."""

    _backbone: Transformer
    cache: KVCache

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        backbone, config = self._backbone, self._backbone.config
        is_float32 = backbone.dtype == self._runtime.dtype == torch.float32
        is_usable = is_float32 and config.head_dim % 8 == 0 and has_kernels(self._runtime.device)
        blocks = [_block_fields(cast(Block, block)) for block in backbone.blocks] if is_usable else [None]
        self._fields = [field for block in blocks for field in block or ()] if all(blocks) else None
        self._lora_scale = next((each.scale for each in backbone.modules() if isinstance(each, AdaptedLinear)), 0)
        weights = sorted({type(each).__name__ for each in backbone.blocks.modules() if hasattr(each, "bias")})
        self._is_quantized = QuantizedLinear.__name__ in weights
        self._sizes = ("model", str(config)), ("layers", " and ".join(weights))

    def spare_tokens(self, rows: int) -> int:
        if not self._fields:
            return super().spare_tokens(rows)
        return max(0, (QUANTIZED_STEP_TOKENS if self._is_quantized else FLOAT_STEP_TOKENS) // rows - 1)

    def decode(self, tokens: Sequence[int], positions: Sequence[int]) -> Tensor:
        return self.decode_runs([[token] for token in tokens], positions)

    def decode_runs(self, runs: Sequence[Sequence[int]], starts: Sequence[int]) -> Tensor:
        is_few = self._is_quantized or sum(map(len, runs)) <= FEW_ROWS_ON_X86
        if not (self._fields and is_few and any(starts)):  # A first token could not prove attention.
            return super().decode_runs(runs, starts)
        sizes = *self._sizes, ("prefix", bool(self.cache.prefix_len)), ("drafts", max(map(len, runs)) > 1)
        return X86_DECODING.run(Case(self._runtime.device, sizes=sizes), self, runs, starts)

    @torch.no_grad()
    def _decode_by_kernel(self, runs: Sequence[Sequence[int]], starts: Sequence[int]) -> Tensor:
        backbone, config, cache = self._backbone, self._backbone.config, self.cache
        self.reserve(len(runs), max(start + len(run) for run, start in zip(runs, starts, strict=True)))
        tokens = [(token, row, at) for row, run in enumerate(runs) for at, token in enumerate(run, starts[row])]
        ids, rows, positions = torch.tensor(tokens).T.contiguous()
        layers, _, cache_rows, kv_heads, slots, head_dim = cache.block.shape
        step = [
            *(layers, config.hidden_size, config.intermediate_size, config.num_attention_heads, kv_heads, head_dim),
            *(cache_rows, slots, cache.prefix_len, len(ids), torch.get_num_threads()),
            *(rows, positions, *backbone.rope.cos_and_sin(positions), cache.block, cache.prefix),
        ]
        x = backbone.embed_tokens(ids).float()
        x = _run_blocks(step, self._fields or (), config.rms_norm_eps, self._lora_scale, x)
        return self._logits(backbone.norm(x))[:, : self._vocab_size]


def _run_blocks(step: Sequence[Field], blocks: Sequence[Field], eps: float, lora_scale: float, x: Tensor) -> Tensor:
    structures = _structure(step), _structure(blocks)  # A weight may have moved since the last step.
    addresses = (structure.ctypes.data for structure in structures)
    kernels(torch.float32).run_blocks(*addresses, eps, lora_scale, x.data_ptr())
    return x


def _structure(fields: Sequence[Field]) -> NDArray[np.int64]:
    return np.array([field.data_ptr() if isinstance(field, Tensor) else field or 0 for field in fields], np.int64)


def _block_fields(block: Block) -> list[Field] | None:
    attention, mlp = block.self_attn, block.mlp
    if not isinstance(mlp, FeedForward):
        return None
    norms = block.input_layernorm, block.post_attention_layernorm, attention.q_norm, attention.k_norm
    projections = attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj
    layers = [_linear_fields(layer) for layer in (*projections, mlp.gate_proj, mlp.up_proj, mlp.down_proj)]
    fields = [*(norm.weight if norm else None for norm in norms), *(field for layer in layers for field in layer or ())]
    return fields if all(layers) else None


def _linear_fields(layer: Any) -> list[Field] | None:
    base: Any = layer.base if isinstance(layer, AdaptedLinear) else layer
    adapter: list[Tensor] = [] if base is layer else [layer.a, layer.b]
    if isinstance(base, QuantizedLinear):
        if not isinstance(base.matrix, TiledMatrix) or base.matrix.outputs % TILE_HEIGHT:
            return None
        bits, weights, floats = bits_of(base.matrix.tiles), base.matrix.tiles, adapter
    else:
        bits, weights = 32, base.stored if isinstance(base, FrozenLinear) else base.weight
        floats = [weights, *adapter]
    if not all(map(suits_x86, floats)):
        return None
    return [bits, len(adapter[0]) if adapter else 0, weights, base.bias, *(adapter or (None, None))]


X86_DECODING = FastPath(
    "decoding for x86", X86Runner._decode_by_kernel, ModelRunner.decode_runs, None, max_slowdown=math.inf
)
