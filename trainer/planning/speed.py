"""Estimate or measure how fast a model trains on this device."""

import math
import time

import torch

from ...device.runtime import Runtime
from ...formats.config import Config
from ...model.forward import next_token_loss
from ...model.language_model import LanguageModel
from ..settings import TrainSettings
from .fitting import available_memory, with_measured_activations
from .memory import MemoryEstimator, MicroBatching

OPTIMIZER_SHARE = 0.1  # The optimizer's share of a step's time, at the default batch size.
MEASURING_SECONDS = 1.5
MEASURING_SHARE = 0.02  # A run of a few seconds spends only this part of its time on measuring.


def busy_batch_size(runtime: Runtime, row_length: int) -> int:
    """Return the micro-batch size that keeps the device busy."""
    return max(1, runtime.capabilities.micro_batch_tokens // row_length)


def estimated_speed(config: Config, runtime: Runtime) -> float:
    """Return the tokens per second on a typical device of this kind. Training costs 6 FLOPs per weight and token."""
    return runtime.capabilities.typical_flops / (6 * config.parameters(active=True))


def measured_speed(model: LanguageModel, settings: TrainSettings, row_length: int) -> float:
    """Return the tokens per second, measured with the largest micro-batch that fits in memory."""
    config = model.backbone.config
    performance = settings.performance
    if performance.shard:  # The model is not sharded yet, and a pass may not fit until it is.
        return estimated_speed(config, model.runtime)
    estimator = MemoryEstimator(
        config,
        model.runtime,
        row_length,
        lora_rank=settings.lora.lora_rank,
        base_dtype=settings.lora.base_dtype,
        max_memory=performance.max_memory,
    )
    batching = with_measured_activations(estimator, model).fit(
        available_memory(estimator, weights_loaded=True),
        busy_batch_size(model.runtime, row_length),
        performance.gradient_checkpointing,
    )
    seconds = min(MEASURING_SECONDS, MEASURING_SHARE * 60 * (settings.optimization.minutes or math.inf))
    return tokens_per_second(model, batching or MicroBatching(1, gradient_checkpointing=True), row_length, seconds)


def tokens_per_second(
    model: LanguageModel, batching: MicroBatching, row_length: int, seconds: float = MEASURING_SECONDS
) -> float:
    """Time forward and backward passes for about `seconds`. They change no weight."""
    backbone = model.backbone
    runtime = model.runtime
    vocab_size = backbone.config.vocab_size
    input_ids = runtime.put(torch.arange(batching.size * row_length).view(batching.size, -1) % vocab_size)
    was_checkpointing = backbone.gradient_checkpointing
    backbone.gradient_checkpointing = batching.gradient_checkpointing
    timings: list[float] = []
    while len(timings) < 6 and sum(timings) < seconds:
        started = time.perf_counter()
        with runtime.autocast():
            hidden = backbone(input_ids).hidden.flatten(0, 1)
            if backbone.config.task == "text":
                loss = next_token_loss(model, hidden, input_ids.flatten())
            else:
                loss = backbone.scores(hidden).sum()
        loss.backward()
        runtime.synchronize()
        timings.append(time.perf_counter() - started)
        if len(timings) == 1 and runtime.is_accelerator:
            timings[0] = min(timings[0], seconds / 2)  # The first pass loads kernels, which must not use up the time.
    backbone.zero_grad()
    backbone.gradient_checkpointing = was_checkpointing
    return input_ids.numel() / min(timings[1:] or timings) * (1 - OPTIMIZER_SHARE)
