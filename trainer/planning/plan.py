"""Decide what the user left open: the run's length, the batch size, the optimizer, compiling and memory."""

import logging
import math
from dataclasses import asdict, dataclass, field
from typing import Any

from ...base.errors import UserError
from ...device.precision import dtype_name
from ...device.runtime import Runtime
from ...formats.run import DataSize, Run, TrainerState
from ...formats.saved_model import SavedModel
from ...model.language_model import LanguageModel
from ..algorithm import S, Stage
from ..data import ChatData, TrainingData
from ..optimizer import OptimizerConfig
from ..settings import OptimizationSettings
from .fitting import fit_to_memory, memory_estimator
from .initialization import choose_embedding_init
from .memory import MicroBatching
from .optimization import adapted_blocks, choose_optimizer, epoch_cap
from .presets import has_size, preset_name
from .schedule import RunLength
from .speed import busy_batch_size, estimated_speed, measured_speed

log = logging.getLogger(__name__)

MIN_STEPS = 100  # Without a limit, a small file is repeated until it has given this many.
MANY_EPOCHS = 20
# Each validation of a timed run gets only this part of the tokens that there is time for.
VALIDATION_SHARE = 0.02
MIN_VAL_SAMPLES = 100
# Rollouts are not compiled, and their many shapes make compiling take several times as long. So it pays much later.
COMPILED_SHARE_WITH_ROLLOUTS = 0.1


@dataclass(frozen=True)
class Plan:
    """Everything that the loop needs to know, with no value left open."""

    length: RunLength
    expected_steps: float  # Under a time limit, this is an estimate.
    data: DataSize
    batch_size: int  # The rows in a micro-batch, unless memory forces fewer.
    batching: MicroBatching  # What fits in this rank's memory.
    estimated_memory: int
    optimizer: OptimizerConfig
    embedding_init: str | None = None  # None unless a new model is pretrained.
    val_samples: int | None = None  # How many held-out conversations to validate on, or None for all.
    num_validations: int = 1  # How often to validate, unless the user gave an interval.
    keep: str = "last"  # Which weights to save: "best" or "last".
    patience: int = 0  # 0 never stops a run early.
    stops_when_learned: bool = False
    epochs_are_capped: bool = False  # The user limited only the time, so the run also ends when the data is used up.
    seed: int = 0
    shard: bool = False
    use_compile: bool = False
    must_compile: bool = False  # The user asked for it, so a failure is an error.
    may_checkpoint_gradients: bool = True
    max_memory: float | None = None  # The gigabytes that the user allows.
    # The decisions as flags' values. run.json stores them, and a resumed run is given them.
    choices: dict[str, Any] = field(default_factory=dict)


def make_plan(
    stage: Stage[S, Any],
    asked: S,
    data: TrainingData,
    model: LanguageModel,
    world_size: int,
    base: SavedModel | None = None,
    run: Run | None = None,
) -> Plan:
    """Return the run's plan. A `run` that is under way has made its choices already, and they are in `asked`."""
    given, performance, flags = stage.optimization(asked), asked.performance, asked.flat()
    size, config, runtime = data.size, model.backbone.config, model.runtime
    minutes_to_plan = None if run else given.minutes
    speed = measured_speed(model, asked, size.row_length) if minutes_to_plan else estimated_speed(config, runtime)
    tokens_per_second = world_size * speed
    max_epochs = epoch_cap(stage, asked)
    run_tokens = min(
        planned_tokens(given, size, stage.epochs, world_size),
        60 * (given.minutes or math.inf) * tokens_per_second,
        (max_epochs or math.inf) * size.tokens,
    )

    batch_size, accumulation_steps = _choose_batch(given, stage, size, runtime, run_tokens, world_size)
    rows_per_step = run.rows_per_step if run else batch_size * accumulation_steps * world_size
    epochs = given.epochs
    if not given.has_limit:
        epochs = max(stage.epochs, math.ceil(MIN_STEPS / math.ceil(size.rows / rows_per_step)))
    length = RunLength(size.rows, rows_per_step, epochs or max_epochs, given.max_steps, given.minutes)
    expected_epochs = length.rows / size.rows if length.rows and not given.minutes else run_tokens / size.tokens
    if minutes_to_plan and not stage.is_pretraining and expected_epochs > MANY_EPOCHS:
        log.warning(
            f"There is time for about {expected_epochs:.0f} epochs of this data, enough to overfit it. "
            "Add data, or --epochs 4."
        )
    optimizer = choose_optimizer(stage, asked, data, model, length, expected_epochs)

    must_compile = bool(performance.use_compile) and "use_compile" in asked.explicit
    seconds = run_tokens / tokens_per_second * (COMPILED_SHARE_WITH_ROLLOUTS if data.needs.rollout_length else 1)
    use_compile, reason = choose_compile(performance.use_compile, must_compile, runtime, seconds)
    if not run or use_compile != performance.use_compile:
        log.info(f"Compile: {'on' if use_compile else 'off'} ({reason})")

    embedding_init = flags.get("embedding_init")
    if embedding_init is None and not run and stage.is_pretraining and asked.model.is_new:
        embedding_init = choose_embedding_init(asked, size.tokens, expected_epochs)
    val_samples = flags.get("val_samples")
    if val_samples is None and minutes_to_plan and isinstance(data, ChatData):
        val_samples = _choose_val_samples(60 * minutes_to_plan * tokens_per_second, data)
    keep = given.keep or ("best" if stage.is_pretraining else "last")
    stops_when_learned = flags.get("stop_when_learned", False)
    if stops_when_learned is None:
        stops_when_learned = not (given.epochs or given.max_steps or performance.shard)

    choices: dict[str, Any] = (
        asdict(optimizer) | _model_choices(asked, data, model, base) | {"system": data.source.settings.system}
    )
    choices |= {"optimizer": optimizer.name, "epochs": epochs, "max_steps": given.max_steps}
    choices |= {"batch_size": batch_size, "accumulation_steps": accumulation_steps, "use_compile": use_compile}
    choices |= {
        "embedding_init": embedding_init,
        "val_samples": val_samples,
        "keep": keep,
        "stop_when_learned": stops_when_learned,
        "patience": given.patience or 0,
    }
    log.info(
        f"Plan: {length}; batch size {batch_size}, accumulation steps {accumulation_steps}; {optimizer.name}, "
        f"learning rate {optimizer.learning_rate:g}, weight decay {optimizer.weight_decay:g}"
        + (f"; on each of {world_size} ranks" if world_size > 1 else "")
    )

    # A resumed run keeps its micro-batches as they were, unless they no longer fit.
    state, checkpointing = run.position if run else TrainerState(), performance.gradient_checkpointing
    if checkpointing is None and state.gradient_checkpointing:
        checkpointing = True
    estimator = memory_estimator(asked, config, runtime, data, world_size, bool(model.lineage.origin))
    batching, estimated_memory = fit_to_memory(estimator, model, state.micro_batch_size(batch_size), checkpointing)

    return Plan(
        length=length,
        expected_steps=expected_epochs * size.rows / rows_per_step,
        data=size,
        batch_size=batch_size,
        batching=batching,
        estimated_memory=estimated_memory,
        optimizer=optimizer,
        embedding_init=embedding_init,
        num_validations=_choose_num_validations(expected_epochs * size.rows, rows_per_step, data),
        val_samples=val_samples,
        keep=keep,
        patience=given.patience or 0,
        stops_when_learned=stops_when_learned,
        epochs_are_capped=max_epochs is not None,
        seed=given.seed,
        shard=performance.shard,
        use_compile=use_compile,
        must_compile=must_compile,
        may_checkpoint_gradients=performance.gradient_checkpointing is not False,
        max_memory=performance.max_memory,
        choices={name: value for name, value in choices.items() if name in flags},
    )


def _model_choices(asked: S, data: TrainingData, model: LanguageModel, base: SavedModel | None) -> dict[str, Any]:
    """Return what had to be decided before the data could be packed and the model built."""
    dtype = dtype_name(model.runtime.dtype)
    choices: dict[str, Any] = {"dtype": dtype, "max_seq_len": asked.optimization.max_seq_len or data.size.row_length}
    if asked.model.is_new and not has_size(asked.model):
        choices["preset"] = preset_name(model.backbone.config)
    if base and model.lora:
        adapter, _ = model.lora
        choices |= {"lora_rank": adapter.rank, "lora_alpha": adapter.alpha, "lora_dropout": adapter.dropout}
        choices |= {"lora_layers": adapted_blocks(asked, data, base), "base_dtype": asked.lora.base_dtype or dtype}
    return choices


def tokens_per_step(run_tokens: float) -> float:
    """Return the best batch size in tokens.

    It grows with about the square root of the run's length (Zhang et al. 2024; Bergsma et al. 2025).
    """
    return 1.6 * math.sqrt(run_tokens)


def planned_tokens(asked: OptimizationSettings, data: DataSize, default_epochs: int, world_size: int) -> float:
    """Return the number of tokens that the limits on epochs and steps allow. It is infinite if only time is limited."""
    if not asked.has_limit:
        return default_epochs * data.tokens
    limits = [math.inf]
    if asked.epochs:
        limits.append(asked.epochs * data.tokens)
    if asked.max_steps:
        if asked.batch_size:
            step_tokens: float = asked.batch_size * (asked.accumulation_steps or 1) * world_size * data.row_length
        else:  # This solves step_tokens = tokens_per_step(max_steps * step_tokens).
            step_tokens = max(1024, tokens_per_step(asked.max_steps) ** 2)
        limits.append(asked.max_steps * step_tokens)
    return min(limits)


def choose_compile(request: bool | None, required: bool, runtime: Runtime, run_seconds: float) -> tuple[bool, str]:
    """Return whether to compile, and the reason. `request` is None to have it decided.

    Compiling takes up to a minute with a cold cache. It gains about a tenth on a CPU, and much more on a GPU.
    """
    obstacle = runtime.capabilities.compile_obstacle
    pays_after = runtime.capabilities.compile_pays_after
    if required and obstacle:
        raise UserError(f"--use_compile 1 cannot work here: {obstacle}. Mend that, or pass --use_compile 0.")
    if request is False or (request and not obstacle):
        return request, "as asked"
    if obstacle:
        return False, obstacle
    if pays_after is None:
        return False, "not known to pay on this device"
    if run_seconds < pays_after:
        return False, "the run is too short to repay it"
    return True, "the run is long enough to repay it"


def _choose_batch(
    asked: OptimizationSettings,
    stage: Stage[Any, Any],
    data: DataSize,
    runtime: Runtime,
    run_tokens: float,
    world_size: int,
) -> tuple[int, int]:
    """Return each rank's micro-batch size and number of accumulation steps."""
    if asked.batch_size:
        return asked.batch_size, asked.accumulation_steps or 1
    best_rows = round(tokens_per_step(run_tokens) * data.rows / data.tokens)
    rows_per_rank = math.ceil(min(data.rows, max(stage.min_batch_size, best_rows)) / world_size)
    max_batch_size = busy_batch_size(runtime, data.largest_row)
    accumulation_steps = asked.accumulation_steps or math.ceil(rows_per_rank / max_batch_size)
    batch_size = max(1, min(max_batch_size, round(rows_per_rank / accumulation_steps)))
    return batch_size, accumulation_steps


def _choose_num_validations(rows: float, rows_per_step: int, data: TrainingData) -> int:
    """Validate often enough to draw a curve. Past five times, it may cost only about a twentieth of the training."""
    affordable = rows * 3 / 20 / max(1, data.held_out_size.rows)  # A row takes a third as long to validate as to train.
    return max(1, int(min(rows / rows_per_step / 20, max(5, affordable), 20)))


def _choose_val_samples(token_budget: float, data: ChatData) -> int | None:
    """Return how many held-out conversations a timed run can afford to validate on, or None if it can afford all."""
    held_out = data.held_out
    affordable = VALIDATION_SHARE * token_budget * held_out.num_records / max(1, held_out.tokens)
    count = max(MIN_VAL_SAMPLES, round(affordable))
    return count if count < held_out.num_records else None
