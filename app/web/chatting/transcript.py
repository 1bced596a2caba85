"""Generate and render the turns of a conversation. Text from users and models is always escaped."""

import html
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, cast

import gradio as gr
from markdown_it import MarkdownIt

from ....base.wording import plural
from ....chat.conversation import Assistant, Event, Exchange
from ....chat.documents import passage_prompt
from ....text.messages import Message

MARKDOWN = MarkdownIt("js-default", {"html": False, "breaks": True}).disable("image")
PANEL_TITLES = {
    "system": "System prompt from training",
    "reasoning": "Thinking",
    "call": "Tool call",
    "result": "Tool result",
}
PLACEHOLDERS = {"waiting": "Waiting for its turn…", "running": "Reading…", "ended": "There is no reply."}
REDRAW_SECONDS = 0.05
STAR_PLACEHOLDER = "\ue000"  # This replaces each * in 2*3*4, which Markdown would read as emphasis.


@dataclass(eq=False)
class Turn:
    """A user's message and one model's reply to it. The browser stores it as JSON."""

    question: str
    model: str
    state: Literal["waiting", "running", "ended"] = "waiting"
    system: str | None = None  # The system prompt that the reply was generated with.
    tools: list[dict[str, Any]] = field(default_factory=list)  # The schemas of the tools that were offered.
    passages: str = ""  # Those of the documents that the model was given, with their sources.
    asked: str = ""  # The question with those passages.
    events: list[Event] = field(default_factory=list)
    messages: list[dict[str, Any]] = field(default_factory=list)  # These are set once the reply has ended.
    is_whole: bool = False  # Whether the model ended the reply itself.
    has_failed: bool = False
    speed: str = ""

    def history(self) -> list[Message]:
        """Return this turn's messages for later prompts.

        A stopped reply keeps its partial text. A reply that failed is left out, together with its question.
        """
        question: Message = {"role": "user", "content": self.question}
        if self.messages:
            return [question, *cast(list[Message], self.messages)]
        partial_text = "".join(text for kind, text in self.events if kind == "content")
        return [question, {"role": "assistant", "content": partial_text}] if partial_text else []

    def generate(self, assistant: Assistant, history: Sequence[Message]) -> Iterator[None]:
        """Generate the reply, and yield whenever the page should be redrawn."""
        started = time.perf_counter()
        last_redraw = 0.0
        exchange = self._ask(replace(assistant, system=self.system), history)
        for event in exchange:
            if self.state == "ended":
                return
            if self.events and event.kind == self.events[-1].kind and event.kind in ("content", "reasoning"):
                self.events[-1] = Event(event.kind, self.events[-1].text + event.text)
            else:
                self.events.append(event)
            now = time.perf_counter()
            self.speed = f"{plural(exchange.tokens, 'token')}, {exchange.tokens / (now - started):,.0f} tokens/s"
            if now - last_redraw >= REDRAW_SECONDS:
                last_redraw = now
                yield
        self.messages = [dict(message) for message in exchange.messages]
        self.is_whole = exchange.finished

    def _ask(self, assistant: Assistant, history: Sequence[Message]) -> Exchange:
        """Put the question to the model, and note what it was given."""
        self.asked = self.question
        if not assistant.model.lineage.chats:
            self.events.append(Event("notice", "This model has not been tuned to chat, so it continues your text."))
            if assistant.documents:
                self.events.append(Event("notice", "The documents are searched only for a chat model."))
            return assistant.continue_text(self.question)
        exchange = assistant.stream([*history, {"role": "user", "content": self.question}])
        passages = exchange.prompt.passages or []
        self.tools = [dict(schema) for schema in assistant.toolbox.schemas]
        self.asked = passage_prompt(self.question, passages)
        self.passages = "\n\n".join(f"{passage.source}:\n{passage.text}" for passage in passages)
        return exchange

    def render(self, blind: bool = False) -> list[gr.ChatMessage]:
        """Return the chat window's messages. `blind` leaves out what would tell which model replied."""
        events = [event for event in self.events if not (blind and event.kind in ("system", "notice", "sources"))]
        spoken = [event for event in events if event.kind in ("content", "reasoning") and event.text.strip()]
        # A model that never closes <think> has put its answer there, so that panel stays open.
        unfolded = spoken[-1] if spoken else None
        messages = [_as_written(self.question, role="user")]
        messages += [_render_event(event, is_open=event is unfolded) for event in events]
        if not events:
            messages.append(_as_written(PLACEHOLDERS[self.state], "notice"))
        if self.passages and self.messages and not blind:
            messages.append(_as_written(self.passages, metadata={"title": "Passages", "status": "done"}))
        if not blind and self.state == "ended":
            messages.append(_as_written(" · ".join(filter(None, (self.model, self.speed))), "caption"))
        return messages


def stop(turns: Sequence[Turn]) -> None:
    """End these turns' replies, whether they are running or waiting."""
    for turn in turns:
        turn.state = "ended"


def _render_event(event: Event, is_open: bool) -> gr.ChatMessage:
    if event.kind in PANEL_TITLES:
        folded = {} if is_open else {"status": "done"}
        return _as_written(event.text, metadata={"title": PANEL_TITLES[event.kind]} | folded)
    if event.kind in ("notice", "sources"):
        return _as_written(f"Sources: {event.text}" if event.kind == "sources" else event.text, "notice")
    protected = re.sub(r"(?<=[\d)])\*+(?=[\d(])", lambda stars: STAR_PLACEHOLDER * len(stars[0]), event.text)
    return gr.ChatMessage(_on_one_line(MARKDOWN.render(protected).strip().replace(STAR_PLACEHOLDER, "*")))


def _as_written(text: str, style: str = "verbatim", **options: Any) -> gr.ChatMessage:
    """Return a message that is not read as Markdown."""
    return gr.ChatMessage(_on_one_line(f'<p class="{style}">{html.escape(text)}</p>'), **options)


def _on_one_line(markup: str) -> str:
    """Write line breaks and tabs as entities, because Gradio removes the indentation of a message's lines."""
    return markup.replace("\n", "&#10;").replace("\t", "&#9;")
