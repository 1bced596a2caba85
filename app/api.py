"""Kindling from Python. Settings have the names of the commands' flags, and a mistake raises `UserError`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..chat.conversation import Assistant
from ..dataset.fields import BadField
from ..dataset.layouts.turns import read_turns
from ..device.errors import UserError
from ..model import generation
from ..model.context import document_prompt
from ..model.folder import LanguageModel
from ..model.messages import Message
from ..model.sampling import Sampling
from ..trainer import train as training
from ..trainer.algorithm import Stage
from ..trainer.settings import OutputSettings
from . import export as exporting
from .commands import find_command
from .console import show_logs
from .loading import AssistantSettings, ModelSettings
from .values import from_values

__all__ = ["Reply", "UserError", "chat", "export", "generate", "load", "train"]


class Reply(NamedTuple):
    text: str
    messages: list[Message]  # The whole conversation, with any calls and their results.
    finished: bool  # False if it was cut off, at max_new_tokens or max_turns.


def load(model: str | Path, **settings: Any) -> LanguageModel:
    """A stage's name, a folder, a Hub id or a .pth file, ready to generate with."""
    return from_values(ModelSettings, settings | {"load_from": model}, "load").load()


def generate(model: LanguageModel, text: str, **sampling: Any) -> str:
    """What the model writes after `text`."""
    prompt = document_prompt(model, text)
    return generation.generate(model, [prompt], from_values(Sampling, sampling, "generate"))[0].text


def chat(
    model: LanguageModel,
    messages: str | Sequence[Mapping[str, Any]],
    functions: Sequence[Callable[..., Any]] = (),
    **settings: Any,
) -> Reply:
    """The answer to a question, or to the last of some messages. `functions` are offered as tools, and really run."""
    chosen = from_values(AssistantSettings, settings, "chat")
    if not model.lineage.chats:
        raise UserError('This model has not been tuned to chat. Use generate, or train("sft") on it first.')
    turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
    try:
        history = read_turns(turns, "messages").messages
    except BadField as error:
        raise UserError(str(error)) from None
    if not history:
        raise UserError("There is no message to answer.")
    if chosen.system:  # In place of the one that an earlier reply's messages begin with.
        history = [{"role": "system", "content": chosen.system}, *history[history[0]["role"] == "system" :]]
    toolbox = chosen.toolbox(model, functions)
    assistant = Assistant(model, chosen.part(Sampling), toolbox, chosen.open_thinking, chosen.max_turns)
    (answer,) = assistant.answer_all([history])
    return Reply(answer.text, [*history, *answer.messages], answer.finished)


def train(stage: str, **settings: Any) -> Path:
    """Run a training command, such as "sft". Returns the folder that it wrote, whose run.json has the measures."""
    kind, action = find_command(stage)
    if not issubclass(kind, OutputSettings):
        raise UserError(f"{stage} trains nothing. Name a stage, such as pretrain or sft.")
    chosen = from_values(kind, settings, stage)
    _show_progress()
    if isinstance(action, Stage):
        training.train(action, chosen)
    else:
        action(chosen)
    return Path(chosen.folder).resolve()


def export(model: str | Path, **settings: Any) -> Path:
    """Write a saved model as GGUF or as a transformers folder. Returns what was written."""
    _show_progress()
    return exporting.export(from_values(exporting.ExportSettings, settings | {"load_from": model}, "export"))


def _show_progress() -> None:
    """Unless the caller has set up logging of their own."""
    if not logging.getLogger("kindling").hasHandlers():
        show_logs()
