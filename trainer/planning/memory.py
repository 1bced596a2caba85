"""Estimate how much device memory a run needs, from its shapes alone."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ...device.kernels.attention import RECOMPUTED_TILE, has_fused_attention
from ...device.memory import total_memory
from ...device.precision import DTYPES
from ...device.runtime import Runtime
from ...formats.config import Config
from ...model.kv_cache import cache_bytes
from ..data import MemoryNeeds
from ..optimizer import OPTIMIZERS

USABLE_SHARE = 0.9  # The share of the free memory that is planned for. Allocators leave gaps.
CPU_HEAP_SLACK = 1.35  # Tensors that come and go leave holes in a CPU's heap, measured at a third of their size.
FOUR_BIT_BYTES = 4.5 / 8  # With the scales, which are a float16 for 32 weights in int4, and a float32 for 64 in nf4.


class MicroBatching(NamedTuple):
    """How an update is split up. It changes the time and the memory, and not the gradient."""

    size: int
    gradient_checkpointing: bool


@dataclass(frozen=True)
class MemoryEstimator:
    """All sizes are in bytes."""

    config: Config
    runtime: Runtime
    row_length: int
    needs: MemoryNeeds = field(default_factory=MemoryNeeds)
    lora_rank: int = 0
    base_dtype: str | None = None  # How a frozen base is stored; the runtime's dtype by default.
    optimizer: str = "adamw"
    num_shards: int = 1
    max_memory: float | None = None  # The user's limit, in gigabytes.
    saved_per_token: float | None = None  # Measured over all blocks, for a model that transformers runs.

    def estimate(self, batching: MicroBatching) -> dict[str, int]:
        """Return the peak memory, by what it is used for."""
        embeddings, blocks = self._parameters
        trained = self._adapter_parameters if self.lora_rank else embeddings + blocks / self.num_shards
        matrices = min(trained, blocks)
        moments = OPTIMIZERS[self.optimizer].moments * matrices + OPTIMIZERS["adamw"].moments * (trained - matrices)
        slack = 1 if self.runtime.is_accelerator else CPU_HEAP_SLACK
        cache_per_sequence = cache_bytes(self.config, self.runtime.dtype, self.needs.rollout_length)
        reference = 4 * self.config.parameters() if self.needs.reference and not self.lora_rank else 0
        parts = {
            "weights": self.weights,
            "gradients": 4 * trained,
            "optimizer": 4 * moments,
            "activations": slack * (self.saved_activations(batching) + self._temporary_activations(batching)),
            "cache": cache_per_sequence * self.rollout_batch_size,
            "sampler's weights": self._sampler_weights,
            "other models": self.runtime.dtype.itemsize * self.needs.other_parameters + reference,
        }
        return {name: int(size) for name, size in parts.items() if size}

    def fit(self, available: float, max_size: int, gradient_checkpointing: bool | None) -> MicroBatching | None:
        """Return the largest micro-batch that fits. Unless it is asked for, checkpointing is the last resort."""
        if self.unsharded_weights > available:
            return None
        for checkpointing in (False, True) if gradient_checkpointing is None else (gradient_checkpointing,):
            for size in _halvings(max_size):
                batching = MicroBatching(size, checkpointing)
                if sum(self.estimate(batching).values()) <= USABLE_SHARE * available:
                    return batching
        return None

    def remedies(self, available: float) -> list[str]:
        """Return the flags with which a micro-batch of one row would fit."""
        lora = replace(self, lora_rank=self.lora_rank or 16, optimizer="adamw", num_shards=1)
        lora_flag = "" if self.lora_rank else "--lora_rank 16 "
        options = {
            "--gradient_checkpointing 1": self,
            f"{lora_flag}--base_dtype bfloat16": replace(lora, base_dtype="bfloat16"),
            f"{lora_flag}--base_dtype int4": replace(lora, base_dtype="int4"),
        }
        remedies = [flags for flags, estimator in options.items() if estimator.fit(available, 1, True)]
        lengths = (length for length in _halvings(self.row_length) if length >= 64)
        longest = next((length for length in lengths if replace(self, row_length=length).fit(available, 1, None)), 0)
        if 0 < longest < self.row_length:
            samples = self.needs.rollout_length > 0
            remedies.append("a lower --max_gen_len or --num_generations" if samples else f"--max_seq_len {longest}")
        return remedies

    @property
    def weights(self) -> int:
        embeddings, blocks = self._parameters
        if not self.lora_rank:
            return int(4 * (embeddings + blocks / self.num_shards))
        adapter = 4 * self._adapter_parameters
        if self.base_dtype in ("int4", "nf4"):  # Embeddings and experts stay in half precision.
            experts = self.config.structure.expert_parameters
            return int(2 * (embeddings + experts) + FOUR_BIT_BYTES * (blocks - experts) + adapter)
        dtype = DTYPES[self.base_dtype] if self.base_dtype else self.runtime.dtype
        return dtype.itemsize * (embeddings + blocks) + adapter

    @property
    def unsharded_weights(self) -> int:
        """The size of the weights when they have just been loaded."""
        return replace(self, num_shards=1).weights

    @property
    def rollout_batch_size(self) -> int:
        """The sequences to sample at once: a power of two whose KV cache takes at most an eighth of the memory."""
        if not self.needs.rollout_batch_size:
            return 0
        memory = int(1e9 * self.max_memory) if self.max_memory else total_memory(self.runtime.device)
        fitting = memory // 8 // cache_bytes(self.config, self.runtime.dtype, self.needs.rollout_length)
        return min(self.needs.rollout_batch_size, 1 << max(0, fitting.bit_length() - 1))

    def saved_activations(self, batching: MicroBatching) -> int:
        """Return the size of what the blocks save for the backward pass."""
        tokens = self._tokens(batching)
        num_blocks = self.config.num_hidden_layers
        if batching.gradient_checkpointing:  # Every block saves its input, and the one that is rerun saves it all.
            return 4 * tokens * self.config.hidden_size * num_blocks + self._block_activations(tokens)
        return num_blocks * self._block_activations(tokens)

    def _tokens(self, batching: MicroBatching) -> int:
        return batching.size * self.row_length + self.needs.prefix_len

    def _block_activations(self, tokens: int) -> int:
        config = self.config
        itemsize = self.runtime.dtype.itemsize
        query_and_key = config.head_dim * (config.num_attention_heads + config.num_key_value_heads)
        # Attention takes each rollout by itself, with its own copy of the prompt.
        sequence_length = self.needs.rollout_length or self.row_length
        copies = max(1, self.needs.num_generations * sequence_length / self.row_length)
        copies += self.needs.prefix_len / self.row_length  # Each row has its own copy of a shared prefix's keys.
        attention = getattr(config, "qk_norm", False) * query_and_key + copies * 2 * query_and_key
        per_expert = 3 * config.intermediate_size + (2 * config.hidden_size if config.num_experts else 0)
        feed_forward = max(1, config.num_experts_per_tok) * per_expert
        norms = 2 * config.hidden_size * (4 + itemsize)
        casts_weights = itemsize < 4 and not self.lora_rank
        cast_weights = itemsize * self._parameters[1] // config.num_hidden_layers if casts_weights else 0
        if self.saved_per_token:
            return int(tokens * copies * self.saved_per_token / config.num_hidden_layers) + cast_weights
        return int(tokens * (norms + itemsize * (attention + feed_forward))) + cast_weights

    def _temporary_activations(self, batching: MicroBatching) -> int:
        """Return the most that is held for a moment: one block's gradients, or some logits and the head's gradient."""
        config = self.config
        tokens = self._tokens(batching)
        block = self._block_activations(tokens)
        if not has_fused_attention(self.runtime.device, self.runtime.dtype):
            block += (
                12 * tokens * config.num_attention_heads * min(self.row_length + self.needs.prefix_len, RECOMPUTED_TILE)
            )
        if config.task != "text":
            return block
        logits = 12 * min(tokens, self.runtime.logits_chunk(config.vocab_size)) * config.vocab_size
        head_gradient = 0 if self.lora_rank else 4 * config.vocab_size * config.hidden_size
        return max(block, logits + head_gradient)

    @property
    def _sampler_weights(self) -> int:
        """In half precision, sampling keeps a cast copy of the trained layers, or of a frozen head in float32."""
        itemsize = self.runtime.dtype.itemsize
        if not self.needs.rollout_batch_size or itemsize == 4:
            return 0
        if self.lora_rank:
            return itemsize * self._adapter_parameters + 4 * self.config.vocab_size * self.config.hidden_size
        return itemsize * self._parameters[1]

    @property
    def _parameters(self) -> tuple[int, int]:
        """The number of parameters in the embeddings and the head, and the number in the blocks."""
        blocks = self.config.structure.block_parameters
        return self.config.parameters() - blocks, blocks

    @property
    def _adapter_parameters(self) -> int:
        """The size of an adapter on every matrix: the rank times the sum of their input and output widths."""
        return self.lora_rank * sum(map(sum, self.config.structure.linear_layers.values()))


def describe_estimate(estimate: dict[str, int]) -> str:
    parts = ", ".join(f"{name} {size / 1e9:.2f}" for name, size in estimate.items() if size >= 5e6)
    return f"{gigabytes(sum(estimate.values()))} ({parts})"


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.{1 if size >= 1e10 else 2}f} GB"


def _halvings(number: int) -> Iterator[int]:
    while number > 1:
        yield number
        number = (number + 1) // 2
    yield 1
