"""Choose the system prompt that a run trains with: the one given, or else its data's or its model's."""

import logging
from contextlib import suppress
from typing import Any

from ...base.errors import UserError
from ...dataset.reader import detect_stage
from ...dataset.records import messages_of
from ...formats.lookup import open_model
from ...formats.minimind import find_pth
from ...formats.replacement import staging_folder
from ...formats.saved_model import SavedModel
from ...text.messages import excerpt
from ..algorithm import S, Stage
from ..settings import TrainSettings
from .data_sample import dialogues

log = logging.getLogger(__name__)


def with_system_prompt(stage: Stage[S, Any], settings: S, base: SavedModel | None) -> S:
    """Return the settings with the system prompt decided. The data's reader adds it to each record that has none."""
    given = settings.data.system
    if given is not None:
        if not given.strip():
            return settings.updated(system="")
        log.info(f"System prompt: {excerpt(given)}")
        return settings
    if not _is_resumed(settings, base) and (shared := _shared_prompt(stage, settings)):
        log.info(f"System prompt, as every record has it: {excerpt(shared)}")
        return settings.updated(system=shared)
    remembered = base.lineage.system if base else None
    source = settings.model.from_weight
    if not remembered:
        source, remembered = _teachers_prompt(settings)
    if not remembered or _is_plain_text(stage, settings):
        return settings
    log.info(f'System prompt, as {source} remembers it: {excerpt(remembered)}. To drop it, give --system "".')
    return settings.updated(system=remembered)


def _is_resumed(settings: TrainSettings, base: SavedModel | None) -> bool:
    """Return whether the run starts from a checkpoint of its own. It then keeps the prompt that it began with."""
    own = (settings.output.folder.resolve(), staging_folder(settings.output.folder).resolve())
    return bool(base and base.path.parent.parent in own)


def _shared_prompt(stage: Stage[Any, Any], settings: TrainSettings) -> str | None:
    """Return the system prompt that every record begins with, if there is one.."""
    shared = None
    with suppress(UserError):  # The stage's own reader reports what is wrong with the data.
        for record in dialogues(settings, stage.record_type) if settings.data.data_path else ():
            first = messages_of(record)[0]
            if first["role"] != "system" or shared not in (None, first["content"]):
                return None
            shared = first["content"]
        return shared
    return None


def _teachers_prompt(settings: TrainSettings) -> tuple[str, str | None]:
    """Return the name of the run's teacher, if it has one, and the system prompt that the teacher's answers rest on."""
    teacher = settings.flat().get("teacher")
    if not teacher or find_pth(teacher, settings.output.root):
        return "", None
    return teacher, open_model(teacher, settings.output.root).lineage.system


def _is_plain_text(stage: Stage[Any, Any], settings: TrainSettings) -> bool:
    if stage.record_type is None and settings.data.data_path:  # Distillation takes text or conversations.
        return detect_stage(settings.data, ("sft", "pretrain")) == "pretrain"
    return stage.record_type == "pretrain"
