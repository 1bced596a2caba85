"""Run a stage from its settings: find the model and the data, make a plan, hand over to the loop, save the result."""

import logging
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from ..dataset.files import find_files
from ..device.compiler import choose_compile
from ..device.errors import UserError
from ..device.precision import dtype_name
from ..device.ranks import ALONE
from ..device.runtime import choose_device
from ..model.folder import LanguageModel
from ..model.lineage import Lineage, read_run
from ..model.reference import PUBLIC_MODEL, missing_model, open_model
from .algorithm import Algorithm, S, Stage
from .checkpoint import Position, restore_checkpoint
from .loop import Loop
from .optimizer import Optimizer
from .plan import complete, make_plan
from .progress import format_measures
from .resume import LENGTH, is_longer, resumed_settings
from .run_folder import RunFolder, describe_run
from .settings import ShapeSettings, TrainSettings
from .start import create_model, load_base, open_base, starting_tokenizer
from .trackers import check_trackers

log = logging.getLogger(__name__)

Run = dict[str, Any]  # What run.json holds.


def train(stage: Stage[S], settings: S) -> Run:
    began = time.perf_counter()
    choose_device(settings.device)
    check_trackers(settings)
    if settings.from_resume and settings.overwrite:
        raise UserError("--from_resume continues a run and --overwrite replaces it. Give one of them.")
    with RunFolder(settings) as folder:
        earlier = read_run(folder.path) if settings.from_resume else None
        if earlier and (folder.checkpoint or earlier["status"] == "finished"):
            return _resume(stage, settings, folder, earlier)
        if earlier:
            log.info(f"The run in {folder.path} has no checkpoint yet, so it starts again from its first step.")
            settings = resumed_settings(settings, earlier, {})
        elif settings.from_resume:
            log.info(f"There is no run to resume in {folder.path}, so one is started.")
        folder.check_replaceable()
        return _begin(stage, settings, folder, began)


def _begin(stage: Stage[S], settings: S, folder: RunFolder, began: float) -> Run:
    find_files([*settings.data_path, *settings.val_path])  # A mistyped path is the likeliest mistake.
    if not settings.data_path:
        log.info("No --data_path: using the generated starter data.")
        if not any(getattr(settings, name) for name in LENGTH):
            settings = settings.filled(**stage.starter_settings)
    _provide_models(stage, settings)
    base = open_base(stage, settings)
    algorithm = stage.prepare(_with_data(stage, settings), starting_tokenizer(settings, base, stage.reads))
    if base:
        settings, model = load_base(settings, base, algorithm.tokenizer, algorithm.data)
    else:
        settings, model = create_model(settings, algorithm.tokenizer, algorithm.data, stage)
    if settings.router_aux_loss_coef is not None and not model.transformer.config.num_experts:
        raise UserError("--router_aux_loss_coef balances experts, and this model has none. Leave it out.")
    length = None if model.lineage.origin else max(model.lineage.length or 0, algorithm.data.row_length)
    starter = model.lineage.starter and not settings.data_path
    model.lineage = algorithm.teaches(replace(model.lineage, starter=starter, length=length))
    _introduce(model, settings)
    settings = complete(settings, model, algorithm.data, stage, from_scratch=base is None)

    run = describe_run(stage.name, settings, model.lineage) | {
        "data": asdict(algorithm.data),
        "tokenizer": model.tokenizer.fingerprint,
    }
    folder.clear()
    folder.write(run)
    torch.manual_seed(settings.seed)
    return _run(model, algorithm, settings, folder, run, setup_seconds=time.perf_counter() - began)


def _resume(stage: Stage[S], settings: S, folder: RunFolder, run: Run) -> Run:
    if run["stage"] != stage.name:
        raise UserError(f"{folder.path} holds a {run['stage']} run, which `kindling {stage.name}` cannot resume.")
    saved = open_model(str((folder.checkpoint or folder.path).resolve()), settings.root)
    known = vars(saved.config) | {"use_moe": bool(saved.config.num_experts)}
    settings = resumed_settings(settings, run, known)
    if run["status"] == "finished" and not is_longer(settings, run, run["data"]["rows"]):
        log.info(
            f"The run in {folder.path} is already finished, at step {run['position']['step']}. Nothing was changed."
        )
        return run
    if folder.checkpoint is None:
        raise UserError(f"{folder.path} has lost its checkpoints. Start a new run from it with --from_weight instead.")
    algorithm = stage.prepare(_with_data(stage, settings), saved.tokenizer)
    if asdict(algorithm.data) != run["data"]:
        raise UserError(
            f"The data is not what the run in {folder.path} was started on, or its reference or teacher is not. "
            "Restore it, or start a new run."
        )
    settings, model = load_base(settings, saved, algorithm.tokenizer, algorithm.data)
    _introduce(model, settings)
    choose_compile(settings.use_compile, model.runtime, 0)
    run |= describe_run(stage.name, settings, model.lineage)
    run.pop("after", None)
    folder.write(run)
    return _run(model, algorithm, settings, folder, run)


def _run(
    model: LanguageModel,
    algorithm: Algorithm[Any],
    settings: TrainSettings,
    folder: RunFolder,
    run: Run,
    setup_seconds: float = 0,
) -> Run:
    plan, position = make_plan(settings, algorithm.data), Position()
    optimizer = Optimizer(model, settings, algorithm.companion(model))
    if folder.checkpoint:
        position = restore_checkpoint(folder.checkpoint, model, optimizer)
        folder.trim_logs(position.step)
        log.info(f"Resuming from step {position.step}.")
    if plan.compile:
        for block in model.transformer.layers:
            block.compile()  # The blocks are alike, so one compilation serves them all.
    run["device"] = {
        "device": str(model.runtime.device),
        "name": model.runtime.name,
        "dtype": dtype_name(model.runtime.dtype),
    }
    run.setdefault("setup_seconds", setup_seconds)
    Loop(model, algorithm, optimizer, settings, plan, folder, run, position, ALONE).train()

    model.save(folder.path)
    run |= {"status": "finished", "position": asdict(position), "peak_memory": model.runtime.peak_memory()}
    run["lineage"] = asdict(_with_stage(model.lineage, run))
    folder.write(run)
    _conclude(run, folder.path)
    return run


def _provide_models(stage: Stage[S], settings: S) -> None:
    """A default model that is missing is made from the starter data, if this run is on the starter data too."""
    for flag, maker in stage.made_by.items():
        name = getattr(settings, flag)
        missing = missing_model(name, settings.root) if name == maker.settings().save_weight else None
        if missing and settings.data_path:
            raise UserError(
                f"{missing}\nChoose a model for --{flag}:\n"
                f"  --{flag} {PUBLIC_MODEL}   a public model that already speaks\n"
                f"  kindling {maker.name} --data_path YOUR_DATA   first, to make your own"
                + "\n  --from_weight none   a new model that learns from this data alone"
                * (maker.name == "pretrain")
            )
        if missing:
            log.info(f"There is no {name} model yet, so it is first made from the starter data.")
            handed_on = ("save_dir", "device", "dtype", "seed", *(field.name for field in ShapeSettings.fields()))
            given = {key: value for key in handed_on if (value := getattr(settings, key)) != name}
            train(maker, maker.settings(**given))


def _with_data(stage: Stage[S], settings: S) -> S:
    if settings.data_path:
        return settings
    if stage.starter_held_out and not settings.val_path and settings.val_fraction is None:
        settings = replace(settings, val_path=(str(stage.starter_held_out(settings.root)),))
    return replace(settings, data_path=(str(stage.starter_data(settings.root)),))


def _introduce(model: LanguageModel, settings: TrainSettings) -> None:
    model.transformer.recompute = settings.gradient_checkpointing
    log.info(f"Model: {model.transformer.config}")
    log.info(f"Device: {model.runtime}")


def _with_stage(lineage: Lineage, run: Run) -> Lineage:
    data = [path if path.startswith("hf://") else Path(path).name for path in run["settings"]["data_path"]] or [
        "Kindling's generated starter data"
    ]
    summary = {
        "stage": run["stage"],
        "data": data,
        "steps": run["position"]["step"],
        "tokens": run["position"]["tokens"],
    }
    return replace(lineage, stages=[*lineage.stages, summary | {"before": run["before"], "after": run["after"]}])


def _conclude(run: Run, path: Path) -> None:
    position = run["position"]
    steps, tokens, seconds = position["step"], position["tokens"], position["seconds"]
    log.info(f"Saved {path}: {steps:,} steps, {tokens:,} tokens in {seconds:.0f} s ({tokens / seconds:,.0f} tokens/s)")
    if run["after"]:
        log.info(f"Held out, before -> after: {format_measures(run['after'], run['before'])}")
    if run["after"].get("val_loss", 0) > run["before"].get("val_loss", 0):
        log.warning(
            "The held-out loss rose, so the model memorised more than it learnt. Try more data, or fewer --epochs."
        )
