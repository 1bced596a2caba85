"""The Chat tab. Every update draws the conversation as it is then, so a late one cannot bring back a cleared chat."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gradio as gr
from pydantic import TypeAdapter, ValidationError

from ..widgets import Inputs, Updates, message_box, offer, on, on_message, picker, then
from .controls import Controls, chat_window
from .transcript import Turn, stop

TURNS = TypeAdapter(list[Turn])
MAX_STORED_BYTES = 1_000_000  # The copy has to fit in a request, and in the browser's storage.


@dataclass
class Conversation:
    """One browser tab's conversation. The tab stores a copy, so that it survives a reload and a restart."""

    turns: list[Turn] = field(default_factory=list)
    is_restored: bool = False

    def restore(self, stored: str) -> list[Turn]:
        """Return the turns, at first the copy's. A first visit has none, and another version's may not fit."""
        if not self.is_restored:
            with suppress(ValidationError):
                self.turns = TURNS.validate_json(stored or "[]")
            stop(self.turns)
        self.is_restored = True
        return self.turns

    def to_store(self) -> str:
        """Return as many of the last turns as fit."""
        copies = (TURNS.dump_json(self.turns[first:]) for first in range(len(self.turns) + 1))
        return next(copy for copy in copies if len(copy) <= MAX_STORED_BYTES).decode()


class ChatTab:
    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self._catalog = controls.models.catalog
        self._state = gr.State(Conversation())
        self._stored = gr.Textbox(visible=False)
        self.model = picker("Model", self._catalog.requested.name if self._catalog.requested else None)
        self.kept = [self._stored, self.model]
        self.refresh_outputs = [self.model]
        self._window = chat_window("48vh", "Conversation", show_label=False)
        self._box = message_box("message", "Type a message", autofocus=True)
        with gr.Row():
            self._buttons = [gr.Button(label, size="sm", min_width=80) for label in ("Stop", "Retry", "New chat")]

    def connect(self, restored: Any) -> None:
        """`restored` is the event at which the browser has put back what it kept."""
        stop_button, retry, clear = self._buttons
        inputs, view = [self._state, self._stored, self.model], [self._stored, self._window]
        in_order = partial(on, concurrency_id="conversation")
        then(restored, self._restore, inputs, view, queue="conversation")
        in_order(stop_button.click, self._stop, inputs, view)
        in_order([clear.click, self._window.clear], self._clear, inputs, view)
        # A question is shown at once, and then waits in Gradio's queue, which generates one reply at a time.
        asked = on_message(self._box, self._ask, inputs, view, concurrency_id="conversation")
        for event in (asked, in_order(retry.click, self._retry, inputs, view)):
            then(event, self._reply, [self._state, *self._controls.inputs], view, queue="model")

    def refresh(self, values: Inputs) -> Updates:
        return {self.model: offer(self._catalog.text_models(), values[self.model])}

    def _view(self, values: Inputs) -> Updates:
        conversation: Conversation = values[self._state]
        messages = [message for turn in conversation.turns for message in turn.render()]
        return {
            self._window: messages,
            self._stored: conversation.to_store() if conversation.is_restored else gr.skip(),
        }

    def _turns(self, values: Inputs) -> list[Turn]:
        """A server that has restarted under the page knows the conversation only from the tab's copy."""
        conversation: Conversation = values[self._state]
        return conversation.restore(values[self._stored])

    def _new_turn(self, question: str, values: Inputs) -> Turn:
        """A question may come before the list of models has."""
        return Turn(question, str(values[self.model] or "".join(self._catalog.text_models()[:1])))

    def _restore(self, values: Inputs) -> Updates:
        self._turns(values)
        return self._view(values)

    def _ask(self, values: Inputs) -> Updates:
        self._turns(values).append(self._new_turn(values[self._box], values))
        return self._view(values)

    def _retry(self, values: Inputs) -> Updates:
        stop(turns := self._turns(values))
        turns[-1:] = [self._new_turn(last.question, values) for last in turns[-1:]]
        return self._view(values)

    def _stop(self, values: Inputs) -> Updates:
        stop(self._turns(values))
        return self._view(values)

    def _clear(self, values: Inputs) -> Updates:
        stop(turns := self._turns(values))
        turns.clear()
        return self._view(values)

    def _reply(self, values: Inputs) -> Iterator[Updates]:
        turns = list(values[self._state].turns)
        for index, turn in enumerate(turns):
            for _ in self._controls.answer(turn, values, turns[:index]):
                yield self._view(values)
        yield self._view(values)
