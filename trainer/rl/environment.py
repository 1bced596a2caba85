"""A task for reinforcement learning: its prompts, its tools and its rewards."""

import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ...base.errors import UserError
from ...chat.tools import BUILT_IN_TOOLS, Toolbox, calculate_math, load_tools_file
from ...dataset.layouts.row import SkipRecord
from ...dataset.prompts import read_prompts
from ...dataset.records import Problem
from ...eval.match import is_match, match_problem
from ...eval.reward_model import RewardModel
from ...eval.trivial import MAX_TRAINING_ROWS, Row, Trivial, by_answers
from ...formats.lineage import Lineage
from ...formats.run import DataSize, HeldOutSize
from ...text.renderer import Renderer
from ..data import DataSource, MemoryNeeds, TrainingData
from ..reference import find_starting_model
from .rewards import choose_rewards
from .settings import RlSettings

log = logging.getLogger(__name__)

DEFAULT_MAX_PROMPT_LEN = 1024
MIN_REPLY_ROOM = 16  # A prompt must leave this many tokens of the context, for <think> and the start of a reply.
MAX_ROLLOUT_BATCH_SIZE = 256


class Environment(TrainingData):
    def __init__(self, settings: RlSettings, source: DataSource, needs_reference: bool) -> None:
        rollout = settings.rollout
        root = settings.output.root
        self.source = source
        self.tokenizer = source.tokenizer
        self.renderer = Renderer(source.tokenizer)
        self.reference, reference_fingerprint, context = find_starting_model(settings, needs_reference)

        reward_model = RewardModel(rollout.reward_model_path, root) if rollout.reward_model_path else None
        self.rewards = choose_rewards(settings.reward_specs, reward_model, rollout.max_gen_len)
        log.info(f"Reward: {' + '.join(f'{reward.weight:g} x {reward.name}' for reward in self.rewards)}")

        own_tools = load_tools_file(Path(rollout.tools_file)) if rollout.tools_file else []
        default_tools = [calculate_math, *own_tools] if rollout.tools else own_tools
        self._functions = {function.__name__: function for function in (*BUILT_IN_TOOLS, *own_tools)}
        self._default_tool_names = tuple(function.__name__ for function in default_tools)
        self._toolboxes: dict[tuple[str, ...], Toolbox] = {}
        if rollout.thinking_ratio:
            self._require_thinking()

        self._max_prompt_len = min(
            settings.optimization.max_seq_len or DEFAULT_MAX_PROMPT_LEN, context - MIN_REPLY_ROOM
        )
        to_problem = match_problem if any(reward.name == "match" for reward in self.rewards) else None
        self.prompts = read_prompts(source.settings, self._prompt_length, root, to_problem)
        self.text_hashes = np.array([prompt.fingerprint.text_hash for prompt in self.prompts.train])
        self.checks_answers = any(reward.name in ("answer", "match") for reward in self.rewards)
        self.tool_names = {name for names in self._toolboxes for name in names}  # All that some prompt is offered.

        prompt_len = max(prompt.length for prompt in (*self.prompts.train, *self.prompts.held_out))
        typical_turns = 2 if self.tool_names else 1
        episode_len = min(context, prompt_len + rollout.max_gen_len * typical_turns)
        self.size = DataSize(
            rows=len(self.prompts.train),
            row_length=prompt_len,
            tokens=sum(prompt.length for prompt in self.prompts.train),
            fingerprint=self.prompts.fingerprint + (f" judged by {reward_model.fingerprint}" if reward_model else ""),
            largest_row=prompt_len + rollout.num_generations * (episode_len - prompt_len),
        ).depending_on(reference_fingerprint)
        self.held_out_size = HeldOutSize(len(self.prompts.held_out), "prompt", len(self.prompts.held_out))
        self.needs = MemoryNeeds(
            reference=True,
            other_parameters=reward_model.saved.config.parameters() if reward_model and reward_model.saved else 0,
            rollout_batch_size=MAX_ROLLOUT_BATCH_SIZE,
            rollout_length=episode_len,
            num_generations=rollout.num_generations,
        )

    def trained_lineage(self, lineage: Lineage) -> Lineage:
        """A classifier stays one if it is only rewarded for its own labels."""
        answers = {answer for prompt in self.prompts.train for answer in prompt.problem.answers or [""]}
        if not (self.checks_answers and answers <= set(lineage.labels)):
            lineage = replace(lineage, labels=[], greedy=lineage.greedy and self.checks_answers)
        return replace(lineage, chats=True, tools=sorted({*lineage.tools, *self.tool_names}))

    @cached_property
    def trivial(self) -> Trivial:
        """How often methods without a model are right on the held-out prompts. Empty unless that is the whole job."""
        only_answers = {reward.name for reward in self.rewards} <= {"answer", "match", "format", "length"}
        train, held_out = (
            [Row(prompt.problem.question, "\n".join(prompt.problem.answers)) for prompt in prompts]
            for prompts in (
                self.prompts.train[:: 1 + len(self.prompts.train) // MAX_TRAINING_ROWS],
                self.prompts.held_out,
            )
        )
        has_answers = self.checks_answers and only_answers and all(row.answer for row in held_out)
        return by_answers(train, held_out, is_match) if has_answers else {}

    def toolbox(self, problem: Problem) -> Toolbox:
        """Return the tools that the problem names, or else the default ones."""
        names = tuple(tool["function"]["name"] for tool in problem.tools) or self._default_tool_names
        if names not in self._toolboxes:
            if names and not self.renderer.supports_tools:
                raise SkipRecord(
                    "tools, which this model's chat template drops; `kindling sft` on tool calls replaces it"
                )
            self._toolboxes[names] = Toolbox(self._functions[name] for name in names)
        return self._toolboxes[names]

    def _require_thinking(self) -> None:
        on, off = (self.renderer.prompt([{"role": "user", "content": "?"}], (), thinking) for thinking in (True, False))
        if on == off:
            raise UserError("This model's chat template has no way to open <think>. Leave --thinking_ratio out.")

    def _prompt_length(self, problem: Problem) -> int:
        """Return the prompt's length in tokens. Raise `SkipRecord` if the problem cannot be used."""
        if any(tool["function"]["name"] not in self._functions for tool in problem.tools):
            raise SkipRecord("a tool that is neither built in nor in --tools_file")
        content_rewards = {reward.name for reward in self.rewards} - {"format", "length"}
        if not problem.answers and content_rewards == {"answer"}:
            raise SkipRecord(
                "no answer to check (name one with --columns answer=FIELD, compare whole replies with --reward match, "
                "or give a --reward function or --reward_model_path)"
            )
        length = self.renderer.prompt_length(problem.prompt, self.toolbox(problem).schemas)
        if length > self._max_prompt_len:
            raise SkipRecord(f"a prompt of over {self._max_prompt_len} tokens (--max_seq_len)")
        return length
