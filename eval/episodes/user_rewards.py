"""A user's reward function scores one episode, or in TRL's form all of a step's. None means that it does not apply."""

import inspect
import logging
from collections.abc import Callable, Collection, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from ...text.messages import Message
from .episode import Episode
from .user_code import EpisodeFailed, Parameters, call, to_number

log = logging.getLogger(__name__)

ARGUMENTS: dict[str, Callable[[Episode], object]] = {
    "prompt": lambda episode: episode.problem.question,
    "reply": lambda episode: episode.reply,
    "answers": lambda episode: list(episode.problem.answers),
    "messages": lambda episode: deepcopy([*episode.problem.prompt, *episode.messages]),
    "finished": lambda episode: episode.finished,
}
TRL_LISTS = ("prompts", "completions", "completion_ids", "environments")
TRL_ARGUMENTS = (*TRL_LISTS, "trainer_state", "log_extra", "log_metric")
TEXT_TAKEN_FOR_MESSAGES = ("string indices must be", "'str' object has no attribute 'get'")


class UserReward:
    def __init__(self, name: str, function: Callable[..., Any], columns: Collection[str]) -> None:
        self._what, self._function = f"The reward {name}", function
        parameters = inspect.signature(function).parameters
        takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        names = parameters.keys()
        self._takes_lists = not names.isdisjoint(TRL_LISTS) or (takes_all and names.isdisjoint(ARGUMENTS))
        self._reads_messages: bool | None = None
        self._parameters = Parameters(function, self._what, TRL_ARGUMENTS if self._takes_lists else ARGUMENTS, columns)

    def __call__(self, episodes: Sequence[Episode], step: int) -> list[float | None]:
        values = self._score_all(episodes, step) if self._takes_lists else map(self._score_one, episodes)
        pairs = zip(episodes, values, strict=True)
        return [None if value is None else to_number(self._what, episode, value) for episode, value in pairs]

    def _score_one(self, episode: Episode) -> object:
        arguments = self._parameters.arguments(lambda name: ARGUMENTS[name](episode), episode.problem.columns.get)
        return call(self._what, episode, lambda: self._function(**arguments))

    def _score_all(self, episodes: Sequence[Episode], step: int) -> list[object]:
        if self._reads_messages is None:
            self._choose_format(episodes[0], step)
        try:
            values = self._call(episodes, step)
        except EpisodeFailed:
            for episode in episodes:  # This names an episode that is at fault.
                self._call([episode], step)
            raise
        values = values.tolist() if isinstance(values, Tensor | np.ndarray) else values
        if not (isinstance(values, list | tuple) and len(values) == len(episodes)):
            problem = f"returned {values!r:.60}, and not a list with a number for each of {len(episodes)} completions"
            raise EpisodeFailed(f"{self._what} {problem}", episodes[0])
        return list(values)

    def _choose_format(self, episode: Episode, step: int) -> None:
        """TRL gives lists of messages if the data has them, and otherwise texts.

        Kindling also reads plain questions as conversations, so a function that cannot read a text gets messages.
        """
        row = episode.problem.columns
        self._reads_messages = isinstance(row.get("prompt", row.get("messages")), list)
        if not self._reads_messages:
            trial = replace(episode, raw_replies=[text or "?" for text in episode.raw_replies])
            try:
                self._call([trial], step)
            except EpisodeFailed as failure:  # Any other failure comes again in the real call.
                self._reads_messages = str(failure.__cause__).startswith(TEXT_TAKEN_FOR_MESSAGES)
        log.info(f"{self._what} gets each completion as {'a list of messages' if self._reads_messages else 'a text'}.")

    def _call(self, episodes: Sequence[Episode], step: int) -> Any:
        replies, as_messages = list(map(_as_written, episodes)), self._reads_messages
        built_in = {
            "prompts": [deepcopy(each.problem.prompt) if as_messages else each.problem.question for each in episodes],
            "completions": replies if as_messages else [messages[-1]["content"] for messages in replies],
            "completion_ids": [list(episode.completion_ids) for episode in episodes],
            "environments": [episode.environment for episode in episodes],
            "trainer_state": SimpleNamespace(global_step=step),
        } | dict.fromkeys(("log_extra", "log_metric"), lambda *_, **__: None)
        arguments = self._parameters.arguments(
            built_in.get, lambda column: [episode.problem.columns.get(column) for episode in episodes]
        )
        return call(self._what, episodes[0], partial(self._function, **arguments))


def _as_written(episode: Episode) -> list[Message]:
    """Return the messages up to the last reply. A reply that calls no tool has its reasoning in its text."""
    messages = deepcopy(episode.messages)
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    for index, text in zip(replies, episode.raw_replies, strict=False):
        if "tool_calls" not in messages[index]:
            messages[index] = {"role": "assistant", "content": text}
    return messages[: replies[-1] + 1]
