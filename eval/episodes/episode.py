"""Sample episodes. The same code serves one reply, tool calls, and an environment of several turns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...chat.conversation import Assistant, Exchange, Prompt, finish_all
from ...chat.tools import Toolbox
from ...dataset.records import Problem
from ...model.inference.context import PromptTooLong
from ...model.inference.scheduler import Scheduler
from ...text.messages import Message
from .environment import Environment, Instance
from .user_code import EpisodeFailed


@dataclass(frozen=True)
class Episode:
    """One attempt at a problem. Its token ids are the sampled ones, and are never encoded again from text."""

    problem: Problem  # Its prompt has the environment's first observation.
    prompt_ids: list[int]
    completion_ids: list[int]  # All that follows the prompt.
    loss_mask: list[bool]  # True where the model sampled the token. The others are observations and their template.
    log_probs: list[float]  # The sampler's, one for each sampled token.
    messages: list[Message]
    finished: bool  # It ended by itself, and not at the limit on tokens or on turns.
    raw_replies: Sequence[str] = ()  # Each reply's text, before it was parsed into a message.
    environment: object = None  # The instance of the user's class.
    environment_reward: float = 0.0

    @property
    def replies(self) -> list[str]:
        return [message["content"] for message in self.messages if message["role"] == "assistant"]

    @property
    def reply(self) -> str:
        """The final reply."""
        return self.replies[-1]

    @property
    def used_tools(self) -> bool:
        return any(message["role"] == "tool" for message in self.messages)

    def __str__(self) -> str:
        return f"{self.problem.prompt[-1]['content'][-120:]} ▸ {self.transcript}".strip()

    @property
    def transcript(self) -> str:
        """All that follows the prompt, as text for a person to read."""
        parts = []
        for message in self.messages:
            parts.append(message["content"] if message["role"] == "assistant" else f"(gets {message['content']})")
            parts += [f"(calls {call['function']})" for call in message.get("tool_calls", [])]
        return " ".join(filter(None, parts)) + ("" if self.finished else " (cut off)")


class RolloutRequest(NamedTuple):
    problem: Problem
    assistant: Assistant  # It has the sampling settings and the tools.
    sample_id: int  # With the sampling's seed it decides every draw of a token, whatever else is in the batch.
    environment: Environment | None = None
    environment_seed: int = 0


def sample_episodes(scheduler: Scheduler, requests: Sequence[RolloutRequest], group_size: int) -> list[list[Episode]]:
    """Return a group of episodes for each request. All are decoded in one batch, and each prompt is read once."""
    running = [
        (request.problem, instance, Exchange(scheduler, prompt, request.sample_id * group_size + index))
        for request in requests
        for index, (instance, prompt) in enumerate(_begin(request, group_size))
    ]
    finish_all(scheduler, [exchange for *_, exchange in running])
    any_finished = any(exchange.finished for *_, exchange in running)
    for _, instance, exchange in running:
        if instance and exchange.messages[-1]["role"] == "user":  # The environment wanted another reply.
            if len(exchange.completions) == (limit := exchange.prompt.assistant.max_turns):
                raise instance.never_ended(f"after {limit} turns, the --max_turns that this began with")
            if not any_finished:  # Otherwise this episode was only wordy, and counts as cut off.
                raise instance.never_ended("when the model's context was full")
    episodes = [_to_episode(*each) for each in running]
    return [episodes[start : start + group_size] for start in range(0, len(episodes), group_size)]


def _begin(request: RolloutRequest, group_size: int) -> list[tuple[Instance | None, Prompt]]:
    """Return each episode's environment and first prompt. It samples from the whole policy, even a classifier's."""
    problem, assistant, _, environment, seed = request
    if not environment:
        return [(None, assistant.render(problem.prompt))] * group_size
    beginnings: list[tuple[Instance | None, Prompt]] = []
    for _ in range(group_size):
        instance = Instance(environment, problem, seed)
        toolbox = Toolbox([*assistant.toolbox.functions, *instance.tools])
        try:
            beginnings.append(
                (instance, replace(assistant, toolbox=toolbox, user=instance.step).render(instance.prompt))
            )
        except PromptTooLong as error:
            raise EpisodeFailed(f"{environment.name} began with too much text. {error}", instance) from None
    return beginnings


def _to_episode(problem: Problem, instance: Instance | None, exchange: Exchange) -> Episode:
    """Join an exchange's turns. Each turn's prompt is the previous prompt and its reply, and then an observation."""
    turns = exchange.completions
    prompt_ids = turns[0].prompt
    loss_mask: list[bool] = []
    for turn in turns:
        num_observed = len(turn.prompt) - len(prompt_ids) - len(loss_mask)
        loss_mask += [False] * num_observed + [True] * len(turn.ids)
    return Episode(
        problem=replace(problem, prompt=instance.prompt) if instance else problem,
        prompt_ids=prompt_ids,
        completion_ids=(turns[-1].prompt + turns[-1].ids)[len(prompt_ids) :],
        loss_mask=loss_mask,
        log_probs=[log_prob for turn in turns for log_prob in turn.log_probs],
        messages=exchange.messages,
        finished=exchange.finished,
        raw_replies=[turn.text for turn in turns],
        environment=instance and instance.state,
        environment_reward=instance.total_reward() if instance else 0.0,
    )
