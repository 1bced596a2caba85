"""Decide what the user left open: the run's length, the batch size, the optimizer, its learning rate, and compiling."""

import logging
import math
from dataclasses import dataclass
from typing import Any

from ...base.errors import UserError
from ...base.wording import plural
from ...device.precision import dtype_name
from ...device.runtime import Runtime
from ...model.language_model import LanguageModel
from ..algorithm import S, Stage
from ..data import ChatData, DataSize, TrainingData
from ..optimizer import OptimizerConfig
from ..settings import OptimizationSettings, RepetitionSettings
from .initialization import choose_embedding_init
from .optimization import choose_optimizer
from .repetition import max_useful_epochs
from .schedule import RunLength
from .shape import has_size, preset_name
from .speed import busy_batch_size, estimated_speed, measured_speed

log = logging.getLogger(__name__)

MIN_STEPS = 100  # Without a limit, a small file is repeated until it has given this many.
MANY_EPOCHS = 20
# Each validation of a timed run gets only this part of the tokens that there is time for.
VALIDATION_SHARE = 0.02
MIN_VAL_SAMPLES = 100


@dataclass(frozen=True)
class Plan:
    """Everything that the loop needs to know, with no value left open."""

    length: RunLength
    batch_size: int  # The rows in a micro-batch, unless memory forces fewer.
    accumulation_steps: int
    optimizer: OptimizerConfig
    embedding_init: str | None  # None unless a new model is pretrained.
    num_validations: int  # How often to validate, unless the user gave an interval.
    val_samples: int | None  # How many held-out conversations to validate on, or None for all.
    keep: str  # Which weights to save: "best" or "last".
    patience: int  # 0 never stops a run early.
    epochs_are_capped: bool  # The user limited only the time, so the run also ends when the data is used up.
    seed: int
    shard: bool
    use_compile: bool
    must_compile: bool  # The user asked for it, so a failure is an error.
    may_checkpoint_gradients: bool
    max_memory: float | None  # The gigabytes that the user allows.

    def __str__(self) -> str:
        limits = []
        if self.length.steps:
            limits.append(plural(self.length.steps, "step"))
        if self.length.minutes:
            limits.append(f"{self.length.minutes:.4g} minutes")
        return (
            f"{' or '.join(limits)}; batch size {self.batch_size}, accumulation steps {self.accumulation_steps}; "
            f"{self.optimizer.name}, learning rate {self.optimizer.learning_rate:g}, "
            f"weight decay {self.optimizer.weight_decay:g}"
        )


def make_plan(
    stage: Stage[S, Any],
    settings: S,
    training_data: TrainingData,
    model: LanguageModel,
    world_size: int,
    rows_per_step: int | None = None,
) -> Plan:
    """Return the run's plan. A run that is under way gives its `rows_per_step`, and its settings have no gaps."""
    asked = settings.optimization
    data = training_data.size
    is_new_run = rows_per_step is None
    tokens_per_second = world_size * estimated_speed(model.backbone.config, model.runtime)
    if asked.minutes and is_new_run:
        tokens_per_second = world_size * measured_speed(model, settings, data.row_length)
    epoch_cap = _epoch_cap(stage, settings)
    run_tokens = min(
        planned_tokens(asked, data, stage.epochs, world_size),
        60 * (asked.minutes or math.inf) * tokens_per_second,
        (epoch_cap or math.inf) * data.tokens,
    )

    batch_size, accumulation_steps = _choose_batch(asked, stage, data, model.runtime, run_tokens, world_size)
    rows_per_step = rows_per_step or batch_size * accumulation_steps * world_size
    epochs = asked.epochs or epoch_cap
    if not asked.has_limit:
        epochs = max(stage.epochs, math.ceil(MIN_STEPS / math.ceil(data.rows / rows_per_step)))
    length = RunLength(data.rows, rows_per_step, epochs, asked.max_steps, asked.minutes)
    expected_epochs = length.rows / data.rows if length.rows and not asked.minutes else run_tokens / data.tokens
    if asked.minutes and is_new_run and not stage.is_pretraining:
        _warn_of_many_epochs(expected_epochs)

    performance = settings.performance
    must_compile = bool(performance.use_compile) and "use_compile" in settings.explicit
    use_compile, reason = choose_compile(
        performance.use_compile, must_compile, model.runtime, run_tokens / tokens_per_second
    )
    if is_new_run or use_compile != performance.use_compile:
        log.info(f"Compile: {'on' if use_compile else 'off'} ({reason})")

    val_samples = settings.flat().get("val_samples")
    if val_samples is None and asked.minutes and is_new_run and isinstance(training_data, ChatData):
        val_samples = _choose_val_samples(60 * asked.minutes * tokens_per_second, training_data)

    # The other ranks, and a resumed run, find the choice in their settings.
    embedding_init = settings.flat().get("embedding_init")
    if embedding_init is None and is_new_run and stage.is_pretraining and settings.model.is_new:
        embedding_init = choose_embedding_init(settings, data.tokens, expected_epochs)

    plan = Plan(
        length=length,
        batch_size=batch_size,
        accumulation_steps=accumulation_steps,
        optimizer=choose_optimizer(stage, settings, model, length, expected_epochs),
        embedding_init=embedding_init,
        num_validations=_choose_num_validations(expected_epochs * data.rows, rows_per_step, training_data),
        val_samples=val_samples,
        keep=asked.keep or ("best" if stage.is_pretraining else "last"),
        patience=asked.patience or 0,
        epochs_are_capped=epoch_cap is not None,
        seed=asked.seed,
        shard=performance.shard,
        use_compile=use_compile,
        must_compile=must_compile,
        may_checkpoint_gradients=performance.gradient_checkpointing is not False,
        max_memory=performance.max_memory,
    )
    log.info(f"Plan: {plan}" + (f"; on each of {world_size} ranks" if world_size > 1 else ""))
    return plan


def decided_settings(settings: S, data: TrainingData, model: LanguageModel, plan: Plan) -> S:
    """Return the settings with every automatic choice filled in, as run.json stores them and a resume reuses them."""
    dtype = dtype_name(model.runtime.dtype)
    choices: dict[str, Any] = {
        "dtype": dtype,
        "max_seq_len": settings.optimization.max_seq_len or data.size.row_length,
        "epochs": None if plan.epochs_are_capped else plan.length.epochs,
        "batch_size": plan.batch_size,
        "accumulation_steps": plan.accumulation_steps,
        "optimizer": plan.optimizer.name,
        "learning_rate": plan.optimizer.learning_rate,
        "weight_decay": plan.optimizer.weight_decay,
        "keep": plan.keep,
        "patience": plan.patience,
        "use_compile": plan.use_compile,
    }
    if RepetitionSettings.flags().keys() <= settings.flags().keys():
        choices["decay_embeddings"] = plan.optimizer.decay_embeddings
        choices["average_weights"] = plan.optimizer.average_weights
    if plan.embedding_init:
        choices["embedding_init"] = plan.embedding_init
    if plan.val_samples:
        choices["val_samples"] = plan.val_samples
    if settings.model.is_new and not has_size(settings.model):
        choices["preset"] = preset_name(model.backbone.config)
    if model.lora:
        adapter, _ = model.lora
        choices |= {"lora_rank": adapter.rank, "lora_alpha": adapter.alpha, "lora_dropout": adapter.dropout}
        choices["base_dtype"] = settings.lora.base_dtype or dtype
    return settings.updated(**choices)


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


def _epoch_cap(stage: Stage[S, Any], settings: S) -> int | None:
    """Return the epochs after which a pretraining run that only time limits has nothing more to gain."""
    asked = settings.optimization
    only_time_limits = asked.minutes and not (asked.epochs or asked.max_steps)
    if stage.is_pretraining and only_time_limits and asked.keep != "last":
        return max_useful_epochs(settings.model.is_new)
    return None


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


def _warn_of_many_epochs(epochs: float) -> None:
    if epochs > MANY_EPOCHS:
        log.warning(
            f"There is time for about {epochs:.0f} epochs of this data, enough to overfit it. Add data, or --epochs 4."
        )
