"""Generate, store and render the turns of a conversation. Text from users and models is always escaped."""

import html
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import gradio as gr
from markdown_it import MarkdownIt

from ...chat.conversation import Assistant, Event
from ...dataset.search.passages import Passage
from ...device.errors import UserError
from ...device.text import plural
from ...model.inference.context import document_prompt
from ...model.inference.generation import stream
from ...model.text.messages import Message, with_default_system

MARKDOWN = MarkdownIt("js-default", {"html": False, "breaks": True}).disable("image")
PANEL_TITLES = {
    "system": "System prompt from training",
    "reasoning": "Thinking",
    "call": "Tool call",
    "result": "Tool result",
}
REDRAW_SECONDS = 0.05
STAR_PLACEHOLDER = "\ue000"  # This replaces each * in 2*3*4, which Markdown would read as emphasis.


@dataclass
class Turn:
    """A user's message and the model's reply to it."""

    question: str
    system: str | None = None  # The system prompt that the reply was generated with.
    events: list[Event] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)  # These are set once the reply is complete.
    passages: list[Passage] = field(default_factory=list)  # Those of the documents that the model was given.
    speed: str = ""

    def prompt(self, history: Sequence[Message] = ()) -> list[Message]:
        """Return the messages that the model answers."""
        return with_default_system([*history, {"role": "user", "content": self.question}], self.system)

    def history(self) -> list[Message]:
        """Return this turn's messages for later prompts.

        A stopped reply keeps its partial text. A reply that failed is left out, together with its question.
        """
        question: Message = {"role": "user", "content": self.question}
        if self.messages:
            return [question, *self.messages]
        partial_text = "".join(text for kind, text in self.events if kind == "content")
        return [question, {"role": "assistant", "content": partial_text}] if partial_text else []

    def generate(self, assistant: Assistant, history: Sequence[Message]) -> Iterator[None]:
        """Generate the reply, and yield whenever the page should be redrawn."""
        started = time.perf_counter()
        last_redraw = 0.0
        for event, num_tokens in self._stream_events(assistant, history):
            if self.events and event.kind == self.events[-1].kind and event.kind in ("content", "reasoning"):
                self.events[-1] = Event(event.kind, self.events[-1].text + event.text)
            else:
                self.events.append(event)
            now = time.perf_counter()
            self.speed = f"{plural(num_tokens, 'token')}, {num_tokens / (now - started):,.0f} tokens/s"
            if now - last_redraw >= REDRAW_SECONDS:
                last_redraw = now
                yield

    def _stream_events(self, assistant: Assistant, history: Sequence[Message]) -> Iterator[tuple[Event, int]]:
        """Yield each event with the number of tokens generated so far, and set `messages` at the end."""
        model = assistant.model
        if model.lineage.chats:
            answer = assistant.stream(self.prompt(history))
            self.passages = answer.passages
            for event in answer:
                yield event, answer.tokens
            self.messages = answer.messages
            return
        yield Event("notice", "This model has not been tuned to chat, so it continues your text."), 0
        if assistant.documents:
            yield Event("notice", "The documents are searched only for a chat model."), 0
        for completion in stream(model, document_prompt(model, self.question), assistant.sampling):
            yield Event("content", completion.latest), len(completion.ids)
        self.messages = [{"role": "assistant", "content": completion.text}]

    def fail(self, error: UserError) -> None:
        self.events.append(Event("notice", str(error)))

    def render(self) -> list[gr.ChatMessage]:
        messages = [gr.ChatMessage(_verbatim(self.question), "user"), *map(_render_event, self.events)]
        if self.passages and self.messages:
            quoted = "\n\n".join(f"{passage.source}:\n{passage.text}" for passage in self.passages)
            messages.append(gr.ChatMessage(_verbatim(quoted), metadata={"title": "Passages", "status": "done"}))
        return messages


def _render_event(event: Event) -> gr.ChatMessage:
    if event.kind in PANEL_TITLES:
        return gr.ChatMessage(_verbatim(event.text), metadata={"title": PANEL_TITLES[event.kind], "status": "done"})
    if event.kind == "notice":
        return gr.ChatMessage(f'<p class="notice">{html.escape(event.text)}</p>')
    if event.kind == "sources":
        return gr.ChatMessage(f'<p class="notice">Sources: {html.escape(event.text)}</p>')
    protected = re.sub(r"(?<=[\d)])\*+(?=[\d(])", lambda stars: STAR_PLACEHOLDER * len(stars[0]), event.text)
    return gr.ChatMessage(MARKDOWN.render(protected).replace(STAR_PLACEHOLDER, "*"))


def _verbatim(text: str) -> str:
    return f'<p class="verbatim">{html.escape(text)}</p>'
