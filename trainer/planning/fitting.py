"""Fit a run into the free memory, or refuse it and say what would fit."""

import importlib
import logging
from dataclasses import replace

from ...base.errors import UserError
from ...base.wording import plural
from ...device.distributed.world import World
from ...device.memory import held_memory, usable_memory
from ...device.runtime import Runtime
from ...formats.config import Config
from ...model.language_model import LanguageModel
from ..data import TrainingData
from ..run.checkpoint import TrainerState
from ..settings import TrainSettings
from .activations import saved_bytes_per_token
from .memory import MemoryEstimator, MicroBatching, describe_estimate, gigabytes
from .optimization import optimizer_name

log = logging.getLogger(__name__)


def memory_estimator(
    settings: TrainSettings,
    config: Config,
    runtime: Runtime,
    data: TrainingData,
    world_size: int,
    is_public: bool = False,
) -> MemoryEstimator:
    """Return the run's estimator. `is_public` matters only until the plan has put its optimizer in the settings."""
    return MemoryEstimator(
        config,
        runtime,
        data.size.largest_row,
        data.needs,
        lora_rank=settings.lora.lora_rank,
        base_dtype=settings.lora.base_dtype,
        use_muon=optimizer_name(settings, is_public) == "muon",
        num_shards=world_size if settings.performance.shard else 1,
        max_memory=settings.performance.max_memory,
    )


def with_measured_activations(estimator: MemoryEstimator, model: LanguageModel) -> MemoryEstimator:
    """Measure the activations of a model that the estimator has no formula for."""
    if model.backbone.config.has_memory_formula:
        return estimator
    length = min(estimator.needs.rollout_length or estimator.row_length, model.context)
    return replace(estimator, saved_per_token=saved_bytes_per_token(model, length))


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
    settings: TrainSettings,
    data: TrainingData,
    model: LanguageModel,
    batch_size: int,
    state: TrainerState,
    world: World,
) -> tuple[TrainerState, int]:
    """Return the state with a micro-batch size that fits on every rank, and the estimated peak memory.

    A resumed run keeps its micro-batch size, unless that no longer fits.
    """
    # torch's optimizers import this, and it is a quarter of a small run's memory.
    importlib.import_module("torch._dynamo")
    estimator = with_measured_activations(
        memory_estimator(settings, model.backbone.config, model.runtime, data, world.size), model
    )
    requested = settings.performance.gradient_checkpointing
    checkpointing = True if requested is None and state.gradient_checkpointing else requested
    own = require_memory(estimator, checkpointing, state.micro_batch_size(batch_size), weights_loaded=True)
    sizes, needs_checkpointing = zip(*world.all_gather(own), strict=True)
    batching = MicroBatching(min(sizes), any(needs_checkpointing))

    program = max(0, (held_memory(model.runtime.device) or 0) - estimator.unsharded_weights)
    estimate = estimator.estimate(batching) | {"all else": program}
    available = available_memory(estimator, weights_loaded=True) + program
    log.info(f"Memory: {describe_estimate(estimate)} of {gigabytes(available)} free")
    is_smaller = batching.size < batch_size
    if is_smaller or (batching.gradient_checkpointing and not checkpointing):
        recomputing = ", and recomputes its activations" if batching.gradient_checkpointing else ""
        log.info(f"  To fit, a micro-batch has {plural(batching.size, 'row')}{recomputing}. The gradient is the same.")
    fitted = replace(
        state,
        micro_batch_limit=batching.size if is_smaller else None,
        gradient_checkpointing=batching.gradient_checkpointing,
    )
    return fitted, sum(estimate.values())
