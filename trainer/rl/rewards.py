"""An episode's reward is a weighted sum of built-in rewards, a reward model's score and the user's own functions."""

import difflib
import inspect
import math
import re
from collections.abc import Callable, Sequence
from copy import deepcopy
from pathlib import Path
from typing import NamedTuple

from ...base.errors import UserError
from ...chat.python_file import run_python_file
from ...device.runtime import Runtime
from ...eval.answers import matches_answers
from ...eval.match import MatchProblem, field_f1, is_match
from ...eval.reward_model import RewardModel
from ...text.reply_format import CALL_FORMATS, VISIBLE_MARKS
from ..algorithm import StepFailed
from .rollout import Episode

CUT_OFF_PENALTY = 1.0  # It is subtracted from a reward model's score, since that sees every reply as if it had ended.
PARTIAL_CREDIT = 0.5  # The most that JSON earns without matching, so that a match always earns clearly more.
BUILT_IN_REWARDS = ("answer", "match", "format", "length", "model")
REMEDY = "Fix it, and continue with --from_resume 1."
# A user's function asks for these values by naming its parameters after them.
ARGUMENTS: dict[str, Callable[[Episode], object]] = {
    "prompt": lambda episode: episode.problem.question,
    "reply": lambda episode: episode.reply,
    "answers": lambda episode: list(episode.problem.answers),
    "messages": lambda episode: deepcopy([*episode.problem.prompt, *episode.messages]),
    "finished": lambda episode: episode.finished,
}

RewardFunction = Callable[[Episode], object]


class Reward(NamedTuple):
    name: str  # As its metric is named.
    weight: float
    source: RewardFunction | RewardModel
    full_name: str  # As error messages name it, with the file of a user's function.

    def score(self, episodes: Sequence[Episode], runtime: Runtime) -> list[float]:
        """Return this reward for each episode, without its weight. Raise `StepFailed` if it gives no usable number."""
        if isinstance(self.source, RewardModel):
            return _score_with_model(self.source, episodes, runtime)
        return _score_each(self.full_name, self.source, episodes)


class Scores(NamedTuple):
    total: list[float]  # The weighted sum for each episode.
    by_reward: dict[str, list[float]]


def score_episodes(rewards: Sequence[Reward], episodes: Sequence[Episode], runtime: Runtime) -> Scores:
    by_reward = {reward.name: reward.score(episodes, runtime) for reward in rewards}
    total = [sum(reward.weight * by_reward[reward.name][i] for reward in rewards) for i in range(len(episodes))]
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


def choose_rewards(specs: Sequence[str], reward_model: RewardModel | None, max_gen_len: int) -> list[Reward]:
    """Parse the values of --reward, such as `answer`, `length:0.1` and `mine.py:rhymes:2`."""
    built_in: dict[str, RewardFunction | RewardModel | None] = {
        "answer": is_correct,
        "match": match_reward,
        "format": is_well_formed,
        "length": lambda episode: -len(episode.log_probs) / max_gen_len,
        "model": reward_model,
    }
    rewards: dict[str, Reward] = {}
    for spec in specs:
        name, weight = split_reward_weight(spec)
        full_name = name
        if name in BUILT_IN_REWARDS:
            source = built_in[name]
        else:
            source = _load_function(name, list(BUILT_IN_REWARDS))
            function_name = name.rpartition(":")[2]
            uses = sum(function_name in other.split(":")[1:] for other in specs)
            if uses == 1 and function_name not in built_in:  # Its metric needs no file name to be unique.
                name = function_name
        if source is None:
            raise UserError("--reward model needs a model. Name one with --reward_model_path.")
        if name in rewards:
            raise UserError(f"--reward names {name} twice. Give it once, with a weight: {name}:2")
        rewards[name] = Reward(name, weight, source, full_name)
    if rewards.keys() >= {"answer", "match"}:
        raise UserError("--reward answer and match read the data's answers in different ways. Give one of them.")
    if reward_model and "model" not in rewards:
        rewards["model"] = Reward("model", 1.0, reward_model, "model")
    return list(rewards.values())


def _score_each(name: str, function: RewardFunction, episodes: Sequence[Episode]) -> list[float]:
    scores = []
    for episode in episodes:
        try:
            value = function(episode)
        except (Exception, SystemExit) as error:  # A user's function may raise anything.
            raise _failure(name, f"raised {type(error).__name__}: {error}", episode) from error
        scores.append(_to_number(name, value, episode))
    return scores


def _score_with_model(model: RewardModel, episodes: Sequence[Episode], runtime: Runtime) -> list[float]:
    def score(batch: Sequence[Episode]) -> list[float]:
        texts = ["\n".join(episode.replies) if model.is_process_reward else episode.reply for episode in batch]
        return model.score(
            [(episode.problem.prompt, text) for episode, text in zip(batch, texts, strict=True)], runtime
        )

    try:
        scores = score(episodes)
    except Exception as error:  # Someone else's model may raise anything.
        _score_each(
            model.name, lambda episode: score([episode])[0], episodes
        )  # This names an episode that is at fault.
        raise StepFailed(f"The reward {model.name} raised {type(error).__name__}: {error}\n{REMEDY}") from error
    return [
        _to_number(model.name, value, episode) - (0 if episode.finished else CUT_OFF_PENALTY)
        for episode, value in zip(episodes, scores, strict=True)
    ]


def _to_number(name: str, value: object, episode: Episode) -> float:
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not abs(number) < 1e12:  # Written this way, NaN fails too.
        raise _failure(name, f"returned {value!r:.60}, which is not a usable number", episode)
    return number


def _failure(name: str, problem: str, episode: Episode) -> StepFailed:
    return StepFailed(f"The reward {name} {problem}\nThe episode: {episode!s:.1000}\n{REMEDY}")


def _load_function(spec: str, built_in_names: list[str]) -> RewardFunction:
    """Load the function that `FILE.py:FUNCTION` names, and wrap it to take an episode."""
    path, _, name = spec.rpartition(":")
    if not path.endswith(".py"):
        hint = "".join(f" Did you mean {word}?" for word in difflib.get_close_matches(spec, built_in_names, n=1))
        raise UserError(f"Unknown --reward {spec}.{hint} Choose from {', '.join(built_in_names)} and FILE.py:FUNCTION.")
    functions = run_python_file(Path(path).expanduser(), "--reward")
    if name not in functions:
        raise UserError(f"{path} defines no function {name}. It has: {', '.join(functions) or 'none'}.")
    parameters = inspect.signature(functions[name]).parameters
    for key, parameter in parameters.items():
        if key not in ARGUMENTS and parameter.default is parameter.empty:
            raise UserError(f"The reward {spec} asks for {key}. Its parameters can be: {', '.join(ARGUMENTS)}.")
    return lambda episode: functions[name](**{key: ARGUMENTS[key](episode) for key in parameters if key in ARGUMENTS})
