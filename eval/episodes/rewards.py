"""An episode's reward is a weighted sum of built-in rewards, a model's or an environment's, and the user's own."""

import re
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

from ...base.errors import UserError
from ...chat.python_file import load_callable
from ...device.runtime import Runtime
from ...text.reply_format import CALL_FORMATS, VISIBLE_MARKS
from ..answers import matches_answers
from ..match import MatchProblem, field_f1, is_match
from ..reward_model import RewardModel
from .episode import Episode
from .user_code import EpisodeFailed, call, to_number
from .user_rewards import UserReward

CUT_OFF_PENALTY = 1.0  # It is subtracted from a reward model's score, since that sees every reply as if it had ended.
PARTIAL_CREDIT = 0.5  # The most that JSON earns without matching, so that a match always earns clearly more.
BUILT_IN_REWARDS = ("answer", "match", "format", "length", "model", "environment")


class Reward(NamedTuple):
    name: str  # As its metric is named.
    weight: float
    source: Callable[[Episode], float] | UserReward | RewardModel

    def score(self, episodes: Sequence[Episode], runtime: Runtime, step: int = 0) -> Sequence[float | None]:
        """Return this reward for each episode, without its weight, or None where it does not apply."""
        if isinstance(self.source, RewardModel):
            return _score_with_model(self.source, episodes, runtime)
        if isinstance(self.source, UserReward):
            return self.source(episodes, step)
        return list(map(float, map(self.source, episodes)))


class Scores(NamedTuple):
    total: list[float | None]  # The weighted sum for each episode, or None if no reward applies to it.
    by_reward: dict[str, list[float]]  # Each reward's values, where it applies.


def score_episodes(rewards: Sequence[Reward], episodes: Sequence[Episode], runtime: Runtime, step: int = 0) -> Scores:
    total: list[float | None] = [None] * len(episodes)
    by_reward: dict[str, list[float]] = {reward.name: [] for reward in rewards}
    for reward in rewards:
        for index, value in enumerate(reward.score(episodes, runtime, step)):
            if value is not None:
                total[index] = (total[index] or 0) + reward.weight * value
                by_reward[reward.name].append(value)
    return Scores(total, by_reward)


def is_correct(episode: Episode) -> bool:
    """Return whether it ended with the right answer. Under --reward match, that is the whole expected reply."""
    problem = episode.problem
    if isinstance(problem, MatchProblem):
        return episode.finished and is_match(problem.answers[0], episode.reply)
    return episode.finished and matches_answers(episode.reply, problem.answers, problem.question)


def match_reward(episode: Episode) -> float:
    """Return 1 for the expected reply. Other JSON earns part of that, so that a group with no match has a signal."""
    if is_correct(episode):
        return 1.0
    return PARTIAL_CREDIT * field_f1(episode.problem.answers[0], episode.reply) if episode.finished else 0.0


def is_well_formed(episode: Episode) -> bool:
    """Return whether it ended with a reply, left no tag open or stray, and made only tool calls that could be run."""
    has_stray_tag = any(tag in text for text in episode.replies for tag in VISIBLE_MARKS)
    pairs = {(form.start, form.end) for form in CALL_FORMATS if form.end}
    has_open_call = any(text.count(start) != text.count(end) for text in episode.raw_replies for start, end in pairs)
    has_failed_call = any(turn["role"] == "tool" and turn["content"].startswith("Error: ") for turn in episode.messages)
    return episode.finished and bool(episode.reply.strip()) and not (has_stray_tag or has_open_call or has_failed_call)


def split_reward_weight(spec: str) -> tuple[str, float]:
    weighted = re.fullmatch(r"(.+):(-?(?:\d{1,9}\.?\d*|\.\d+)(?:e-\d+)?)", spec)
    return (weighted[1], float(weighted[2])) if weighted else (spec, 1.0)


def choose_rewards(
    specs: Sequence[str],
    reward_model: RewardModel | None,
    max_gen_len: int,
    columns: Collection[str] = (),
    has_environment: bool = False,
) -> list[Reward]:
    """Parse the values of --reward, such as `answer`, `length:0.1` and `mine.py:rhymes:2`."""
    built_in: dict[str, Callable[[Episode], float] | RewardModel | None] = {
        "answer": is_correct,
        "match": match_reward,
        "format": is_well_formed,
        "length": lambda episode: -len(episode.log_probs) / max_gen_len,
        "model": reward_model,
        "environment": (lambda episode: episode.environment_reward) if has_environment else None,
    }
    rewards: dict[str, Reward] = {}
    for name, weight in map(split_reward_weight, specs):
        source = (
            built_in[name] if name in built_in else UserReward(name, load_callable(name, "--reward", built_in), columns)
        )
        if source is None:
            needed = "a --reward_model_path" if name == "model" else "an --environment that gives one"
            raise UserError(f"--reward {name} needs {needed}. Name one.")
        function_name = name.rpartition(":")[2]
        if function_name not in built_in and sum(function_name in other.split(":")[1:] for other in specs) == 1:
            name = function_name  # Its metric needs no file name to be unique.
        if name in rewards:
            raise UserError(f"--reward names {name} twice. Give it once, with a weight: {name}:2")
        rewards[name] = Reward(name, weight, source)
    if rewards.keys() >= {"answer", "match"}:
        raise UserError("--reward answer and match read the data's answers in different ways. Give one of them.")
    return list(rewards.values())


def _score_with_model(model: RewardModel, episodes: Sequence[Episode], runtime: Runtime) -> list[float]:
    def score(batch: Sequence[Episode]) -> list[float]:
        texts = ["\n".join(episode.replies) if model.is_process_reward else episode.reply for episode in batch]
        return model.score([(each.problem.prompt, text) for each, text in zip(batch, texts, strict=True)], runtime)

    what = f"The reward {model.name}"
    try:
        scores = call(what, episodes[0], partial(score, episodes))
    except EpisodeFailed:
        for episode in episodes:  # This names an episode that is at fault.
            call(what, episode, partial(score, [episode]))
        raise
    return [
        to_number(what, episode, value) - (0 if episode.finished else CUT_OFF_PENALTY)
        for episode, value in zip(episodes, scores, strict=True)
    ]
