"""An environment is a class, and each episode gets an instance of its own.

`reset` returns the first observation, which joins the row's prompt. `step` takes each reply, and returns the next
observation, a reward, and whether the episode is done. A class with no `step` is in TRL's form: its public methods are
tools, and `get_reward` scores the episode at its end.
"""

import inspect
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...base.errors import UserError
from ...chat.python_file import load_callable
from ...dataset.records import Problem, columns_of
from ...text.messages import Message, is_valid_text
from .constraints import Constraints
from .guessing import Guessing
from .user_code import EpisodeFailed, Parameters, call, to_number

BUILT_IN_ENVIRONMENTS: dict[str, Callable[[], Any]] = {"constraints": Constraints, "guessing": Guessing}


class Environment:
    """What --environment names. Call `use_columns` once the data is read, and before the first episode."""

    def __init__(self, spec: str) -> None:
        self.name = f"The environment {spec}"
        self.factory = BUILT_IN_ENVIRONMENTS.get(spec) or load_callable(spec, "--environment", BUILT_IN_ENVIRONMENTS)
        self._example = example = call(self.name, "none had begun", self.factory)
        methods = [name for name, _ in inspect.getmembers(type(example), inspect.isfunction) if name[0] != "_"]
        if "reset" not in methods:
            raise UserError(f"{self.name} has no method reset. See docs/reinforcement.md.")
        # In TRL's form, a tool may be called step too. It returns only text.
        self.has_steps = "step" in methods and inspect.signature(example.step).return_annotation not in (str, "str")
        self.has_final_reward = "get_reward" in methods
        self.tool_names = [] if self.has_steps else [name for name in methods if name not in ("reset", "get_reward")]

    @property
    def gives_reward(self) -> bool:
        return self.has_steps or self.has_final_reward

    @property
    def needs_prompts(self) -> bool:
        return "prompt" in inspect.signature(self._example.reset).parameters

    def use_columns(self, problems: Sequence[Problem]) -> None:
        columns = columns_of(problems)
        built_in = ["prompt", "answers", *["seed"] * ("seed" not in columns)]
        self.parameters = Parameters(self._example.reset, self.name, built_in, columns)


class Instance:
    """One episode's environment. The episodes of a group have the same seed, so that they begin alike."""

    def __init__(self, environment: Environment, problem: Problem, seed: int) -> None:
        self._environment, self._name = environment, environment.name
        self._history = [f"(seed {seed}, row {dict(problem.columns)})"]
        self._reward = 0.0
        self.is_done = not environment.has_steps
        random.seed(seed)  # TRL's environments take no seed, and draw from the global generators.
        np.random.seed(seed)
        self.state = call(self._name, self, environment.factory)
        built_in = {"prompt": problem.question, "answers": list(problem.answers), "seed": seed}
        arguments = environment.parameters.arguments(built_in.get, problem.columns.get)
        opening = call(f"{self._name}, in reset,", self, lambda: self.state.reset(**arguments))
        if not (opening or problem.question):
            raise EpisodeFailed(f"{self._name} gave no first observation, and the data has no prompt", self)
        self.prompt = _with_observation(problem.prompt, "" if opening is None else self._observed(opening))
        self.tools = [getattr(self.state, name) for name in environment.tool_names]

    def __str__(self) -> str:
        return " ".join(self._history)

    def step(self, reply: str) -> str | None:
        """Return the next observation, or None if the episode is done."""
        if self.is_done:
            return None
        self._history.append(f"▸ {reply}")
        what = f"{self._name}, in step,"
        result = call(what, self, lambda: self.state.step(reply))
        if not (isinstance(result, tuple | list) and len(result) == 3 and result[2] in (True, False)):
            raise EpisodeFailed(f"{what} returned {result!r:.60}, and not (observation, reward, done)", self)
        observation, reward, self.is_done = result
        self._reward += to_number(what, self, reward)
        return None if self.is_done else self._observed(observation)

    def total_reward(self) -> float:
        if not self._environment.has_final_reward:
            return self._reward
        what = f"{self._name}, in get_reward,"
        return self._reward + to_number(what, self, call(what, self, self.state.get_reward))

    def never_ended(self, limit: str) -> EpisodeFailed:
        return EpisodeFailed(f"{self._name} had not ended its episode {limit}. Its step has to say done.", self)

    def _observed(self, observation: object) -> str:
        if not (isinstance(observation, str) and is_valid_text(observation)):
            raise EpisodeFailed(f"{self._name} gave the observation {observation!r:.60}, which is not text", self)
        self._history.append(f"(sees {observation})")
        return observation


def _with_observation(prompt: list[Message], observation: str) -> list[Message]:
    """As in TRL, it is appended to the last user message as it is."""
    if prompt and prompt[-1]["role"] == "user":
        return [*prompt[:-1], {"role": "user", "content": prompt[-1]["content"] + observation}]
    return [*prompt, {"role": "user", "content": observation}] if observation else prompt
