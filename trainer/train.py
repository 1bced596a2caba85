"""A run goes one way: settings -> data and model -> plan -> loop -> saved model."""

import logging
import time
from dataclasses import replace

import torch

from ..base.interrupt import Interrupted, StopSignals, deferring_signals
from ..device.choice import choose_device
from ..device.distributed.sharding import shard
from ..device.distributed.world import SINGLE_PROCESS, World
from ..device.memory import reset_peak_memory
from ..device.training import awake
from ..eval.trained_on import read_trained_on, write_trained_on
from ..formats.saved_model import SavedModel
from ..model.language_model import LanguageModel
from .algorithm import D, S, Stage
from .data import ChatData
from .loop import Loop
from .monitoring.monitor import Monitor
from .monitoring.validation import Validator
from .optimizer import Optimizer
from .planning.fitting import fit_to_memory
from .planning.initialization import init_from_cooccurrence
from .planning.narrow_task import with_narrow_task_defaults
from .planning.plan import Plan, decided_settings, make_plan
from .run.checkpoint import read_state, restore_checkpoint
from .run.data_sample import save_data_sample
from .run.folder import RunFolder, RunLog
from .run.record import NO_RECIPE, RecipeStep, Run, describe_run, describe_training
from .run.start import Start, check_settings, find_start
from .run.starter import missing_stages, with_starter_data
from .run.summary import log_summary, save_model
from .run.system_prompt import with_system_prompt
from .starting_model import build_model, open_base, starting_tokenizer

log = logging.getLogger(__name__)


@awake()
def train(stage: Stage[S, D], settings: S, world: World = SINGLE_PROCESS, recipe: RecipeStep = NO_RECIPE) -> Run:
    """Train and save a model, and return the contents of its run.json."""
    started = time.perf_counter()
    reset_peak_memory(choose_device(settings.hardware.device))
    check_settings(settings, world)
    if not world.is_main:
        return _follow_main_rank(stage, settings, world)

    with RunFolder(settings.output, recipe.remade) as folder:
        start = find_start(stage, settings, folder, world.size)
        if start.run and start.is_finished:
            folder.commit()
            world.broadcast((start, folder.path))
            return start.run
        if not start.run:
            for earlier_stage, its_settings in missing_stages(start.settings):
                train(earlier_stage, its_settings)

        base = open_base(stage, start.settings, start.checkpoint)
        start = replace(start, settings=with_system_prompt(stage, start.settings, base))
        decided, data, model, plan = _prepare(stage, start, base, world)
        run = (start.run or {}) | describe_run(stage.name, decided, model.lineage, recipe)
        run |= describe_training(data, model, plan.length.rows_per_step, world.size)
        run.setdefault("setup_seconds", time.perf_counter() - started)
        run.setdefault("tunes_chat_model", bool(base and base.lineage.chats))
        trained_on = read_trained_on(base.path) if base else None
        work_folder = folder.resume(run) if start.checkpoint else folder.begin(run)
        write_trained_on(work_folder, data.text_hashes, trained_on)
        save_data_sample(with_starter_data(stage, decided), stage.record_type, work_folder)
        start = replace(start, settings=decided, run=run)
        world.broadcast((start, work_folder))

        with deferring_signals() as signals:
            run = _run_loop(stage, start, data, model, plan, RunLog(work_folder), signals, world)
            folder.commit()
            log_summary(run, folder.path)
        world.broadcast(run)
        if signals.received:  # It came too late to stop this run, but a recipe that started it should stop.
            raise Interrupted(signals.received, "Stopped. The run had finished, and its model is saved.")
        return run


def _prepare(
    stage: Stage[S, D], start: Start[S], base: SavedModel | None, world: World
) -> tuple[S, D, LanguageModel, Plan]:
    """Read the data, load or create the model, and decide all that the user left open."""
    settings = start.settings
    tokenizer = base.tokenizer if base and start.run else starting_tokenizer(settings, base, stage.record_type)

    data = stage.read_data(with_starter_data(stage, settings), tokenizer)
    if base and data.size.row_length > base.config.max_position_embeddings and not base.config.can_extend_context:
        settings = settings.updated(max_seq_len=base.config.max_position_embeddings)
        log.info(f"The model's context is only {base.config.max_position_embeddings:,} tokens, so rows are cut to it.")
        data = stage.read_data(with_starter_data(stage, settings), tokenizer)
    start.check_data(data)
    if not start.run:
        settings = with_narrow_task_defaults(settings, base, data)

    model = build_model(stage, settings, base, data, world.size)
    plan = make_plan(stage, settings, data, model, world.size, start.rows_per_step)
    if plan.val_samples and isinstance(data, ChatData):
        data.limit_validation(plan.val_samples)
    return decided_settings(settings, data, model, plan), data, model, plan


def _run_loop(
    stage: Stage[S, D],
    start: Start[S],
    data: D,
    model: LanguageModel,
    plan: Plan,
    run_log: RunLog,
    signals: StopSignals,
    world: World,
) -> Run:
    """Set up the algorithm and the optimizer, train, and save the model in the log's folder."""
    settings, run = start.settings, start.run
    assert run
    state = read_state(start.checkpoint)
    if start.is_extension:
        state = replace(state, cooldown=None, validations_since_best=0)
    if plan.embedding_init == "cooccurrence" and not start.checkpoint:
        started = time.perf_counter()
        init_from_cooccurrence(model, data, plan.seed, world)
        run["setup_seconds"] += time.perf_counter() - started
    state, run["estimated_memory"] = fit_to_memory(settings, data, model, plan.batch_size, state, world)
    model.backbone.gradient_checkpointing = state.gradient_checkpointing
    if plan.shard:
        shard(model.backbone, model.backbone.blocks, model.runtime.device, world)
    torch.manual_seed(plan.seed + world.rank)

    algorithm = stage.algorithm(settings, data, model, world)
    optimizer = Optimizer(model, plan.optimizer, world, algorithm.value_head)
    if start.checkpoint:
        restore_checkpoint(start.checkpoint, model, optimizer, world)
        run_log.trim(state.step)
        log.info(f"Resuming from step {state.step}.")

    validator = Validator(plan, model, data, algorithm, state, run_log, run, world)
    Loop(plan, model, algorithm, optimizer, state, world).run(Monitor(settings, validator, optimizer, signals))
    if optimizer.average:
        optimizer.average.swap()
    return save_model(validator)


def _follow_main_rank(stage: Stage[S, D], settings: S, world: World) -> Run:
    """Wait while the main rank builds the caches and makes every choice, and then train with its settings."""
    start, work_folder = world.broadcast((Start(settings), settings.output.folder))
    assert start.run
    if start.is_finished:
        return start.run
    start = replace(start, settings=start.settings.updated(device=settings.hardware.device))
    base = open_base(stage, start.settings, start.checkpoint)
    _, data, model, plan = _prepare(stage, start, base, world)
    with deferring_signals() as signals:
        run = _run_loop(stage, start, data, model, plan, RunLog(work_folder, is_writer=False), signals, world)
    return world.broadcast(run)
