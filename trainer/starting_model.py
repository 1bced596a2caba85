"""The model that a run starts from: a saved one, checked against the flags, or a new one."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch

from ..base.errors import UserError
from ..dataset.layouts.labels import LABEL_LAYOUT
from ..device.precision import dtype_name
from ..device.runtime import Runtime
from ..formats.config import TASK_NAMES, Config, ModelConfig
from ..formats.gguf.support import gguf_obstacle
from ..formats.lineage import Lineage, read_run
from ..formats.lookup import PUBLIC_MODEL, open_model, open_tokenizer
from ..formats.saved_model import SavedModel
from ..model.language_model import LanguageModel
from ..model.loading import load_frozen, load_saved
from ..model.transformer import new_model
from ..text.dialect import dialect_of
from ..text.tokenizer import Tokenizer
from .adapter import choose_adapter
from .algorithm import Stage
from .data import PackedData, TrainingData
from .planning.fitting import memory_estimator, require_memory
from .planning.shape import check_shape, new_config
from .planning.size import choose_config
from .settings import TrainSettings
from .tokenizer import TokenizerSettings, learn_tokenizer
from .untrained_tokens import warn_of_untrained_marks, with_trained_end_token

log = logging.getLogger(__name__)


def open_base(stage: Stage[Any, Any], settings: TrainSettings, checkpoint: Path | None) -> SavedModel | None:
    """Find the weights to start from, without loading them. Return None for a model that is trained from scratch."""
    if checkpoint:
        return open_model(str(checkpoint.resolve()), settings.output.root)
    if settings.model.is_new:
        return None
    base = open_model(settings.model.from_weight, settings.output.root, settings.model.tokenizer)
    _check_limits(settings, base.config)
    if base.lineage.starter and settings.data.data_path:
        log.warning(f"{base.path} is a toy made from the starter data. For real use, try --from_weight {PUBLIC_MODEL}.")
    if base.config.task == "text" and stage.task != "text":
        return base.with_head(stage.task)
    return base.require(stage.task)


def starting_tokenizer(settings: TrainSettings, base: SavedModel | None, record_type: str | None) -> Tokenizer:
    """Return the base model's tokenizer, the one given, or a newly trained one. Refuse flags that contradict it."""
    root = settings.output.root
    if base:
        check_shape(settings, base.config)
        is_new_chat_adapter = settings.lora.lora_rank and not base.adapter and record_type == "sft"
        return _checked_tokenizer(settings, with_trained_end_token(base) if is_new_chat_adapter else base.tokenizer)
    new_config(settings, vocab_size=1)  # This refuses an impossible shape before any work is done.
    if settings.lora.lora_rank:
        raise UserError("LoRA adapts a model that is already trained. Name one with --from_weight.")
    if settings.model.tokenizer:
        return _checked_tokenizer(settings, open_tokenizer(settings.model.tokenizer, root))
    if (root / "tokenizer" / "tokenizer.json").is_file():
        log.info(f"Training a new tokenizer. To use the one in {root}, give --tokenizer tokenizer.")
    return learn_tokenizer(settings.convert(TokenizerSettings), record_type, quiet=True)


def build_model(
    stage: Stage[Any, Any], settings: TrainSettings, base: SavedModel | None, data: TrainingData, world_size: int
) -> LanguageModel:
    """Load or create the model on the device. A model that cannot fit is refused before any weight is read."""
    config = base.config if base else replace(choose_config(stage, settings, data, world_size), task=stage.task)
    config = replace(config, max_position_embeddings=max(config.max_position_embeddings, data.size.row_length))
    if settings.optimization.router_aux_loss_coef is not None and not config.num_experts:
        raise UserError("--router_aux_loss_coef balances experts, and this model has none. Leave it out.")
    runtime = settings.hardware.runtime(config.hidden_size)
    runtime = runtime.proved_for(config.hidden_size, config.intermediate_size, training=True)
    estimator = memory_estimator(settings, config, runtime, data, world_size, bool(base and base.lineage.origin))
    require_memory(estimator, settings.performance.gradient_checkpointing)

    if base:
        if settings.lora.lora_rank and isinstance(data, PackedData) and data.corpus.is_chat:
            warn_of_untrained_marks(base, _marks_in(data))
        model = _load(settings, replace(base, config=config, tokenizer=data.tokenizer), runtime)
    else:
        backbone = new_model(cast(ModelConfig, config), settings.optimization.seed).to(runtime.device)
        model = LanguageModel(backbone, data.tokenizer, runtime, Lineage(starter=_has_starter_tokenizer(settings)))
    model.lineage = _lineage_after_training(model.lineage, settings, data)
    log.info(f"Model: {config}")
    _report_limits(model)
    log.info(f"Device: {model.runtime}")
    if model.lineage.origin and config.task == "text" and (obstacle := gguf_obstacle(config, data.tokenizer)):
        log.warning(
            f"`kindling export` cannot make a GGUF file of this model: {obstacle}. It can write a folder with "
            "--format transformers, which llama.cpp's own convert_hf_to_gguf.py may take."
        )
    return model


def _check_limits(settings: TrainSettings, config: Config) -> None:
    """Refuse the flags that this model cannot follow."""
    if settings.optimization.router_aux_loss_coef is not None and not config.reports_routing:
        raise UserError(f"--router_aux_loss_coef is not supported for {config.model_type}. Leave it out.")
    context = config.max_position_embeddings
    if (settings.optimization.max_seq_len or 0) > context and not config.can_extend_context:
        raise UserError(f"--max_seq_len is more than this model's context. Give at most {context}.")


def _report_limits(model: LanguageModel) -> None:
    """Say what was measured on loading, and what the saved model will be."""
    config = model.backbone.config
    if measured := model.backbone.describe_training():
        log.info(measured)
    if config.text_model_of:
        log.info(f"Only the text model of this {config.text_model_of} checkpoint is tuned and saved.")
    if not config.has_stock_class:
        log.warning(
            f"transformers has no class for {TASK_NAMES[config.task]} of {config.model_type}, "
            "so only Kindling will load this one."
        )


def _load(settings: TrainSettings, base: SavedModel, runtime: Runtime) -> LanguageModel:
    """Load the weights for training. Without LoRA, an adapter that the base has is merged into them."""
    if not settings.lora.lora_rank:
        return load_saved(base.merged(), runtime, torch.float32)
    adapter = choose_adapter(settings, base)
    model = load_frozen(replace(base, adapter=adapter), runtime, settings.lora.base_dtype)
    log.info(
        f"LoRA: rank {adapter.rank} on {len(adapter.matrices)} matrices, {adapter.parameters:,} parameters; "
        f"the base is stored in {settings.lora.base_dtype or dtype_name(model.runtime.dtype)}"
    )
    return model


def _marks_in(data: PackedData) -> list[str]:
    """Return the marks of tool calls and of reasoning that the data's replies have."""
    form = dialect_of(data.tokenizer).reply_format
    marks = {"tools": (form.calls.start, form.calls.end), "reasoning": (form.reasoning.start, form.reasoning.end)}
    return [mark for feature, pair in marks.items() if data.corpus.stats.features.get(feature) for mark in pair]


def _lineage_after_training(lineage: Lineage, settings: TrainSettings, data: TrainingData) -> Lineage:
    length = None if lineage.origin else max(lineage.length or 0, data.size.row_length)
    starter = lineage.starter and not settings.data.data_path
    system = lineage.choose_system(settings.data.system)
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
    return bool(run and run["lineage"]["starter"])


def _checked_tokenizer(settings: TrainSettings, tokenizer: Tokenizer) -> Tokenizer:
    asked = settings.vocabulary
    kind = "bpe" if tokenizer.is_byte_level else "sentencepiece"
    if asked.tokenizer_type not in (None, kind):
        raise UserError(
            f"--tokenizer_type is {asked.tokenizer_type}, but the tokenizer in use is {kind}. Leave it out."
        )
    if asked.vocab_size and asked.vocab_size < len(tokenizer):
        raise UserError(
            f"--vocab_size is {asked.vocab_size}, but the tokenizer has {len(tokenizer)} tokens. Leave it out."
        )
    return tokenizer
