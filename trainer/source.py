"""Decide what a run reads: its files, its system prompt and its tokenizer."""

import logging
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ..base.errors import UserError
from ..dataset.records import messages_of
from ..formats.lookup import open_model, open_tokenizer
from ..formats.minimind import find_pth
from ..formats.saved_model import SavedModel
from ..text.messages import excerpt
from ..text.tokenizer import Tokenizer
from .algorithm import Stage
from .data import DataSource
from .planning.presets import check_shape, new_config
from .run.data_sample import dialogues, record_type_of
from .settings import TrainSettings
from .tokenizer import TokenizerSettings, learn_tokenizer
from .untrained_tokens import with_trained_end_token

log = logging.getLogger(__name__)


def choose_source(
    stage: Stage[Any, Any], asked: TrainSettings, base: SavedModel | None, is_resumed: bool
) -> DataSource:
    """Return the run's source. A resumed run keeps the system prompt and the tokenizer that it began with."""
    given, root = asked.data, asked.output.root
    system = _system_prompt(stage, asked, base, is_resumed)
    tokenizer = base.tokenizer if base and is_resumed else _tokenizer(asked, base, stage.record_type, system)
    data_path, val_path = given.data_path, given.val_path
    if not data_path:
        data_path = (str(stage.starter_data(root)),)
        if stage.starter_validation and not val_path and given.val_fraction is None:
            val_path = (str(stage.starter_validation(root)),)
    context = base.config.max_position_embeddings if base and not base.config.can_extend_context else None
    return DataSource(replace(given, data_path=data_path, val_path=val_path, system=system), tokenizer, context)


def _system_prompt(
    stage: Stage[Any, Any], asked: TrainSettings, base: SavedModel | None, is_resumed: bool
) -> str | None:
    """Return the one given, or else the data's or the model's. The reader adds it to each record that has none."""
    given = asked.data.system
    if given is not None:
        if not given.strip():
            return ""
        log.info(f"System prompt: {excerpt(given)}")
        return given
    if not is_resumed and (shared := _shared_prompt(stage, asked)):
        log.info(f"System prompt, as every record has it: {excerpt(shared)}")
        return shared
    owner, remembered = asked.model.from_weight, base.lineage.system if base else None
    teacher, root = asked.flat().get("teacher"), asked.output.root
    if not remembered and teacher and not find_pth(teacher, root):  # A teacher's answers rest on its own prompt.
        owner, remembered = teacher, open_model(teacher, root).lineage.system
    if not remembered or record_type_of(asked.data, stage.record_type) == "pretrain":
        return None
    log.info(f'System prompt, as {owner} remembers it: {excerpt(remembered)}. To drop it, give --system "".')
    return remembered


def _shared_prompt(stage: Stage[Any, Any], settings: TrainSettings) -> str | None:
    """Return the system prompt that every record begins with, if there is one."""
    shared = None
    with suppress(UserError):  # The stage's own reader reports what is wrong with the data.
        for record in dialogues(settings.data, stage.record_type) if settings.data.data_path else ():
            first = messages_of(record)[0]
            if first["role"] != "system" or shared not in (None, first["content"]):
                return None
            shared = first["content"]
        return shared
    return None


def _tokenizer(
    settings: TrainSettings, base: SavedModel | None, record_type: str | None, system: str | None
) -> Tokenizer:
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
    return learn_tokenizer(settings.convert(TokenizerSettings, system=system), record_type, quiet=True)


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
