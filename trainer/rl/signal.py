"""Notice when reinforcement learning has nothing to learn from, or when its replies collapse, and say why."""

import logging
from collections import deque
from collections.abc import Sequence
from statistics import fmean

import torch
from torch import Tensor

from ...base.wording import plural
from ...device.distributed.world import World
from ...eval.episodes.rewards import is_correct
from .rollout import ScoredGroup

log = logging.getLogger(__name__)

REWARD_TOLERANCE = 1e-5  # A reward model's rounding is not a signal.
WARNING_STEPS = (3, 30, 300)  # A warning follows this many steps in a row without a signal.
COLLAPSED = 1 / 3  # Of the length or the variety that replies had at first.
COLLAPSE_STEPS = 3


def rewards_differ(rewards: Tensor) -> bool:
    return len(rewards) > 1 and bool(rewards.max() - rewards.min() > REWARD_TOLERANCE)


class SignalWatcher:
    """It warns after several steps without a learning signal, which is a difference between rewards."""

    def __init__(self, checks_answers: bool, world: World) -> None:
        self._checks_answers = checks_answers
        self._world = world
        self._steps_without_signal = 0
        self._warnings: set[str] = set()
        self._first: dict[str, float] = {}
        self._recent: deque[dict[str, float]] = deque(maxlen=COLLAPSE_STEPS)

    def record(self, step: int, groups: Sequence[ScoredGroup], has_signal: bool) -> None:
        """Count one step, before it changes any weight. Every rank must call this together."""
        if step == 0:
            self._report_first(groups)
        if groups:
            self._watch_for_collapse(groups)
        self._steps_without_signal = 0 if any(self._world.all_gather(has_signal)) else self._steps_without_signal + 1
        if self._steps_without_signal in WARNING_STEPS:
            steps = self._steps_without_signal
            warning = f"No signal for {steps} steps: the rewards are all alike. {self._diagnose(groups)}"
            if warning not in self._warnings:
                log.warning(warning)
            self._warnings.add(warning)

    def _report_first(self, groups: Sequence[ScoredGroup]) -> None:
        own = [rewards_differ(group.rewards) for group in groups if len(group.episodes) > 1]
        if differ := [each for part in self._world.all_gather(own) for each in part]:
            text = (
                f"Signal: the replies' rewards differ for {sum(differ)} of the first {plural(len(differ), 'prompt')}."
            )
            log.info(text if any(differ) else f"{text} {self._diagnose(groups)}")

    def _watch_for_collapse(self, groups: Sequence[ScoredGroup]) -> None:
        """A reward is often cheapest to earn with one short reply to everything."""
        episodes = [episode for group in groups for episode in group.episodes]
        now = {
            "length in tokens": fmean(len(episode.log_probs) for episode in episodes),
            "share of distinct replies": len({tuple(episode.completion_ids) for episode in episodes}) / len(episodes),
        }
        self._first = self._first or now
        self._recent.append(now)
        if self._checks_answers and fmean(map(is_correct, episodes)) > 0.5:  # Right answers may be short and alike.
            return
        for name, first in self._first.items():
            if name not in self._warnings and all(each[name] < COLLAPSED * first for each in self._recent):
                self._warnings.add(name)
                log.warning(
                    f"The {name} has fallen from {first:.3g} to {now[name]:.3g}, as in: {episodes[0]!s:.300}\n"
                    "If that is not what you want, reward what is missing, or add a KL penalty or --replay."
                )

    def _diagnose(self, groups: Sequence[ScoredGroup]) -> str:
        if not groups:
            return "No reward applies to any reply: each returned None. Check --reward."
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
