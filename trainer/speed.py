"""How fast a model trains here, and how many tokens of it fit in one forward pass."""

import time

import torch

from ..model.folder import LanguageModel
from ..model.loss import cross_entropy_sum

OPTIMIZER_SHARE = 0.1  # Of a step's time, at the default batch size.


def micro_batch_rows(model: LanguageModel, row_length: int) -> int:
    """As many rows as keep the device busy, within half of the memory that weights and optimizer leave."""
    config, runtime, recompute = model.transformer.config, model.runtime, model.transformer.recompute
    inner = config.intermediate_size * max(1, config.num_experts_per_tok)
    values = 12 * config.hidden_size + 4 * inner + 2 * config.num_attention_heads * row_length * runtime.keeps_scores
    per_token = values * runtime.dtype.itemsize * (2 if recompute else config.num_hidden_layers)
    room = (runtime.total_memory() - (runtime.dtype.itemsize if model.lora else 18) * config.parameters()) // 2
    return max(1, min(runtime.micro_batch_tokens, room // per_token) // row_length)


def tokens_per_second(model: LanguageModel, row_length: int) -> float:
    """Measured over a second or so of forward and backward passes, which change no weight."""
    transformer, runtime = model.transformer, model.runtime
    rows = micro_batch_rows(model, row_length)
    ids = runtime.put(torch.arange(rows * row_length).view(rows, -1) % transformer.config.vocab_size)
    timings: list[float] = []
    while len(timings) < 6 and sum(timings) < 1.5:
        start = time.perf_counter()
        with runtime.autocast():
            hidden = transformer(ids).hidden.flatten(0, 1)
            loss = (
                transformer.scores(hidden).sum()
                if transformer.score
                else cross_entropy_sum(
                    hidden, transformer.head, ids.flatten(), runtime.logits_chunk(len(transformer.head))
                )
            )
        loss.backward()
        runtime.synchronize()
        timings.append(time.perf_counter() - start)
        if len(timings) == 1 and runtime.is_accelerator:
            timings[0] = min(timings[0], 1.0)  # The first pass loads kernels.
    transformer.zero_grad()
    return ids.numel() / min(timings[1:] or timings) * (1 - OPTIMIZER_SHARE)
