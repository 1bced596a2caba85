"""A conversation as the page keeps and shows it. Text from people and models only ever becomes escaped HTML."""

import html
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import gradio as gr
from markdown_it import MarkdownIt

from ...chat.conversation import Assistant, Event
from ...device.errors import UserError
from ...model.context import document_prompt
from ...model.generation import stream
from ...model.messages import Message

MARKDOWN = MarkdownIt("js-default", {"html": False, "breaks": True}).disable("image")
PANELS = {"reasoning": "Thinking", "call": "Tool call", "result": "Tool result"}
SECONDS_BETWEEN_UPDATES = 0.05
TIMES = "\ue000"  # Stands in for the * of 2*3*4, which Markdown would take for emphasis.


@dataclass
class Turn:
    question: str
    events: list[Event] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)  # Set once the answer is whole.
    speed: str = ""

    def history(self) -> list[Message]:
        """An answer that was stopped counts for what it had said. One that failed is forgotten, with its question."""
        said = "".join(text for kind, text in self.events if kind == "content")
        partial: list[Message] = [{"role": "assistant", "content": said}] if said else []
        return [{"role": "user", "content": self.question}, *replies] if (replies := self.messages or partial) else []

    def run(self, assistant: Assistant, before: Sequence[Message]) -> Iterator[None]:
        """Fill this turn in, pausing whenever the page should be drawn again."""
        started, drawn = time.perf_counter(), 0.0
        for event, tokens in self._events(assistant, before):
            if self.events and event.kind == self.events[-1].kind and event.kind in ("content", "reasoning"):
                event = Event(event.kind, self.events.pop().text + event.text)
            self.events.append(event)
            now = time.perf_counter()
            self.speed = f"{tokens} tokens, {tokens / (now - started):,.0f} tokens/s"
            if now - drawn >= SECONDS_BETWEEN_UPDATES:
                drawn = now
                yield

    def _events(self, assistant: Assistant, before: Sequence[Message]) -> Iterator[tuple[Event, int]]:
        model = assistant.model
        if model.lineage.chats:
            answer = assistant.stream([*before, {"role": "user", "content": self.question}])
            yield from ((event, answer.tokens) for event in answer)
            self.messages = answer.messages
            return
        yield Event("notice", "This model has not been tuned to chat, so it continues your text."), 0
        for completion in stream(model, document_prompt(model, self.question), assistant.sampling):
            yield Event("content", completion.latest), len(completion.ids)
        self.messages = [{"role": "assistant", "content": completion.text}]

    def fail(self, error: UserError) -> None:
        self.events.append(Event("notice", str(error)))

    def shown(self) -> list[gr.ChatMessage]:
        return [gr.ChatMessage(_verbatim(self.question), "user"), *map(_shown, self.events)]


def _shown(event: Event) -> gr.ChatMessage:
    if event.kind in PANELS:
        return gr.ChatMessage(_verbatim(event.text), metadata={"title": PANELS[event.kind], "status": "done"})
    if event.kind == "notice":
        return gr.ChatMessage(f'<p class="notice">{html.escape(event.text)}</p>')
    protected = re.sub(r"(?<=[\d)])\*+(?=[\d(])", lambda stars: TIMES * len(stars[0]), event.text)
    return gr.ChatMessage(MARKDOWN.render(protected).replace(TIMES, "*"))


def _verbatim(text: str) -> str:
    return f'<p class="verbatim">{html.escape(text)}</p>'
