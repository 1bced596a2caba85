"""The Compare tab. Two models answer one prompt on sides drawn at random, and are named only after the vote."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest

import gradio as gr

from ....base.wording import plural
from ..widgets import Inputs, Updates, act, fragment, message_box, note, offer, on, on_message, picker, text_area, then
from .controls import Controls, chat_window
from .transcript import Turn, stop
from .votes import count_pairs, save_vote, tally


@dataclass
class Comparison:
    turns: list[Turn] = field(default_factory=list)  # Those of sides A and B.
    is_blind: bool = True

    @property
    def has_ended(self) -> bool:
        return bool(self.turns) and all(turn.state == "ended" for turn in self.turns)

    @property
    def is_void(self) -> bool:
        """Whether there is nothing to judge, because a model has failed or neither has said anything."""
        has_reply = any(turn.history() for turn in self.turns)
        return self.has_ended and (any(turn.has_failed for turn in self.turns) or not has_reply)

    @property
    def awaits_vote(self) -> bool:
        return self.is_blind and self.has_ended and not self.is_void


class CompareTab:
    def __init__(self, controls: Controls) -> None:
        self._controls = controls
        self._root = controls.models.catalog.root
        self._state = gr.State(Comparison())
        gr.HTML(
            note("Both models answer, on sides that are drawn at random. They are named after your vote."),
            padding=False,
        )
        with gr.Row():
            self.models = [picker(label, min_width=260) for label in ("One model", "The other model")]
        with gr.Row():
            self._windows = [chat_window("36vh", f"Reply {side}", min_width=300) for side in "AB"]
        with gr.Row():
            labels = ("A is better", "Neither", "B is better")
            self._votes = [gr.Button(label, interactive=False, min_width=90) for label in labels]
        self._textbox = message_box("both", "Ask both models", stop_btn="Stop")
        self.status = text_area("verdict")
        self._tally = text_area("tally")
        self.train = gr.Button("Train on my votes", visible=False)
        self.refresh_outputs: list[gr.Component] = [*self.models, self._tally, self.train]

    def connect(self) -> list[object]:
        """Return the events after which the tally changes."""
        sides = [*self._windows, *self._votes]
        view = [self.status, *sides]
        asked = on_message(self._textbox, self._ask, [self._state, *self.models], view)
        then(asked, self._reply, [self._state, *self._controls.inputs], view, queue="model")
        on(self._textbox.stop, self._stop, [self._state], view)
        return [
            act(button.click, partial(self._vote, side), self.status, [self._state], sides, concurrency_id="vote")
            for button, side in zip(self._votes, (0, None, 1), strict=True)
        ]

    def refresh(self, values: Inputs) -> Updates:
        names = self._controls.models.catalog.text_models()
        pairs = count_pairs(self._root)
        updates: Updates = {each: offer(names, values[each], default) for default, each in enumerate(self.models)}
        return updates | {
            self._tally: fragment("table", rows=tally(self._root)),
            self.train: gr.update(value=f"Train on my votes ({plural(pairs, 'pair')})", visible=pairs > 0),
        }

    def _view(self, comparison: Comparison) -> Updates:
        sides = zip(self._windows, comparison.turns, strict=False)
        updates: Updates = {
            window: turn.render(comparison.is_blind and not comparison.is_void) for window, turn in sides
        }
        if comparison.is_void:
            updates[self.status] = note("There are no two replies to choose between, so there is no vote.")
        return updates | {button: gr.update(interactive=comparison.awaits_vote) for button in self._votes}

    def _ask(self, values: Inputs) -> Updates:
        comparison: Comparison = values[self._state]
        stop(comparison.turns)
        turns = [Turn(values[self._textbox], str(values[model])) for model in self.models]
        comparison.turns, comparison.is_blind = random.sample(turns, len(turns)), True
        return self._view(comparison) | {self.status: ""}

    def _stop(self, values: Inputs) -> Updates:
        stop(values[self._state].turns)
        return self._view(values[self._state])

    def _reply(self, values: Inputs) -> Iterator[Updates]:
        comparison: Comparison = values[self._state]
        for _ in zip_longest(*(self._controls.answer(turn, values) for turn in comparison.turns)):
            yield self._view(comparison)
        yield self._view(comparison)

    def _vote(self, side: int | None, values: Inputs) -> Updates:
        comparison: Comparison = values[self._state]
        if not comparison.turns:
            return {self.status: note("The server has restarted, so this vote is not saved. Ask again.", "problem")}
        if not comparison.awaits_vote:  # This is the second click of a double click.
            return {self.status: gr.skip()}
        first, second = comparison.turns
        outcome = "Nothing was saved."
        if side is not None:
            flaw = save_vote(self._root, comparison.turns[side], comparison.turns[1 - side])
            outcome = f"The vote counts, but is not for training: {flaw}." if flaw else "Saved as a preference pair."
        comparison.is_blind = False
        return self._view(comparison) | {self.status: note(f"A was {first.model}, and B was {second.model}. {outcome}")}
