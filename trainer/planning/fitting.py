"""Fit a run into the free memory, or refuse it and say what would fit."""

import importlib
import logging
from dataclasses import replace

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...base.errors import UserError
from ...device.memory import held_memory, usable_memory
from ...device.runtime import Runtime
from ...formats.config import Config
from ...model.language_model import LanguageModel
from ..data import TrainingData
from ..settings import TrainSettings
from .memory import MemoryEstimator, MicroBatching, describe_estimate, gigabytes
from .optimization import optimizer_name

log = logging.getLogger(__name__)


def memory_estimator(
    settings: TrainSettings,
    config: Config,
    runtime: Runtime,
    data: TrainingData,
    world_size: int,
    is_external: bool = False,
) -> MemoryEstimator:
    return MemoryEstimator(
        config,
        runtime,
        data.size.largest_row,
        data.needs,
        lora_rank=settings.lora.lora_rank,
        base_dtype=settings.lora.base_dtype,
        optimizer=optimizer_name(settings, data, is_external),
        num_shards=world_size if settings.performance.shard else 1,
        max_memory=settings.performance.max_memory,
    )


def with_measured_activations(estimator: MemoryEstimator, model: LanguageModel) -> MemoryEstimator:
    """Measure the activations of a model that the estimator has no formula for."""
    if model.backbone.config.has_memory_formula:
        return estimator
    length = min(estimator.needs.rollout_length or estimator.row_length, model.context)
    return replace(estimator, saved_per_token=saved_bytes_per_token(model, length))


def saved_bytes_per_token(model: LanguageModel, length: int) -> float:
    """Run one row, and count each saved tensor instead of keeping it. Weights and their cast copies are left out."""
    backbone = model.backbone
    weight_sizes = {weight.numel() for weight in backbone.tensors()}
    seen = WeakIdKeyDictionary()
    total = 0

    def count(tensor: Tensor) -> None:
        nonlocal total
        storage = tensor.untyped_storage()
        if storage not in seen and storage.nbytes() // tensor.itemsize not in weight_sizes:
            seen[storage] = True
            total += storage.nbytes()

    length -= 1 - length % 2  # With an odd length, an activation is unlikely to have the size of a weight.
    input_ids = model.runtime.put(torch.arange(length)[None] % backbone.config.vocab_size)
    with torch.autograd.graph.saved_tensors_hooks(count, lambda _: torch.empty(0)), model.runtime.autocast():
        backbone(input_ids)
    return total / length


def available_memory(estimator: MemoryEstimator, weights_loaded: bool) -> float:
    """Return the bytes that the run may use, including those of its weights."""
    device = estimator.runtime.device
    weights = estimator.unsharded_weights if weights_loaded else 0
    return usable_memory(device, estimator.max_memory, held_memory(device) or weights) + weights


def require_memory(
    estimator: MemoryEstimator, gradient_checkpointing: bool | None, batch_size: int = 1, weights_loaded: bool = False
) -> MicroBatching:
    """Return the largest micro-batch that fits, up to `batch_size`. If none does, raise `UserError` with remedies."""
    available = available_memory(estimator, weights_loaded)
    # A weight's gradient sums over a micro-batch's tokens. Half of the device's limit on that is left for padding.
    safe_size = max(1, estimator.runtime.capabilities.max_reduction // 2 // estimator.row_length)
    if batching := estimator.fit(available, min(batch_size, safe_size), gradient_checkpointing):
        return batching
    smallest = estimator.estimate(MicroBatching(1, gradient_checkpointing is not False))
    remedies = "".join(f"\n  {remedy}" for remedy in estimator.remedies(available))
    raise UserError(
        f"This run needs at least {describe_estimate(smallest)}, and {gigabytes(max(0, available))} is free. "
        + (f"Each of these would fit:{remedies}" if remedies else "Choose a smaller model, or a larger device.")
    )


def fit_to_memory(
    estimator: MemoryEstimator, model: LanguageModel, batch_size: int, gradient_checkpointing: bool | None
) -> tuple[MicroBatching, int]:
    """Return the largest micro-batch that fits beside the loaded model, and the estimated peak memory."""
    # torch's optimizers import this, and it is a quarter of a small run's memory.
    importlib.import_module("torch._dynamo")
    estimator = replace(with_measured_activations(estimator, model), lora_rank=model.lora[0].rank if model.lora else 0)
    batching = require_memory(estimator, gradient_checkpointing, batch_size, weights_loaded=True)
    program = max(0, (held_memory(model.runtime.device) or 0) - estimator.unsharded_weights)
    estimate = estimator.estimate(batching) | {"all else": program}
    available = available_memory(estimator, weights_loaded=True) + program
    log.info(f"Memory: {describe_estimate(estimate)} of {gigabytes(available)} free")
    return batching, sum(estimate.values())
