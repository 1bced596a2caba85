"""`kindling chat`. The reply alone goes to standard output; thoughts, tool calls and notices go to standard error."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from ..chat.conversation import Assistant, Event
from ..device.errors import UserError
from ..model.context import document_prompt
from ..model.folder import LanguageModel
from ..model.generation import stream
from ..model.messages import Message
from ..model.sampling import Sampling
from ..model.settings import setting
from .console import printable
from .loading import AssistantSettings, ModelSettings

log = logging.getLogger(__name__)

ASIDES = {"reasoning": "(thinking) ", "call": "(tool call) ", "result": "(tool result) ", "notice": "(note) "}


@dataclass(frozen=True, kw_only=True)
class ChatSettings(AssistantSettings, ModelSettings):
    prompt: str | None = setting(None, "answer this and exit; without it the chat is interactive")


def chat(settings: ChatSettings) -> None:
    model = settings.load()
    history: list[Message] = []
    respond = responder(model, settings, history)
    if settings.prompt is not None:
        respond(settings.prompt)
        return
    log.info(f"{settings.load_from}: {model.transformer.config}, on {model.runtime}")
    log.info("/reset forgets the conversation, Ctrl-C stops a reply, and /exit or Ctrl-D leaves.")
    for line in _typed_lines():
        if line == "/reset":
            history.clear()
            log.info("Forgotten.")
            continue
        try:
            respond(line)
        except UserError as error:
            log.warning(str(error))
        except KeyboardInterrupt:
            log.info("\nStopped. That exchange is forgotten.")


def responder(model: LanguageModel, settings: ChatSettings, history: list[Message]) -> Callable[[str], None]:
    return _chatting(model, settings, history) if model.lineage.chats else _continuing(model, settings)


def _chatting(model: LanguageModel, settings: ChatSettings, history: list[Message]) -> Callable[[str], None]:
    assistant = Assistant(
        model, settings.part(Sampling), settings.toolbox(model), settings.open_thinking, settings.max_turns
    )
    system: list[Message] = [{"role": "system", "content": settings.system}] if settings.system else []

    def respond(text: str) -> None:
        question: Message = {"role": "user", "content": text}
        answer = assistant.stream([*system, *history, question])
        show(answer)
        history.extend([question, *answer.messages])

    return respond


def _continuing(model: LanguageModel, settings: ChatSettings) -> Callable[[str], None]:
    untaught = f"{settings.load_from} has not been tuned to chat"
    for name in ("system", "open_thinking", "tools", "tools_file"):
        if getattr(settings, name):
            raise UserError(f"{untaught}, so --{name} cannot apply. Run `kindling sft` on it first.")
    log.info(f"{untaught}, so it continues your text.")

    def respond(text: str) -> None:
        steps = stream(model, document_prompt(model, text), settings.part(Sampling))
        show(Event("content", completion.latest) for completion in steps)

    return respond


def show(events: Iterable[Event]) -> None:
    open_line: str | None = None  # The kind of the line being written.
    for kind, text in events:
        if open_line and (kind != open_line or kind not in ("content", "reasoning")):
            _write(open_line, "\n")
            open_line = None
        _write(kind, text if open_line else ASIDES.get(kind, "") + text)
        open_line = kind
    _write(open_line or "content", "\n")


def _write(kind: str, text: str) -> None:
    target = sys.stdout if kind == "content" else sys.stderr
    if target.isatty():
        text = printable(text) if kind == "content" else f"\x1b[2m{printable(text)}\x1b[0m"
    print(text, end="", file=target, flush=True)


def _typed_lines() -> Iterator[str]:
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
