"""A run goes one way: what was asked -> data and model -> plan -> loop -> record."""

import logging
import time
from dataclasses import replace
from pathlib import Path

import torch

from ..base.extras import installed_versions
from ..base.interrupt import Interrupted, StopSignals, deferring_signals
from ..base.wording import plural
from ..device.choice import choose_device
from ..device.distributed.sharding import shard
from ..device.distributed.world import SINGLE_PROCESS, World
from ..device.memory import reset_peak_memory
from ..device.precision import dtype_name
from ..device.training import awake
from ..eval.trained_on import read_trained_on, write_trained_on
from ..formats.run import Run
from ..formats.saved_model import SavedModel
from ..model.language_model import LanguageModel
from .algorithm import D, S, Stage
from .data import ChatData
from .loop import Loop
from .optimizer import Optimizer
from .planning.initialization import init_from_cooccurrence
from .planning.plan import Plan, make_plan
from .replay import Replay, ReplayChoice, choose_replay, prepare_replay, without_warm_up
from .run.checkpoint import restore_checkpoint
from .run.data_sample import draw_sample, read_sample, read_taught, warn_of_conflicts
from .run.folder import NO_RECIPE, RecipeStep, RunFolder
from .run.logs import trim_logs
from .run.monitor import Monitor
from .run.progress import log_summary
from .run.start import Start, check_settings, find_start
from .run.validation import Validator
from .source import choose_source
from .starter import missing_stages
from .starting_model import build_model, open_base

log = logging.getLogger(__name__)


@awake()
def train(stage: Stage[S, D], asked: S, world: World = SINGLE_PROCESS, recipe: RecipeStep = NO_RECIPE) -> None:
    """Train a model, and save it with its run.json."""
    started = time.perf_counter()
    reset_peak_memory(choose_device(asked.hardware.device))
    check_settings(asked, world)
    if not world.is_main:
        _follow_main_rank(stage, asked, world)
        return

    with RunFolder(asked.output, recipe.remade) as folder:
        start = find_start(stage, asked, folder, world.size)
        if start is None:
            folder.commit()
            world.broadcast((None, folder.path))
            return
        for earlier_stage, its_settings in () if start.run else missing_stages(start.settings):
            train(earlier_stage, its_settings)

        stage = stage.variant(start.settings)
        base, data, model, plan = _prepare(stage, start, world)

        # A run that is under way has its sample and what it rehearses in its folder.
        sample, replay = None, ReplayChoice(start.settings.flat().get("replay") or 0)
        if not start.checkpoint:
            taught = without_warm_up(read_taught(base.path), data.opening) if base else []
            sample = draw_sample(data.source.settings, stage.record_type, data.text_hashes, taught)
            if isinstance(data, ChatData) and data.corpus.by_heart:
                warn_of_conflicts(sample.new)
            replay = choose_replay(start.settings, stage.record_type, base, data, sample)
        if replay.share and base and model.lineage.labels and model.lineage.system == base.lineage.system:
            model.lineage = replace(model.lineage, labels=[*dict.fromkeys(model.lineage.labels + base.lineage.labels)])

        run = start.run or Run(stage.name, "training", model.lineage)
        if not start.run:
            run.tunes_chat_model = bool(base and base.lineage.chats)
        choices = plan.choices | ({"replay": replay.share} if "replay" in asked.flags() else {})
        runtime = model.runtime
        run = replace(
            run,
            lineage=model.lineage,
            settings=start.settings.flat() | choices,
            versions=installed_versions(),
            recipe=recipe.provenance or run.recipe,
            data=data.size,
            held_out=data.held_out_size,
            tokenizer=model.tokenizer.fingerprint,
            rows_per_step=plan.length.rows_per_step,
            device={"device": str(runtime.device), "name": runtime.name, "dtype": dtype_name(runtime.dtype)},
            ranks=world.size,
            estimated_memory=plan.estimated_memory,
        )
        trained_on = read_trained_on(base.path) if base else None
        work_folder = folder.resume(run) if start.checkpoint else folder.begin(run)
        write_trained_on(work_folder, data.text_hashes, trained_on)
        if sample:
            sample.write(work_folder)
            prepare_replay(replay, sample, model, plan, work_folder)
            run.setup_seconds = time.perf_counter() - started
        start = replace(start, run=run)
        world.broadcast((start, work_folder))

        with deferring_signals() as signals:
            _run_loop(stage, start, data, model, plan, work_folder, signals, world)
            folder.commit()
            log_summary(run, folder.path)
        world.broadcast(None)
        if signals.received:  # It came too late to stop this run, but a recipe that started it should stop.
            raise Interrupted(signals.received, "Stopped. The run had finished, and its model is saved.")


def _prepare(stage: Stage[S, D], start: Start[S], world: World) -> tuple[SavedModel | None, D, LanguageModel, Plan]:
    """Read the data, load or create the model, and decide all that the user left open."""
    asked = start.settings
    base = open_base(stage, asked, start.checkpoint)
    data = stage.read_data(asked, choose_source(stage, asked, base, is_resumed=start.checkpoint is not None))
    start.check_data(data)
    model = build_model(stage, asked, base, data, world.size)
    plan = make_plan(stage, asked, data, model, world.size, base, start.run)
    if plan.val_samples and isinstance(data, ChatData):
        data.limit_validation(plan.val_samples)
    return base, data, model, plan


def _run_loop(
    stage: Stage[S, D],
    start: Start[S],
    data: D,
    model: LanguageModel,
    plan: Plan,
    folder: Path,
    signals: StopSignals,
    world: World,
) -> None:
    """Set up the algorithm and the optimizer, train, and save the model in `folder`."""
    assert start.run
    run, state = start.run, start.run.position
    if plan.embedding_init == "cooccurrence" and not start.checkpoint:
        started = time.perf_counter()
        init_from_cooccurrence(model, data, plan.seed, world)
        run.setup_seconds += world.broadcast(time.perf_counter() - started)  # A timed run's ranks share one clock.

    sizes, checkpointing = zip(*world.all_gather(plan.batching), strict=True)  # The rank with least memory decides.
    state.micro_batch_limit = min(sizes) if min(sizes) < plan.batch_size else None
    state.gradient_checkpointing = model.backbone.gradient_checkpointing = any(checkpointing)
    if state.micro_batch_limit or (any(checkpointing) and not start.settings.performance.gradient_checkpointing):
        recomputing = ", and recomputes its activations" if any(checkpointing) else ""
        log.info(f"  To fit, a micro-batch has {plural(min(sizes), 'row')}{recomputing}. The gradient is the same.")
    if plan.shard:
        shard(model.backbone, model.backbone.blocks, model.runtime.device, world)
    torch.manual_seed(plan.seed + world.rank)

    algorithm = stage.algorithm(start.settings, data, model, world)
    optimizer = Optimizer(model, plan.optimizer, world, algorithm.value_head)
    if start.checkpoint:
        restore_checkpoint(start.checkpoint, model, optimizer, world)
        if world.is_main:
            trim_logs(folder, state.step)
        log.info(f"Resuming from step {state.step}.")

    validator = Validator(plan, model, data, algorithm, read_sample(folder), run, folder, world)
    replay = Replay(model, plan, share, folder, world) if (share := run.settings.get("replay")) else None
    loop = Loop(plan, model, algorithm, optimizer, state, world, replay)
    loop.run(Monitor(start.settings, validator, optimizer, signals))
    if optimizer.average:
        optimizer.average.swap()
    validator.save_model()


def _follow_main_rank(stage: Stage[S, D], asked: S, world: World) -> None:
    """Wait while the main rank builds the caches and makes every choice. Then join its run, as a resumed run would."""
    start: Start[S] | None
    start, work_folder = world.broadcast((None, Path()))
    if start and start.run:
        start = replace(
            start, settings=start.settings.updated(**start.run.settings | {"device": asked.hardware.device})
        )
        stage = stage.variant(start.settings)
        _, data, model, plan = _prepare(stage, start, world)
        with deferring_signals() as signals:
            _run_loop(stage, start, data, model, plan, work_folder, signals, world)
        world.broadcast(None)  # This waits until the main rank has saved the model.
