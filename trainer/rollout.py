"""Sample episodes from the weights that are being trained: the one implementation, with tools or without."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..chat.conversation import Answer, Assistant, finish_all
from ..dataset.records import Problem
from ..dataset.trees import Branch, Tree, continuations
from ..model.generation import Decoder
from ..model.loss import IGNORED
from ..model.messages import Message
from ..model.renderer import Renderer


@dataclass(frozen=True)
class Episode:
    """One attempt at a problem. Its ids are the very ones that were sampled; they are never made again from text."""

    problem: Problem
    prompt: list[int]
    ids: list[int]  # All that follows the prompt.
    mask: list[bool]  # Whether the model chose each. The others are a tool's result and the template around it.
    log_probs: list[float]  # The sampler's, one for each token that the model chose.
    messages: list[Message]
    finished: bool  # It ended by itself, not at the limit on tokens or on turns.
    written: Sequence[str] = ()  # Each reply's text, before it was read as a message.

    @property
    def reply(self) -> str:
        return self.said[-1]

    @property
    def said(self) -> list[str]:
        return [message["content"] for message in self.messages if message["role"] == "assistant"]

    @property
    def used_tools(self) -> bool:
        return not all(self.mask)

    def __str__(self) -> str:
        parts = [self.problem.prompt[-1]["content"][-120:], "▸"]
        for message in self.messages:
            parts.append(f"(gets {message['content']})" if message["role"] == "tool" else message["content"])
            parts += [f"(calls {call['function']})" for call in message.get("tool_calls", [])]
        return " ".join(filter(None, parts)) + ("" if self.finished else " (cut off)")


class Request(NamedTuple):
    problem: Problem
    assistant: Assistant
    number: int  # With the seed, it decides every draw, whatever else is in the batch.


def roll_out(decoder: Decoder, renderer: Renderer, requests: Sequence[Request], samples: int) -> list[list[Episode]]:
    """A group of episodes for each request, all in one batch. The decoder reads each group's prompt once."""
    groups = []
    for problem, assistant, number in requests:
        prompt = renderer.prompt(problem.prompt, assistant.toolbox.schemas, assistant.thinking)
        draws = range(number * samples, (number + 1) * samples)
        groups.append([Answer(assistant, decoder, renderer, problem.prompt, draw, prompt) for draw in draws])
    finish_all(decoder, [answer for group in groups for answer in group])
    return [
        [_episode(request.problem, answer) for answer in group] for request, group in zip(requests, groups, strict=True)
    ]


def group_tree(group: Sequence[Episode]) -> Tree:
    """For training: the prompt once, and a branch for each episode, labelled where the model chose."""
    labels = [[token if chosen else IGNORED for token, chosen in zip(e.ids, e.mask, strict=True)] for e in group]
    return continuations(group[0].prompt, [Branch(e.ids, own) for e, own in zip(group, labels, strict=True)])


def _episode(problem: Problem, answer: Answer) -> Episode:
    prompt, last = answer.completions[0].prompt, answer.completion
    mask: list[bool] = []
    for reply in answer.completions:
        mask += [False] * (len(reply.prompt) - len(prompt) - len(mask)) + [True] * len(reply.ids)
    log_probs = [value for reply in answer.completions for value in reply.log_probs]
    ids, written = (last.prompt + last.ids)[len(prompt) :], [reply.text for reply in answer.completions]
    return Episode(problem, prompt, ids, mask, log_probs, answer.messages, answer.finished, written)
