"""A task's episodes: their environment, their tools, and what they earn."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...chat.tools import BUILT_IN_TOOLS, Toolbox, calculate_math
from ...dataset.fingerprints import hash_text
from ...dataset.layouts.row import SkipRecord
from ...dataset.prompts import ToProblem
from ...dataset.records import Problem, columns_of
from ...text.renderer import Renderer
from ..match import match_problem
from ..reward_model import RewardModel
from .environment import Environment, Instance
from .rewards import Reward, choose_rewards, split_reward_weight
from .settings import EpisodeSettings

log = logging.getLogger(__name__)


@dataclass
class RewardedTask:
    """Call `prepare` with its problems once they are read."""

    settings: EpisodeSettings
    save_dir: Path
    default_rewards: Sequence[str]  # They apply unless --reward or an environment gives some.
    offers_calculator: bool = False  # To a prompt that has no tools of its own or of an environment's.
    own_tools: Sequence[Callable[..., Any]] = ()
    rewards: list[Reward] = field(default_factory=list)

    def __post_init__(self) -> None:
        spec, path = self.settings.environment, self.settings.reward_model_path
        self.environment = Environment(spec) if spec else None
        self.reward_model = RewardModel(path, self.save_dir) if path else None
        self._environment_rewards = bool(self.environment and self.environment.gives_reward)
        self._specs = [*(self.settings.reward or (() if self._environment_rewards else self.default_rewards))]
        self.names = {split_reward_weight(each)[0] for each in self._specs}
        for name, is_implied in (("model", path), ("environment", self._environment_rewards)):
            if is_implied and name not in self.names:
                self._specs.append(name)
                self.names.add(name)
        self.checks_answers = not self.names.isdisjoint({"answer", "match"})
        self.to_problem: ToProblem | None = match_problem if "match" in self.names else None
        self.prompt_is_optional = bool(self.environment and not self.environment.needs_prompts)
        self._functions = {function.__name__: function for function in (*BUILT_IN_TOOLS, *self.own_tools)}
        self.has_tools_of_environment = bool(self.environment and self.environment.tool_names)
        calculator = [calculate_math] * (self.offers_calculator and not self.has_tools_of_environment)
        self._default_tools = tuple(function.__name__ for function in (*calculator, *self.own_tools))
        self.toolboxes: dict[tuple[str, ...], Toolbox] = {}

    def toolbox(self, problem: Problem) -> Toolbox:
        """Return the tools that the problem names, or else the default ones."""
        names = tuple(tool["function"]["name"] for tool in problem.tools) or self._default_tools
        if names not in self.toolboxes:
            self.toolboxes[names] = Toolbox(self._functions[name] for name in names)
        return self.toolboxes[names]

    def check(self, problem: Problem, renderer: Renderer) -> None:
        """Raise `SkipRecord` if the problem's tools cannot be run, or nothing could score a reply to it."""
        if any(tool["function"]["name"] not in self._functions for tool in problem.tools):
            raise SkipRecord("a tool that is neither built in nor in --tools_file")
        if (problem.tools or self._default_tools or self.has_tools_of_environment) and not renderer.supports_tools:
            raise SkipRecord("tools, which this model's chat template drops; `kindling sft` on tool calls replaces it")
        if not problem.answers and self.names - {"format", "length"} == {"answer"}:
            raise SkipRecord(
                "no answer to check (name one with --columns answer=FIELD, compare whole replies with --reward match, "
                "or give a --reward function or --reward_model_path)"
            )

    def prepare(self, problems: Sequence[Problem], max_gen_len: int) -> Instance | None:
        """Check the user's code against the data's columns. Return the first problem's environment, as a trial."""
        columns = columns_of(problems)
        self.rewards = choose_rewards(self._specs, self.reward_model, max_gen_len, columns, self._environment_rewards)
        if self.rewards:
            log.info(f"Reward: {' + '.join(f'{reward.weight:g} x {reward.name}' for reward in self.rewards)}")
        if not self.environment:
            return None
        self.environment.use_columns(problems)
        return Instance(self.environment, problems[0], seed=0)


def episode_seed(*keys: object) -> int:
    """Return a seed for an environment, which NumPy takes too."""
    return hash_text(repr(keys)) % 2**32
