"""A task for reinforcement learning: its prompts, its tools, its environment and its rewards."""

import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from ...base.errors import UserError
from ...chat.tools import Toolbox, load_tools_file
from ...dataset.layouts.row import SkipRecord
from ...dataset.prompts import MAX_HELD_OUT, Prompts, blank_prompts, read_prompts
from ...dataset.records import Problem
from ...eval.episodes.task import RewardedTask
from ...eval.match import is_match
from ...eval.trivial import MAX_TRAINING_ROWS, Row, Trivial, by_answers
from ...formats.lineage import Lineage
from ...formats.run import DataSize, HeldOutSize
from ...text.renderer import Renderer
from ..data import DataSource, MemoryNeeds, TrainingData
from ..reference import find_starting_model
from .settings import RlSettings

log = logging.getLogger(__name__)

DEFAULT_MAX_PROMPT_LEN = 1024
MIN_REPLY_ROOM = 16  # A prompt must leave this many tokens of the context, for <think> and the start of a reply.
MAX_ROLLOUT_BATCH_SIZE = 256
OBSERVATION_TOKENS = 32  # A first observation is taken to be this long, since a run's size must not depend on chance.
OWN_PROBLEMS = 1000  # They count as an epoch of an environment that has no data, though each is new.


class RlData(TrainingData):
    def __init__(self, settings: RlSettings, source: DataSource, needs_reference: bool, teacher: str = "") -> None:
        """`teacher` is the fingerprint of a model that takes the place of the rewards."""
        rollout = settings.rollout
        root = settings.output.root
        self.source = source
        self.tokenizer = source.tokenizer
        self.renderer = Renderer(source.tokenizer)
        self.reference, reference_fingerprint, context = find_starting_model(settings, needs_reference)

        own_tools = load_tools_file(Path(rollout.tools_file)) if rollout.tools_file else []
        self.task = RewardedTask(settings.episodes, root, settings.default_rewards, rollout.tools, own_tools)
        environment, reward_model = self.task.environment, self.task.reward_model
        if rollout.thinking_ratio:
            self._require_thinking()

        self._max_prompt_len = min(
            settings.optimization.max_seq_len or DEFAULT_MAX_PROMPT_LEN, context - MIN_REPLY_ROOM
        )
        self.prompts = self._read_prompts(settings)
        everything = [*self.prompts.train, *self.prompts.held_out]
        trial = self.task.prepare([prompt.problem for prompt in everything], rollout.max_gen_len)
        self.is_rewarded = bool(self.task.rewards)
        if trial and not everything[0].problem.question:
            self.opening = trial.prompt[-1]["content"]
        elif trial and trial.prompt != everything[0].problem.prompt:
            self.bare_prompts = [prompt.problem.prompt for prompt in self.prompts.train if prompt.problem.question]
        self.text_hashes = np.array([prompt.fingerprint.text_hash for prompt in self.prompts.train])
        self.tool_names = {name for names in self.task.toolboxes for name in names}  # All that some prompt is offered.

        prompt_len = max(prompt.length for prompt in everything)
        typical_turns = 4 if environment else 2 if self.tool_names else 1
        episode_len = min(context, prompt_len + rollout.max_gen_len * typical_turns)
        judge = reward_model.fingerprint if reward_model else teacher
        self.size = DataSize(
            rows=len(self.prompts.train),
            row_length=prompt_len,
            tokens=sum(prompt.length for prompt in self.prompts.train),
            fingerprint=self.prompts.fingerprint + (f" judged by {judge}" if judge else ""),
            largest_row=prompt_len + rollout.num_generations * (episode_len - prompt_len),
        ).depending_on(reference_fingerprint)
        self.held_out_size = HeldOutSize(len(self.prompts.held_out), "prompt", len(self.prompts.held_out))
        opening_len = self.renderer.prompt_length(trial.prompt, Toolbox(trial.tools).schemas) if trial else 0
        self.needs = MemoryNeeds(
            reference=True,
            other_parameters=reward_model.saved.config.parameters() if reward_model and reward_model.saved else 0,
            rollout_batch_size=MAX_ROLLOUT_BATCH_SIZE,
            rollout_length=min(context, episode_len + opening_len),
            num_generations=rollout.num_generations,
        )

    def trained_lineage(self, lineage: Lineage) -> Lineage:
        """A classifier stays one if it is only rewarded for its own labels."""
        answers = {answer for prompt in self.prompts.train for answer in prompt.problem.answers or [""]}
        if not (self.task.checks_answers and answers <= set(lineage.labels)):
            lineage = replace(lineage, labels=[], greedy=lineage.greedy and self.task.checks_answers)
        lineage = replace(lineage, starter=lineage.starter and not self.task.environment)
        return replace(lineage, chats=True, tools=sorted({*lineage.tools, *self.tool_names}))

    @cached_property
    def trivial(self) -> Trivial:
        """How often methods without a model are right on the held-out prompts. Empty unless that is the whole job."""
        only_answers = self.task.names <= {"answer", "match", "format", "length"}
        train, held_out = (
            [Row(prompt.problem.question, "\n".join(prompt.problem.answers)) for prompt in prompts]
            for prompts in (
                self.prompts.train[:: 1 + len(self.prompts.train) // MAX_TRAINING_ROWS],
                self.prompts.held_out,
            )
        )
        has_answers = self.task.checks_answers and only_answers and all(row.answer for row in held_out)
        return by_answers(train, held_out, is_match) if has_answers else {}

    def _read_prompts(self, settings: RlSettings) -> Prompts:
        task, data = self.task, self.source.settings
        if settings.data.data_path or not task.prompt_is_optional:
            if task.environment and not settings.data.data_path:
                log.info("No --data_path: the environment gets the questions of the generated starter data.")
            return read_prompts(
                data, self._prompt_length, settings.output.root, task.to_problem, task.prompt_is_optional
            )
        if ignored := settings.data.changed().keys() - {"system", "val_fraction", "data_version"}:
            raise UserError(f"--{min(ignored)} applies to --data_path. Give one, or leave it out.")
        count = MAX_HELD_OUT if data.val_fraction is None else round(data.val_fraction * OWN_PROBLEMS)
        held_out = range(OWN_PROBLEMS, OWN_PROBLEMS + count)
        train = blank_prompts(data.system, range(OWN_PROBLEMS), self._prompt_length)
        return Prompts(
            train, blank_prompts(data.system, held_out, self._prompt_length), "an environment", list(held_out)
        )

    def _require_thinking(self) -> None:
        on, off = (self.renderer.prompt([{"role": "user", "content": "?"}], (), thinking) for thinking in (True, False))
        if on == off:
            raise UserError("This model's chat template has no way to open <think>. Leave --thinking_ratio out.")

    def _prompt_length(self, problem: Problem) -> int:
        """Return the prompt's length in tokens. Raise `SkipRecord` if the problem cannot be used."""
        self.task.check(problem, self.renderer)
        schemas = self.task.toolbox(problem).schemas
        length = (
            self.renderer.prompt_length(problem.prompt, schemas) if problem.question or not self.task.environment else 0
        )
        length += OBSERVATION_TOKENS if self.task.environment else 0
        if length > self._max_prompt_len:
            raise SkipRecord(f"a prompt of over {self._max_prompt_len} tokens (--max_seq_len)")
        return length
