"""The model that a run starts from: a saved one, checked against the flags, or a new one."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from ..base.errors import UserError
from ..dataset.layouts.labels import LABEL_LAYOUT
from ..device.precision import dtype_name
from ..device.runtime import Runtime
from ..formats.adapter import Adapter
from ..formats.config import TASK_NAMES, Config
from ..formats.gguf.support import gguf_obstacle
from ..formats.lineage import Lineage
from ..formats.lookup import PUBLIC_MODEL, open_model
from ..formats.run import read_run
from ..formats.saved_model import SavedModel
from ..model.language_model import LanguageModel
from ..model.loading import load_frozen, load_saved
from ..model.lora import new_adapter, select_layers
from ..model.transformer import new_model
from .algorithm import Stage
from .data import PackedData, TrainingData
from .planning.fitting import memory_estimator, require_memory
from .planning.optimization import adapted_blocks
from .planning.size import choose_config
from .settings import TrainSettings
from .untrained_tokens import warn_of_untrained_marks

log = logging.getLogger(__name__)

C = TypeVar("C", bound=Config)


def open_base(stage: Stage[Any, Any], settings: TrainSettings, checkpoint: Path | None) -> SavedModel | None:
    """Find the weights to start from, without loading them. Return None for a model that is trained from scratch."""
    if checkpoint:
        return open_model(str(checkpoint.resolve()), settings.output.root)
    if settings.model.is_new:
        return None
    base = open_model(settings.model.from_weight, settings.output.root, settings.model.tokenizer)
    if settings.optimization.router_aux_loss_coef is not None and not base.config.reports_routing:
        raise UserError(f"--router_aux_loss_coef is not supported for {base.config.model_type}. Leave it out.")
    context = base.config.max_position_embeddings
    if (settings.optimization.max_seq_len or 0) > context and not base.config.can_extend_context:
        raise UserError(f"--max_seq_len is more than this model's context. Give at most {context}.")
    if base.lineage.starter and settings.data.data_path:
        log.warning(f"{base.path} is a toy made from the starter data. For real use, try --from_weight {PUBLIC_MODEL}.")
    if base.config.task == "text" and stage.task != "text":
        return base.with_head(stage.task)
    return base.require(stage.task)


def build_model(
    stage: Stage[Any, Any], settings: TrainSettings, base: SavedModel | None, data: TrainingData, world_size: int
) -> LanguageModel:
    """Load or create the model on the device."""
    if base:
        config, runtime = _fit_to_run(base.config, settings, data, world_size, is_external=bool(base.lineage.origin))
        if settings.lora.lora_rank and isinstance(data, PackedData) and data.corpus.is_chat:
            warn_of_untrained_marks(base, data.tokenizer, data.corpus.stats.features)
        model = _load(settings, replace(base, config=config, tokenizer=data.tokenizer), data, runtime)
    else:
        shape = replace(choose_config(stage, settings, data, world_size), task=stage.task)
        shape, runtime = _fit_to_run(shape, settings, data, world_size, is_external=False)
        backbone = new_model(shape, settings.optimization.seed).to(runtime.device)
        model = LanguageModel(backbone, data.tokenizer, runtime, Lineage(starter=_has_starter_tokenizer(settings)))
    model.lineage = _lineage_after_training(model.lineage, settings, data)
    _describe(model)
    return model


def _fit_to_run(
    config: C, settings: TrainSettings, data: TrainingData, world_size: int, is_external: bool
) -> tuple[C, Runtime]:
    """Return the config with room for the data's rows, and its runtime. Refuse it, unloaded, if it cannot fit."""
    if settings.optimization.router_aux_loss_coef is not None and not config.num_experts:
        raise UserError("--router_aux_loss_coef balances experts, and this model has none. Leave it out.")
    config = replace(config, max_position_embeddings=max(config.max_position_embeddings, data.size.row_length))
    runtime = settings.hardware.runtime(config.hidden_size)
    runtime = runtime.proved_for(config.hidden_size, config.intermediate_size, training=True)
    estimator = memory_estimator(settings, config, runtime, data, world_size, is_external)
    require_memory(estimator, settings.performance.gradient_checkpointing)
    return config, runtime


def _describe(model: LanguageModel) -> None:
    """Say what the model is, what was measured on loading it, and what can be done with it once it is saved."""
    config = model.backbone.config
    log.info(f"Model: {config}")
    if measured := model.backbone.describe_training():
        log.info(measured)
    if config.text_model_of:
        log.info(f"Only the text model of this {config.text_model_of} checkpoint is tuned and saved.")
    if not config.has_stock_class:
        log.warning(
            f"transformers has no class for {TASK_NAMES[config.task]} of {config.model_type}, "
            "so only Kindling will load this one."
        )
    log.info(f"Device: {model.runtime}")
    if model.lineage.origin and config.task == "text" and (obstacle := gguf_obstacle(config, model.tokenizer)):
        log.warning(
            f"`kindling export` cannot make a GGUF file of this model: {obstacle}. It can write a folder with "
            "--format transformers, which llama.cpp's own convert_hf_to_gguf.py may take."
        )


def _load(settings: TrainSettings, base: SavedModel, data: TrainingData, runtime: Runtime) -> LanguageModel:
    """Load the weights for training. Without LoRA, an adapter that the base has is merged into them."""
    if not settings.lora.lora_rank:
        return load_saved(base.merged(), runtime, torch.float32)
    adapter = _choose_adapter(settings, base, adapted_blocks(settings, data, base))
    model = load_frozen(replace(base, adapter=adapter), runtime, settings.lora.base_dtype)
    log.info(
        f"LoRA: rank {adapter.rank} on {len(adapter.matrices)} matrices, {adapter.parameters:,} parameters; "
        f"the base is stored in {settings.lora.base_dtype or dtype_name(model.runtime.dtype)}"
    )
    return model


def _choose_adapter(settings: TrainSettings, base: SavedModel, num_blocks: int | None) -> Adapter:
    """Return the base's own adapter if it has one, after checking that the flags describe it. Else make a new one."""
    lora = settings.lora
    targets = (lora.lora_targets or "").replace(",", " ").split()
    layers = select_layers(base.config, targets, num_blocks)
    if num_blocks != lora.lora_layers:
        total = base.config.num_hidden_layers
        log.info(f"The task is narrow, so LoRA adapts the last {num_blocks} of {total} blocks.")
    existing = base.adapter
    if existing is None:
        if base.config.num_experts:
            log.info("In a mixture of experts, LoRA leaves the experts as they are.")
        alpha = lora.lora_alpha or 2 * lora.lora_rank
        dropout = lora.lora_dropout or 0
        return new_adapter(base.config, layers, lora.lora_rank, alpha, dropout, settings.optimization.seed)

    same_layers = set(layers) == set(existing.matrices)
    matches = {
        "lora_rank": lora.lora_rank == existing.rank,
        "lora_alpha": lora.lora_alpha in (None, existing.alpha),
        "lora_targets": same_layers or not lora.lora_targets,
        "lora_layers": same_layers or not lora.lora_layers,
    }
    given = settings.given()
    for flag, is_match in matches.items():
        if flag in given and not is_match:
            raise UserError(
                f"--{flag} does not describe the adapter {base.path}, of rank {existing.rank}, which this run would "
                "go on training. Leave it out, or merge that adapter first: kindling export --format transformers"
            )
    return existing if lora.lora_dropout is None else replace(existing, dropout=lora.lora_dropout)


def _lineage_after_training(lineage: Lineage, settings: TrainSettings, data: TrainingData) -> Lineage:
    length = None if lineage.origin else max(lineage.length or 0, data.size.row_length)
    starter = lineage.starter and not settings.data.data_path
    system = lineage.choose_system(data.source.settings.system)
    # Tools from earlier stages would add text to a new task's prompts that its training never had.
    is_new_task = system not in (None, lineage.system) or _is_label_table(data)
    tools = [] if is_new_task else lineage.tools
    trained = data.trained_lineage(replace(lineage, starter=starter, length=length, system=system, tools=tools))
    if dropped := [name for name in lineage.tools if name not in trained.tools]:
        log.info(f"This task has no use for {', '.join(dropped)}, so chat will offer that only with --tools 1.")
    return trained


def _is_label_table(data: TrainingData) -> bool:
    return isinstance(data, PackedData) and all(name.startswith(LABEL_LAYOUT) for name in data.corpus.stats.layouts)


def _has_starter_tokenizer(settings: TrainSettings) -> bool:
    """Return False if the run was given a tokenizer that was not made from the starter data."""
    name = settings.model.tokenizer
    if not name:
        return True
    run = read_run(settings.output.root / name) or read_run(Path(name))
    return bool(run and run.lineage.starter)
