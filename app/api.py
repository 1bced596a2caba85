"""The Python API. Settings have the names of the commands' flags, and a mistake raises `UserError`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ..base.errors import UserError
from ..base.settings import Settings
from ..chat.conversation import Assistant, finish_all, read_messages
from ..chat.json_schema import Schema, read_schema
from ..device.proof.fast_path import keep_proofs_in
from ..device.settings import DeviceSettings
from ..model.inference.sampling import Sampling
from ..model.language_model import LanguageModel
from ..text.messages import Message, with_default_system
from ..trainer import train as training
from ..trainer.algorithm import Stage
from .cli.commands import find_command
from .cli.console import show_logs
from .cli.values import from_values
from .commands import export as exporting
from .inference_settings import AssistantSettings, SourceSettings

__all__ = ["Reply", "UserError", "chat", "export", "generate", "load", "train"]


class Reply(NamedTuple):
    text: str
    messages: list[Message]  # The whole conversation, with any calls and their results.
    finished: bool  # False if it was cut off, at max_new_tokens or max_turns.


@dataclass(frozen=True, kw_only=True)
class _LoadSettings(Settings):
    model: SourceSettings = SourceSettings()
    hardware: DeviceSettings = DeviceSettings()


def load(model: str | Path, **settings: Any) -> LanguageModel:
    """Load a model for generation. `model` is a stage's name, a folder, a Hub id, or a .gguf or .pth file."""
    chosen = from_values(_LoadSettings, settings | {"load_from": model}, "load")
    keep_proofs_in(chosen.model.save_dir)
    return chosen.model.load(chosen.hardware.runtime())


def generate(
    model: LanguageModel, text: str, *, json_schema: Schema | str | Path | None = None, **sampling: Any
) -> str:
    """Return the text that the model writes after `text`. With `json_schema`, that is complete, valid JSON."""
    chosen = from_values(Sampling, sampling, "generate").for_model(model.lineage)
    exchange = Assistant(model, chosen, schema=_schema(json_schema)).continue_text(text)
    finish_all(exchange.scheduler, [exchange])
    if json_schema is not None and not exchange.finished:
        raise UserError(
            f"The JSON was cut off after {exchange.tokens} tokens. Raise max_new_tokens, or limit the schema."
        )
    return exchange.text


def chat(
    model: LanguageModel,
    messages: str | Sequence[Mapping[str, Any]],
    functions: Sequence[Callable[..., Any]] = (),
    *,
    json_schema: Schema | str | Path | None = None,
    tool_choice: str = "auto",
    **settings: Any,
) -> Reply:
    """Answer a question, or the last of some messages. `functions` are offered as tools, and are really run.

    The final reply follows `json_schema`, a schema or its file. `tool_choice` is "required" to make the first reply
    call a tool, or the name of the tool that it must call.
    """
    chosen = from_values(AssistantSettings, settings, "chat")
    if not model.lineage.chats:
        raise UserError('This model has not been tuned to chat. Use generate, or train("sft") on it first.')
    assistant = chosen.assistant(model, functions)
    history, _ = read_messages([{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages))
    if assistant.system and chosen.system:  # It replaces the one that an earlier reply's messages begin with.
        history = [{"role": "system", "content": assistant.system}, *history[history[0]["role"] == "system" :]]
    history = with_default_system(history, assistant.system)
    if not isinstance(tool_choice, str) or tool_choice not in ("auto", "required", *assistant.toolbox.names):
        raise UserError(f'tool_choice must be "auto", "required" or the name of a tool, not {tool_choice!r:.80}.')
    must_call = {"auto": False, "required": True}.get(tool_choice, tool_choice)
    (exchange,) = replace(assistant, schema=_schema(json_schema), must_call=must_call).answer_all([history])
    return Reply(exchange.text, [*history, *exchange.messages], exchange.finished)


def train(stage: str, **settings: Any) -> Path:
    """Run a training command, such as "sft". Return the folder that it wrote, whose run.json has the metrics."""
    settings_class, action = find_command(stage)
    if "save_weight" not in settings_class.flags():
        raise UserError(f"{stage} trains nothing. Name a stage, such as pretrain or sft.")
    chosen = from_values(settings_class, settings, stage)
    _show_progress()
    keep_proofs_in(chosen.output.save_dir)
    if isinstance(action, Stage):
        training.train(action, chosen)
    else:
        action(chosen)
    return Path(chosen.output.folder).resolve()


def export(model: str | Path, **settings: Any) -> Path:
    """Write a saved model as GGUF or as a transformers folder. Return the path that was written."""
    _show_progress()
    chosen = from_values(exporting.ExportSettings, settings | {"load_from": model}, "export")
    keep_proofs_in(chosen.flat()["save_dir"])
    return exporting.export(chosen)


def _schema(given: Schema | str | Path | None) -> Schema | None:
    return read_schema(given) if isinstance(given, str | Path) else given


def _show_progress() -> None:
    """Print Kindling's log messages, unless the caller has set up logging."""
    if not logging.getLogger("kindling").hasHandlers():
        show_logs()
