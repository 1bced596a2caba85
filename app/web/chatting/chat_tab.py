"""The Chat tab. Every update draws the conversation as it is then, so a late one cannot bring back a cleared chat."""

from collections.abc import Iterator
from functools import partial

import gradio as gr
from pydantic import BaseModel, ValidationError

from ..uploads import has_upload
from ..widgets import Inputs, Updates, offer, on, picker, then
from .controls import Controls, chat_window
from .transcript import Turn, stop


class Conversation(BaseModel):
    """One browser tab's conversation. The browser stores a copy, so that it survives a reload and a restart."""

    model: str | None = None
    documents: str = ""  # The id of an upload.
    turns: list[Turn] = []

    @classmethod
    def from_json(cls, stored: object) -> "Conversation":
        """Read the browser's copy. A first visit has none, and another version's may not fit: both start anew."""
        try:
            conversation = cls.model_validate_json(str(stored))
        except ValidationError:
            return cls()
        stop(conversation.turns)
        return conversation


class ChatTab:
    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self._state = gr.State(None)  # The Conversation. It is None in a server that has restarted under the page.
        # Gradio encrypts what it stores. The key has to outlast a restart, and the browser is sent it anyway.
        self._stored = gr.BrowserState("", storage_key="kindling-conversation", secret="kindling")
        self.model = picker("Model")
        self.refresh_inputs: list[gr.Component] = [self.model, self._state]
        self.refresh_outputs = [self.model]
        self._window = chat_window("48vh")
        self._textbox = gr.Textbox(
            show_label=False, placeholder="Type a message", submit_btn=True, autofocus=True, elem_id="message"
        )
        with gr.Row():
            self._buttons = [gr.Button(label, size="sm", min_width=80) for label in ("Stop", "Retry", "New chat")]

    def connect(self, page: gr.Blocks) -> None:
        stop_button, retry, clear = self._buttons
        upload_id = self._controls.upload_id
        inputs = [self._state, self._stored, self.model, upload_id]
        view = [self._state, self._stored, self._window]
        in_order = partial(on, concurrency_id="conversation")
        in_order(page.load, self._restore, [self._state, self._stored], [*view, self.model, upload_id])
        in_order([self.model.change, upload_id.change], self._remember, inputs, [self._state, self._stored])
        in_order(stop_button.click, self._stop, inputs, view)
        in_order([clear.click, self._window.clear], self._clear, inputs, view)
        # A question is shown at once, and then waits in Gradio's queue, which generates one reply at a time.
        box = self._textbox
        asked = in_order(box.submit, self._ask, [*inputs, box], [*view, box], trigger_mode="multiple")
        for event in (asked, in_order(retry.click, self._retry, inputs, view)):
            then(event, self._reply, [self._state, *self._controls.inputs], view, queue="model")

    def refresh(self, values: Inputs) -> Updates:
        names = self._controls.models.catalog.text_models()
        conversation: Conversation | None = values[self._state]
        if conversation is None:  # The page has yet to restore its choice.
            return {self.model: gr.update(choices=names)}
        return {self.model: offer(names, values[self.model] or conversation.model)}

    def _restore(self, values: Inputs) -> Updates:
        conversation = values[self._state] or Conversation.from_json(values[self._stored])
        catalog = self._controls.models.catalog
        names = catalog.text_models()
        if conversation.model not in names or (catalog.requested and not conversation.turns):
            conversation.model = next(iter(names), None)
        if not has_upload(catalog.root, conversation.documents):
            conversation.documents = ""
        return self._view(conversation) | {
            self.model: gr.update(choices=names, value=conversation.model),
            self._controls.upload_id: conversation.documents,
        }

    def _conversation(self, values: Inputs) -> Conversation:
        conversation: Conversation = values[self._state] or Conversation.from_json(values[self._stored])
        first_listed = self._controls.models.catalog.text_models()[:1]  # A question may come before `_restore` has.
        conversation.model = str(values[self.model] or conversation.model or "".join(first_listed))
        conversation.documents = values[self._controls.upload_id] or ""
        return conversation

    def _view(self, conversation: Conversation) -> Updates:
        messages = [message for turn in conversation.turns for message in turn.render()]
        return {self._state: conversation, self._stored: conversation.model_dump_json(), self._window: messages}

    def _remember(self, values: Inputs) -> Updates:
        conversation = self._conversation(values)
        return {self._state: conversation, self._stored: conversation.model_dump_json()}

    def _ask(self, values: Inputs) -> Updates:
        conversation = self._conversation(values)
        if values[self._textbox].strip():
            conversation.turns.append(Turn(values[self._textbox], str(conversation.model)))
        return self._view(conversation) | {self._textbox: ""}

    def _retry(self, values: Inputs) -> Updates:
        conversation = self._conversation(values)
        stop(conversation.turns)
        if conversation.turns:
            conversation.turns[-1] = Turn(conversation.turns[-1].question, str(conversation.model))
        return self._view(conversation)

    def _stop(self, values: Inputs) -> Updates:
        conversation = self._conversation(values)
        stop(conversation.turns)
        return self._view(conversation)

    def _clear(self, values: Inputs) -> Updates:
        conversation = self._conversation(values)
        stop(conversation.turns)
        conversation.turns.clear()
        return self._view(conversation)

    def _reply(self, values: Inputs) -> Iterator[Updates]:
        conversation: Conversation | None = values[self._state]
        if conversation is None:
            raise gr.Error("The server has restarted. Reload the page.", print_exception=False)
        turns = list(conversation.turns)
        for index, turn in enumerate(turns):
            for _ in self._controls.answer(turn, values, turns[:index]):
                yield self._view(conversation)
        yield self._view(conversation)
