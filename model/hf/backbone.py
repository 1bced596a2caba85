"""transformers' own module behind the `Backbone` interface."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...device.distributed.sharding import is_sharded
from ...device.kernels.attention import torch_attention_is_sound
from ...device.kernels.linear import Linear
from ...device.kernels.packed import Attend, Indices, attend_in_window, separate_attention
from ...device.runtime import Runtime
from ...formats.config import Config
from ...formats.hf.config import HfConfig
from ...formats.hf.modules import is_router, is_stacked_experts
from ..backbone import Backbone, Output, ParameterKind, score_head
from ..batching.batch import DeviceBatch
from ..batching.by_length import group_by_length
from ..kv_cache import Cache, CacheShape, MixedCache
from ..lora import AdaptedLinear
from .attention import IMPLEMENTATION, AttentionLayer, ChooseAttend
from .head import Head

CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")  # The name depends on transformers' release.


@dataclass
class FastPaths:
    """What gives this model's plain result. `probe.py` measures it, and until then nothing is taken for granted."""

    position_ids: bool = False  # Whether it takes positions that count from 0.
    attention_layers: Sequence[AttentionLayer] = ()  # Empty if the model needs transformers' own attention.
    packing: bool = False  # Whether sequences can share a row, and a prefix.
    logit_scale: float | None = None  # Set if the logits are this multiple of a product, as the fused loss needs.
    has_state: bool = True  # Whether generating keeps more than keys and values, as a recurrent layer does.
    batched_decoding: bool = False
    cached_decoding: bool = False


class HfBackbone(Backbone):
    """The decoder is its child `model`. The head's modules keep the names that they have in transformers."""

    config: HfConfig

    def __init__(self, config: Config, dtype: torch.dtype = torch.float32) -> None:
        """Build it with its parameters on the meta device."""
        super().__init__()
        assert isinstance(config, HfConfig)
        causal_lm = config.causal_lm()
        for name in causal_lm.linear_layers:
            causal_lm.decoder.get_submodule(name).__class__ = Linear
        self.config = config
        self.hf_config = causal_lm.module.config
        self.stock_attention: str = self.hf_config._attn_implementation
        self.stock_experts: str = self.hf_config._experts_implementation
        self.hf_config._experts_implementation = "eager"  # Its grouped product is used once the probe has proved it.
        self.fast = FastPaths()
        self.model = causal_lm.decoder
        self._blocks_name = causal_lm.blocks_name
        self._dtype = dtype
        self._checkpointing = False
        self._head = Head(causal_lm) if config.task == "text" else None
        for name, child in self._head.children.items() if self._head else ():
            self.add_module(causal_lm.common_name(name), child)
        with torch.device("meta"):
            self.score = score_head(config)

        arguments = inspect.signature(self.model.forward).parameters
        self.cache_argument = next((name for name in CACHE_ARGUMENTS if name in arguments), None)
        self._needs_float32 = set(causal_lm.module._keep_in_fp32_modules_strict or ())
        for name, weight in self.named_parameters():
            if not self._needs_float32 & set(name.split(".")):
                weight.data = weight.data.to(dtype)
        for name, module in self.model.named_modules():  # Under LoRA, these are narrower than the residual stream.
            weights = module.named_parameters(name, recurse=False)
            has_experts = config.num_experts and any(is_stacked_experts(*each) for each in weights)
            if has_experts:
                module.register_forward_pre_hook(_cast_input)
            if isinstance(module, nn.Embedding) or has_experts:
                module.register_forward_hook(partial(_cast_output, dtype))

    def forward(
        self,
        ids: Tensor,
        attend: Attend | Sequence[Attend] | None = None,
        positions: Tensor | None = None,
        by_window: dict[int | None, Attend] | None = None,
        cache: Any = None,
    ) -> Output:
        """`by_window` gives the attention for each size of sliding window. `cache` is one of transformers' caches."""
        choose_attend: ChooseAttend | None = None
        if isinstance(attend, Sequence):
            attend_of = {layer.module: each for layer, each in zip(self.fast.attention_layers, attend, strict=True)}
            choose_attend = lambda module, _: attend_of[module]  # noqa: E731
        elif attend:
            choose_attend = lambda *_: attend  # noqa: E731
        elif by_window:
            choose_attend = lambda _, window: by_window[window]  # noqa: E731
        return Output(self.decode(ids, positions, cache, cache is not None, choose_attend)[0], None)

    def decode(
        self,
        ids: Tensor,
        positions: Tensor | None,
        cache: Any,
        use_cache: bool,
        choose_attend: ChooseAttend | None = None,
    ) -> tuple[Tensor, Any]:
        """Run the decoder. Return the hidden states, and the cache that it was given or has made."""
        inputs: dict[str, Any] = {"input_ids": ids, "use_cache": use_cache}
        if positions is not None and self.fast.position_ids:  # Padding may reach past a table of learned positions.
            inputs["position_ids"] = positions.clamp(max=self.config.max_position_embeddings - 1)
        if self.hf_config._attn_implementation == IMPLEMENTATION:
            inputs["choose_attend"] = choose_attend or partial(_attend_causally, len(ids))
        if self.cache_argument and cache is not None:
            inputs[self.cache_argument] = cache
        output = self.model(**inputs)
        hidden = output.last_hidden_state
        scale = self.fast.logit_scale or 1
        cache = getattr(output, self.cache_argument) if use_cache and self.cache_argument else None
        return hidden if scale == 1 else hidden * scale, cache

    def use_stock_attention(self, runtime: Runtime, length: int = 1) -> None:
        """Use transformers' usual attention, or its eager one if torch's kernel fails in rows of this length.

        The eager one is the last resort, since it keeps its scores in half precision, where they can overflow.
        """
        sizes = (self.config.head_dim, min(length, self.config.max_position_embeddings))
        is_unsound = self.stock_attention == "sdpa" and not torch_attention_is_sound(
            runtime.device, runtime.dtype, *sizes
        )
        self.hf_config._attn_implementation = "eager" if is_unsound else self.stock_attention

    def run_batch(self, batch: DeviceBatch, runtime: Runtime) -> Output:
        sequences = batch.source.sequences(padding=False)
        longest = max(map(len, sequences))
        if not self.fast.packing or longest > (self.config.short_rope_limit or longest):
            return self._run_by_length(batch, sequences, runtime)
        positions = np.zeros(batch.input_ids.numel(), np.int64)
        for sequence in sequences:
            positions[sequence] = range(len(sequence))
        attend = batch.layout()
        by_window = dict.fromkeys((layer.window for layer in self.fast.attention_layers), attend)
        for window in by_window:
            if window and window < longest:
                by_window[window] = separate_attention(batch.source.sequences(padding=True), runtime, window)
        output: Output = self(batch.input_ids, None, runtime.put(positions).view_as(batch.input_ids), by_window)
        return output

    def _run_by_length(self, batch: DeviceBatch, sequences: list[Indices], runtime: Runtime) -> Output:
        """Give each sequence a row of its own, and put the results back where the batch has those tokens."""
        one_group = any(map(is_sharded, self.blocks.parameters()))  # Sharded ranks must all make as many passes.
        groups = group_by_length(sequences, runtime, self.config.short_rope_limit, one_group)
        restore = np.zeros(batch.input_ids.numel(), np.int64)
        order = np.concatenate([group.ravel() for group in groups])
        restore[order[order >= 0]] = np.flatnonzero(order >= 0)
        inputs = []
        for group in groups:
            positions = np.minimum(np.arange(group.shape[1]), (group >= 0).sum(axis=1, keepdims=True) - 1)
            inputs.append(runtime.put(np.stack([group.clip(min=0), positions])))
        on_device = runtime.put(restore)
        states = [self(batch.input_ids.flatten()[indices], None, positions).hidden for indices, positions in inputs]
        hidden = torch.cat([each.flatten(0, 1) for each in states]).index_select(0, on_device)
        return Output(hidden.unflatten(0, batch.input_ids.shape), None)

    @property
    def output_head(self) -> Head:
        assert self._head, "A classifier has no logits."
        return self._head

    @property
    def head(self) -> Tensor:
        return self.output_head.matrix.weight

    @property
    def has_linear_head(self) -> bool:
        return self.fast.logit_scale is not None

    def logits(self, hidden: Tensor) -> Tensor:
        return super().logits(hidden) if self.has_linear_head else self.output_head.logits(hidden)

    def logits_from(self, product: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
        self.output_head.matrix.product = product
        try:
            return self.output_head.logits(hidden)
        finally:
            self.output_head.matrix.product = None

    def describe_training(self) -> str:
        layout = "packed rows and shared prefixes give the plain result"
        if not self.fast.packing:
            interferes = self.fast.attention_layers
            cause = "packed sequences would affect each other" if interferes else "it needs its own attention"
            layout = f"{cause}, so each sequence gets a row, and rows are grouped by length"
        if self.has_linear_head:
            layout += "; the fused loss gives the plain result"
        elif self.config.task == "text":
            layout += "; its logits are more than a product, so the loss takes them from the model, in chunks"
        return f"transformers runs this family. Measured: {layout}."

    @property
    def decoder(self) -> nn.Module:
        return self.model

    @property
    def blocks(self) -> nn.ModuleList:
        return cast(nn.ModuleList, self.model.get_submodule(self._blocks_name))

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype

    @property
    def gradient_checkpointing(self) -> bool:
        return self._checkpointing

    @gradient_checkpointing.setter
    def gradient_checkpointing(self, enabled: bool) -> None:
        self._checkpointing = enabled
        for block in self.blocks:
            vars(block).pop("forward", None)
            if enabled:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    def train(self, mode: bool = True) -> Self:
        """Leave the model's own dropout off, so that a reference model and a rollout see what training sees."""
        self.training = mode
        for module in self.modules():
            if isinstance(module, AdaptedLinear):
                module.training = mode
        return self

    def new_cache(self, device: torch.device, dtype: torch.dtype) -> Cache:
        shapes = [CacheShape(layer.kv_heads, layer.head_dim, layer.window) for layer in self.fast.attention_layers]
        return MixedCache(shapes, device, dtype)

    def parameter_kind(self, name: str) -> ParameterKind:
        weight = self.get_parameter(name)
        owner = self.get_submodule(name.rpartition(".")[0])
        if isinstance(owner, nn.Embedding) or (self._head and weight is self.head):
            return "embedding"
        if is_router(name):
            return "router"
        is_matrix = isinstance(owner, Linear | AdaptedLinear) and weight.dim() == 2
        return "matrix" if is_matrix or is_stacked_experts(name, weight) else "other"

    def autocast_weights(self) -> list[Tensor]:
        """Autocast leaves out the grouped product of stacked experts."""
        return [
            weight
            for name, layer in self.blocks.named_modules()
            if isinstance(layer, Linear | AdaptedLinear) and not self._needs_float32 & set(name.split("."))
            for weight in layer.parameters(recurse=False)
        ]


def _attend_causally(rows: int, _module: nn.Module, window: int | None) -> Attend:
    return partial(attend_in_window, rows=rows, window=window)


def _cast_input(experts: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    dtype = next((weight.dtype for weight in experts.parameters() if weight.dim() == 3), None)  # None if quantized.
    return (inputs[0].to(dtype), *inputs[1:]) if dtype and inputs else inputs


def _cast_output(dtype: torch.dtype, _module: nn.Module, _inputs: object, output: object) -> object:
    return output.to(dtype) if isinstance(output, Tensor) else output
