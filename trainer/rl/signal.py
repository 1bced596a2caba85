"""Notice when reinforcement learning has nothing to learn from, because all rewards are equal, and say why."""

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from ...device.distributed.world import World
from .rewards import is_correct
from .rollout import ScoredGroup

log = logging.getLogger(__name__)

REWARD_TOLERANCE = 1e-5  # A reward model's rounding is not a signal.
WARNING_STEPS = (3, 30, 300)  # A warning follows this many steps in a row without a signal.


def rewards_differ(rewards: Tensor) -> bool:
    return bool(rewards.max() - rewards.min() > REWARD_TOLERANCE)


class SignalWatcher:
    """It warns after several steps without a learning signal, which is a difference between rewards."""

    def __init__(self, checks_answers: bool, world: World) -> None:
        self._checks_answers = checks_answers
        self._world = world
        self._steps_without_signal = 0
        self._warnings: set[str] = set()

    def record(self, groups: Sequence[ScoredGroup], has_signal: bool) -> None:
        """Count one step. Every rank must call this together."""
        self._steps_without_signal = 0 if any(self._world.all_gather(has_signal)) else self._steps_without_signal + 1
        if groups and self._steps_without_signal in WARNING_STEPS:
            steps = self._steps_without_signal
            warning = f"No signal for {steps} steps: the rewards are all alike. {self._diagnose(groups)}"
            if warning not in self._warnings:
                log.warning(warning)
            self._warnings.add(warning)

    def _diagnose(self, groups: Sequence[ScoredGroup]) -> str:
        episodes = [episode for group in groups for episode in group.episodes]
        rewards = torch.cat([group.rewards for group in groups])
        distinct_replies = [len({tuple(episode.completion_ids) for episode in group.episodes}) for group in groups]
        if len(episodes) * self._world.size == 1:
            return "A step has one episode, and none to compare it with. Raise --batch_size or --num_generations."
        if not any(episode.finished for episode in episodes):
            return "Every reply was cut off. Raise --max_gen_len, or --max_turns if the model calls tools."
        if all(map(is_correct, episodes)):
            return "Every reply is right already. Give harder prompts."
        if len(episodes) > len(groups) and max(distinct_replies) == 1:
            return "The replies to each prompt are all the same. Raise --temperature."
        if self._checks_answers and not any(map(is_correct, episodes)):
            return (
                "No reply is right, so there is nothing to reinforce. Give easier prompts, or tune on examples first."
            )
        if rewards_differ(rewards):
            return "They differ between prompts, but not between replies. Raise --temperature or --num_generations."
        return f"The rewards give {rewards.mean():.3g} on average, whatever is said. Check --reward."
