"""`kindling chat`. Replies go to standard output. Reasoning, tool calls and notices go to standard error."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from ...base.errors import UserError
from ...base.settings import Settings, setting
from ...chat.conversation import Assistant, Event
from ...chat.json_schema import Schema, read_schema
from ...device.settings import DeviceSettings
from ...device.turns import device_turn
from ...model.language_model import LanguageModel
from ...text.messages import Message, excerpt
from ..cli.console import printable
from ..inference_settings import AssistantSettings, DocumentSettings, PrefixCacheSettings, SourceSettings

log = logging.getLogger(__name__)

EVENT_PREFIXES = {
    "reasoning": "(thinking) ",
    "call": "(tool call) ",
    "result": "(tool result) ",
    "notice": "(note) ",
    "sources": "(sources) ",
}


@dataclass(frozen=True, kw_only=True)
class ChatSettings(Settings):
    prompt: str | None = setting(None, "answer this prompt and exit; without it the chat is interactive")
    json_schema: str | None = setting(None, "a file with a JSON Schema, which every reply then follows")
    model: SourceSettings = SourceSettings()
    prefix_cache: PrefixCacheSettings = PrefixCacheSettings()
    assistant: AssistantSettings = AssistantSettings()
    search: DocumentSettings = DocumentSettings()
    hardware: DeviceSettings = DeviceSettings()


def chat(settings: ChatSettings) -> None:
    settings.search.check_flags()
    schema = None if settings.json_schema is None else read_schema(settings.json_schema)
    settings = replace(settings, model=settings.model.or_newest())
    model = settings.prefix_cache.attach(settings.model.load(settings.hardware.runtime()))
    history: list[Message] = []
    respond = responder(model, settings, history, schema)
    if settings.prompt is not None:
        respond(settings.prompt)
        return
    log.info(f"{settings.model.load_from}: {model.backbone.config}, on {model.runtime}")
    log.info("/reset clears the conversation, Ctrl-C stops a reply, and /exit or Ctrl-D quits.")
    for line in _input_lines():
        if line == "/reset":
            history.clear()
            log.info("The conversation is cleared.")
            continue
        try:
            respond(line)
        except UserError as error:
            log.warning(str(error))
        except KeyboardInterrupt:
            log.info("\nStopped. The question and its reply are left out of the conversation.")


def responder(
    model: LanguageModel, settings: ChatSettings, history: list[Message], schema: Schema | None = None
) -> Callable[[str], None]:
    """Return a function that prints the model's reply to a text. A chat model also adds both to `history`."""
    settings.search.require_chat(model)
    if not model.lineage.chats:
        not_a_chat_model = f"{settings.model.load_from} has not been tuned to chat"
        for name in ("system", "open_thinking", "tools", "tools_file"):
            if getattr(settings.assistant, name):
                raise UserError(f"{not_a_chat_model}, so --{name} cannot apply. Run `kindling sft` on it first.")
        log.info(f"{not_a_chat_model}, so it continues your text.")
        writer = Assistant(model, settings.assistant.sampling, schema=schema)
        return lambda text: _print_events(writer.continue_text(text))

    documents = settings.search.open(settings.model.save_dir, settings.hardware, in_background=True)
    assistant = replace(settings.assistant.assistant(model), schema=schema, documents=documents)
    if assistant.system and settings.assistant.system is None:
        log.info(f"Using the model's system prompt: {excerpt(assistant.system)}")

    def respond(text: str) -> None:
        question: Message = {"role": "user", "content": text}
        with device_turn():
            exchange = assistant.stream([*history, question])
            _print_events(exchange)
        history.extend([question, *exchange.messages])

    return respond


def _print_events(events: Iterable[Event]) -> None:
    """Print a reply as it streams. Consecutive pieces of content or of reasoning continue the same line."""
    previous_kind: str | None = None
    for kind, text in events:
        if kind == previous_kind and kind in ("content", "reasoning"):
            _write(kind, text)
        else:
            if previous_kind:
                _write(previous_kind, "\n")
            _write(kind, EVENT_PREFIXES.get(kind, "") + text)
        previous_kind = kind
    _write(previous_kind or "content", "\n")


def _write(kind: str, text: str) -> None:
    file = sys.stdout if kind == "content" else sys.stderr
    if file.isatty():
        text = printable(text)
        if kind != "content":
            text = f"\x1b[2m{text}\x1b[0m"  # These ANSI codes dim the text.
    print(text, end="", file=file, flush=True)


def _input_lines() -> Iterator[str]:
    """Yield the user's non-empty lines until they quit."""
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):  # Windows has line editing of its own.
            import readline  # noqa: F401
    while True:
        try:
            line = input("\n> " if sys.stdin.isatty() else "").strip()
        except (EOFError, KeyboardInterrupt):
            return
        if line in ("/exit", "/quit"):
            return
        if line:
            yield line
