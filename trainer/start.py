"""The model that a run starts from: a saved one, checked against the flags, or a new one."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..device.errors import UserError
from ..device.precision import dtype_name
from ..device.runtime import Runtime
from ..model.config import ModelConfig
from ..model.folder import LanguageModel, SavedModel
from ..model.lineage import Lineage, read_run
from ..model.lookup import PUBLIC_MODEL, open_model, open_tokenizer
from ..model.tokenizer import Tokenizer
from ..model.transformer import new_model
from .adapter import choose_adapter
from .algorithm import Algorithm, DataSize, S, Stage
from .fitting import choose_passes, room_for
from .memory import Job
from .plan import planned_tokens
from .settings import TrainSettings
from .shape import FRESH_EPOCHS, check_shape, choose_preset, has_size, new_config
from .speed import fitted_speed, guessed_speed
from .tokenizer import TokenizerSettings, learn_tokenizer

log = logging.getLogger(__name__)

PATIENCE = 8 * 3600  # Without --minutes, no size is chosen that would train for longer than a night.


def open_base(stage: Stage[S], settings: S) -> SavedModel | None:
    """With a new head, if this stage makes a classifier of a language model."""
    if settings.from_weight.lower() == "none":
        return None
    base = open_source(settings.from_weight, settings, settings.tokenizer)
    if base.lineage.starter and settings.data_path:
        log.warning(f"{base.path} is a toy made from the starter data. For real use, try --from_weight {PUBLIC_MODEL}.")
    return base.with_head(stage.task) if base.config.task == "text" != stage.task else base.require(stage.task)


def open_source(reference: str, settings: TrainSettings, tokenizer: str | None) -> SavedModel:
    """A model that this run reads, and so must not write over."""
    saved = open_model(reference, settings.root, tokenizer)
    for source in (saved.path, Path(saved.base.name)):
        if source.resolve().is_relative_to(settings.folder.resolve()):
            raise UserError(f"This run would replace {source}, which it starts from. Choose another --save_weight.")
    return saved


def starting_tokenizer(settings: TrainSettings, base: SavedModel | None, reads: str | None) -> Tokenizer:
    """The base model's, the one given, or one trained now. Flags that contradict it are refused."""
    if base is None:
        new_config(settings, 1)  # A shape that cannot work is refused before any work is done.
        if settings.lora_rank:
            raise UserError("LoRA adapts a model that is already trained. Name one with --from_weight.")
        tokenizer = open_tokenizer(settings.tokenizer, settings.root) if settings.tokenizer else None
    else:
        check_shape(settings, base.config)
        tokenizer = base.tokenizer
    if tokenizer is None:
        if (settings.root / "tokenizer" / "tokenizer.json").is_file():
            log.info(f"Training a new tokenizer. To use the one in {settings.root}, give --tokenizer tokenizer.")
        return learn_tokenizer(settings.part(TokenizerSettings), reads)
    kind = "bpe" if tokenizer.is_byte_level else "sentencepiece"
    if settings.tokenizer_type not in (None, kind):
        raise UserError(
            f"--tokenizer_type is {settings.tokenizer_type}, but the tokenizer in use is {kind}. Leave it out."
        )
    if (settings.vocab_size or len(tokenizer)) < len(tokenizer):
        raise UserError(
            f"--vocab_size is {settings.vocab_size}, but the tokenizer has {len(tokenizer)} tokens. Leave it out."
        )
    return tokenizer


def load_base(settings: S, base: SavedModel, algorithm: Algorithm[Any], ranks: int) -> tuple[S, LanguageModel]:
    """The model, and the settings with the adapter's choices filled in. Without LoRA, a base's adapter is merged."""
    runtime = Runtime.choose(settings.device, settings.dtype, base.config.hidden_size)
    base = replace(base, config=_with_context(base.config, algorithm.data), tokenizer=algorithm.tokenizer)
    _check_room(settings, base.config, runtime, algorithm, ranks)
    if not settings.lora_rank:
        return settings, base.merged().load(runtime, torch.float32)
    adapter, storage = choose_adapter(settings, base), settings.base_dtype or dtype_name(runtime.dtype)
    settings = replace(
        settings, lora_rank=adapter.rank, lora_alpha=adapter.alpha, lora_dropout=adapter.dropout, base_dtype=storage
    )
    log.info(
        f"LoRA: rank {adapter.rank} on {len(adapter.matrices)} layers, {adapter.parameters:,} parameters; "
        f"the base is held in {storage}"
    )
    return settings, replace(base, adapter=adapter).load_frozen(runtime, storage)


def create_model(settings: S, algorithm: Algorithm[Any], stage: Stage[S], ranks: int) -> tuple[S, LanguageModel]:
    """A new model, and the settings with the size that was chosen for it."""
    tokenizer, data = algorithm.tokenizer, algorithm.data

    def build(config: ModelConfig) -> LanguageModel:
        runtime = Runtime.choose(settings.device, settings.dtype, config.hidden_size)
        _check_room(settings, config, runtime, algorithm, ranks)
        transformer = new_model(_with_context(config, data), settings.seed).to(runtime.device)
        return LanguageModel(transformer, tokenizer, runtime, Lineage(starter=starter))

    def tokens_seen(config: ModelConfig) -> float:
        runtime = Runtime.choose(settings.device, "float32")
        job = Job.of(settings, config, runtime, data.largest_row, algorithm.needs, ranks)
        if not job.fit(room_for(job, settings, loaded=False), 1, recompute=False):
            return 0
        if settings.minutes:
            return 60 * settings.minutes * ranks * fitted_speed(build(config), settings, data.row_length)
        return PATIENCE * ranks * guessed_speed(config, runtime)

    tokenizer_run = settings.tokenizer and (
        read_run(settings.root / settings.tokenizer) or read_run(Path(settings.tokenizer))
    )
    starter = not settings.tokenizer or bool(tokenizer_run and tokenizer_run["lineage"]["starter"])
    if not has_size(settings):
        most = min(planned_tokens(settings, data, stage.epochs, ranks), FRESH_EPOCHS * data.tokens)
        settings = replace(settings, preset=choose_preset(settings, len(tokenizer), tokens_seen, most))
        limits = "the time and the data" if settings.minutes else "the data"
        log.info(f"Size: --preset {settings.preset}, the largest that {limits} can train well")
    return settings, build(replace(new_config(settings, len(tokenizer)), task=stage.task))


def _check_room(
    settings: TrainSettings, config: ModelConfig, runtime: Runtime, algorithm: Algorithm[Any], ranks: int
) -> None:
    """Before any weight is read."""
    job = Job.of(settings, config, runtime, algorithm.data.largest_row, algorithm.needs, ranks)
    choose_passes(job, settings, most_rows=1, loaded=False)


def _with_context(config: ModelConfig, data: DataSize) -> ModelConfig:
    return replace(config, max_position_embeddings=max(config.max_position_embeddings, data.row_length))
