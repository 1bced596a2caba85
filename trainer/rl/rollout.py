"""Sample episodes from the weights that are being trained. The same code serves tasks with tools and without."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from ...chat.conversation import Assistant, Exchange, finish_all
from ...dataset.records import Problem
from ...device.kernels.cross_entropy import IGNORED
from ...model.batching.shared_prefix import LabeledCompletion, PrefixGroup, next_token_group
from ...model.inference.scheduler import Scheduler
from ...text.messages import Message


@dataclass(frozen=True)
class Episode:
    """One attempt at a problem. Its token ids are the sampled ones, and are never encoded again from text."""

    problem: Problem
    prompt_ids: list[int]
    completion_ids: list[int]  # All that follows the prompt.
    loss_mask: list[bool]  # True where the model sampled the token. The others are tool results and their template.
    log_probs: list[float]  # The sampler's, one for each sampled token.
    messages: list[Message]
    finished: bool  # It ended by itself, and not at the limit on tokens or on turns.
    raw_replies: Sequence[str] = ()  # Each reply's text, before it was parsed into a message.

    @property
    def replies(self) -> list[str]:
        return [message["content"] for message in self.messages if message["role"] == "assistant"]

    @property
    def reply(self) -> str:
        """The final reply."""
        return self.replies[-1]

    @property
    def used_tools(self) -> bool:
        return not all(self.loss_mask)

    def __str__(self) -> str:
        parts = [self.problem.prompt[-1]["content"][-120:], "▸"]
        for message in self.messages:
            parts.append(f"(gets {message['content']})" if message["role"] == "tool" else message["content"])
            parts += [f"(calls {call['function']})" for call in message.get("tool_calls", [])]
        return " ".join(filter(None, parts)) + ("" if self.finished else " (cut off)")


@dataclass(frozen=True)
class ScoredGroup:
    """The episodes that were sampled for one prompt, with their rewards."""

    episodes: list[Episode]
    rewards: Tensor  # [episodes]

    @property
    def lengths(self) -> list[int]:
        """The number of sampled tokens in each episode."""
        return [len(episode.log_probs) for episode in self.episodes]

    @cached_property
    def log_probs(self) -> Tensor:
        """The sampler's log-probability of every sampled token, episode after episode."""
        return torch.tensor([log_prob for episode in self.episodes for log_prob in episode.log_probs])

    @cached_property
    def sequences(self) -> PrefixGroup:
        return to_prefix_group(self.episodes)


class RolloutRequest(NamedTuple):
    problem: Problem
    assistant: Assistant  # It has the sampling settings and the tools.
    sample_id: int  # With the seed it decides every random draw, whatever else is in the batch.


def sample_episodes(scheduler: Scheduler, requests: Sequence[RolloutRequest], group_size: int) -> list[list[Episode]]:
    """Return a group of episodes for each request. All are decoded in one batch, and each prompt is read once."""
    groups = []
    for problem, assistant, sample_id in requests:
        prompt = assistant.render(problem.prompt)  # It samples from the whole policy, even a classifier's.
        stream_ids = range(sample_id * group_size, (sample_id + 1) * group_size)
        groups.append((problem, [Exchange(scheduler, prompt, stream_id) for stream_id in stream_ids]))
    finish_all(scheduler, [exchange for _, group in groups for exchange in group])
    return [[_to_episode(problem, exchange) for exchange in group] for problem, group in groups]


def to_prefix_group(episodes: Sequence[Episode]) -> PrefixGroup:
    """Return the training input for one prompt's episodes. Only the sampled tokens have labels."""
    completions = []
    for episode in episodes:
        masked = zip(episode.completion_ids, episode.loss_mask, strict=True)
        labels = [token if is_sampled else IGNORED for token, is_sampled in masked]
        completions.append(LabeledCompletion(episode.completion_ids, labels))
    return next_token_group(episodes[0].prompt_ids, completions)


def _to_episode(problem: Problem, exchange: Exchange) -> Episode:
    """Join an exchange's turns. Each turn's prompt is the previous prompt and its reply, and then a tool's result."""
    turns = exchange.completions
    prompt_ids = turns[0].prompt
    loss_mask: list[bool] = []
    for turn in turns:
        num_tool_tokens = len(turn.prompt) - len(prompt_ids) - len(loss_mask)
        loss_mask += [False] * num_tool_tokens + [True] * len(turn.ids)
    return Episode(
        problem=problem,
        prompt_ids=prompt_ids,
        completion_ids=(turns[-1].prompt + turns[-1].ids)[len(prompt_ids) :],
        loss_mask=loss_mask,
        log_probs=[log_prob for turn in turns for log_prob in turn.log_probs],
        messages=exchange.messages,
        finished=exchange.finished,
        raw_replies=[turn.text for turn in turns],
    )
