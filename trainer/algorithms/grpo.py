"""Group relative policy optimization (Shao et al. 2024).

Sample a group of replies to each prompt, and make those with a higher reward than their group's mean likelier. The
group's mean takes the place of PPO's critic.

As in DAPO (Yu et al. 2025), the loss is a mean over the step's tokens, the clip range may be wider above than below,
and a group whose rewards are all equal is dropped, because its advantages are all 0.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...base.errors import UserError
from ...base.settings import setting
from ...dataset.starter import exams, starter_eval_set, starter_readings
from ...device.distributed.world import World
from ...model.batching.shared_prefix import PrefixGroup, collate_groups
from ...model.forward import labeled_states
from ...model.language_model import LanguageModel
from ..algorithm import Loss, MicroBatch, ReferenceLost, Stage, Step, StepData
from ..rl.data import RlData
from ..rl.on_policy import MeanMetrics, OnPolicy, clipped_policy_loss, kl_estimate
from ..rl.rollout import ScoredGroup
from ..rl.settings import RlSettings
from ..rl.signal import rewards_differ
from ..settings import OutputSettings

log = logging.getLogger(__name__)

EPSILON = 0.2
CISPO_MAX_RATIO = 5.0
MIN_STEPS_BETWEEN_KLS = 10  # This applies where the KL divergence is only logged.


@dataclass(frozen=True, kw_only=True)
class GrpoSettings(RlSettings):
    TITLE = "GRPO"

    output: OutputSettings = OutputSettings(save_weight="grpo")
    beta: float = setting(0.0, "the weight of a KL penalty toward the model that the run started from", least=0)
    loss_type: str = setting(
        "grpo", "cispo clips a token's importance weight, and so never drops its gradient", choices=("grpo", "cispo")
    )
    epsilon: float | None = setting(
        None, f"clip the ratio below at 1 - epsilon; {EPSILON} by default, and no clip for cispo", above=0, most=1
    )
    epsilon_high: float | None = setting(
        None,
        f"clip the ratio above at 1 + this; --epsilon by default. For cispo it is the maximum ratio itself, "
        f"{CISPO_MAX_RATIO:g} by default",
        above=0,
    )
    updates_per_batch: int = setting(1, "the number of epochs over each step's rollouts", least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        _, max_ratio = self.clip_range
        if self.rollout.num_generations < 2:
            raise UserError("GRPO compares the replies to a prompt, so --num_generations must be at least 2.")
        if max_ratio < 1:
            raise UserError("With --loss_type cispo, --epsilon_high is the largest ratio itself. Give at least 1.")
        if self.loss_type == "grpo" and max_ratio > 2:
            raise UserError("An --epsilon_high over 1 would hardly clip. Add --loss_type cispo, or give about 0.28.")

    @property
    def clip_range(self) -> tuple[float, float]:
        """The lowest and the highest probability ratio."""
        if self.loss_type == "cispo":
            return 1 - (self.epsilon or 1), self.epsilon_high or CISPO_MAX_RATIO
        return 1 - (self.epsilon or EPSILON), 1 + (self.epsilon_high or self.epsilon or EPSILON)


def group_advantages(rewards: Tensor) -> Tensor:
    """Normalize the rewards within each group, which is the last dimension (Shao et al. 2024, section 4.1.2)."""
    return (rewards - rewards.mean(-1, keepdim=True)) / (rewards.std(-1, correction=0, keepdim=True) + 1e-4)


def cispo_loss(log_probs: Tensor, ratio: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """Return the loss of MiniMax 2025, eq. 4, for each token, and whether its importance weight was clipped."""
    return -ratio.clamp(low, high).detach() * advantages * log_probs, (ratio < low) | (ratio > high)


@dataclass(frozen=True)
class Experience:
    """One prompt's group of episodes. Each tensor has a value for every sampled token, episode after episode."""

    sequences: PrefixGroup
    old_log_probs: Tensor  # Under the policy that sampled them.
    advantages: Tensor
    ref_log_probs: Tensor | None  # None if the reference model was not run in this step.


@dataclass(frozen=True)
class GrpoBatch(MicroBatch):
    """The labels are the sampled tokens. Each tensor is [labels], and 0 at padding."""

    old_log_probs: Tensor
    advantages: Tensor
    ref_log_probs: Tensor | None


class Grpo(OnPolicy[Experience, GrpoBatch]):
    """The loop in trainer/loop.py calls `prepare_step`, and then `collate` and `loss` for each micro-batch."""

    def __init__(self, settings: GrpoSettings, data: RlData, model: LanguageModel, world: World) -> None:
        super().__init__(settings, data, model, world)
        self.settings = settings
        self.logs_kl = data.reference is not None

    def prepare_step(self, step: Step) -> StepData[Experience]:
        """Sample and score the rollouts, compute their advantages, and split them into the step's updates."""
        metrics = MeanMetrics()
        all_groups = self.collect_rollouts(step, metrics)
        groups = [group for group in all_groups if rewards_differ(group.rewards)]
        metrics.add("signal", len(groups), len(all_groups))  # The fraction of groups that are kept.
        self.signal.record(step.number, all_groups, has_signal=bool(groups))

        all_ref_log_probs: Sequence[Tensor | None] = [None] * len(groups)
        if self.settings.beta:
            all_ref_log_probs = self.compute_ref_log_probs(groups, metrics)
        elif self._should_log_kl(step):
            self._log_kl(groups, metrics)

        experiences = []
        for group, ref_log_probs in zip(groups, all_ref_log_probs, strict=True):
            # Every token of an episode gets that episode's advantage.
            advantages = group_advantages(group.rewards).repeat_interleave(torch.tensor(group.lengths))
            experiences.append(Experience(group.sequences, group.log_probs, advantages, ref_log_probs))
        updates = self.mini_batches(experiences, self.settings.updates_per_batch, seed=step.number)
        return StepData(updates, metrics.compute(self.world))

    def collate(self, examples: Sequence[Experience]) -> GrpoBatch:
        tokens = collate_groups([example.sequences for example in examples], self.model.runtime)
        ref_log_probs = [example.ref_log_probs for example in examples if example.ref_log_probs is not None]
        return GrpoBatch(
            tokens=tokens,
            count=tokens.num_labels,
            old_log_probs=self.per_label(tokens, [example.old_log_probs for example in examples]),
            advantages=self.per_label(tokens, [example.advantages for example in examples]),
            ref_log_probs=self.per_label(tokens, ref_log_probs) if self.settings.beta else None,
        )

    def loss(self, batch: GrpoBatch) -> Loss:
        """Return the summed GRPO loss. Padding adds nothing, because its advantages and log-probabilities are 0."""
        hidden = labeled_states(self.model, batch.tokens).hidden
        log_probs = self.log_probs(self.model, hidden, batch.tokens.labels)
        ratio = (log_probs - batch.old_log_probs).exp()
        low, high = self.settings.clip_range
        if self.settings.loss_type == "cispo":
            losses, clipped = cispo_loss(log_probs, ratio, batch.advantages, low, high)
        else:
            losses, clipped = clipped_policy_loss(ratio, batch.advantages, low, high)
        if batch.ref_log_probs is not None:
            losses = losses + self.settings.beta * kl_estimate(log_probs, batch.ref_log_probs)
        return Loss(losses.sum(), {"clipped": clipped.sum()})

    def _should_log_kl(self, step: Step) -> bool:
        """Return True at the first step, and then at logged steps that are `MIN_STEPS_BETWEEN_KLS` or more apart."""
        log_interval = self.settings.monitor.log_interval
        interval = log_interval * math.ceil(MIN_STEPS_BETWEEN_KLS / log_interval)
        return self.logs_kl and (step.number == 0 or (step.number + 1) % interval == 0)

    def _log_kl(self, groups: list[ScoredGroup], metrics: MeanMetrics) -> None:
        """Without a KL penalty the reference model serves only this metric, so training goes on if it is lost."""
        try:
            self.compute_ref_log_probs(groups, metrics)
        except ReferenceLost:
            self.logs_kl = False
            log.warning(f"{self.settings.model.from_weight} has changed or gone, so the KL to it is no longer logged.")


GRPO = Stage(
    name="grpo",
    settings=GrpoSettings,
    read_data=lambda settings, source: RlData(settings, source, needs_reference=settings.beta > 0),
    algorithm=Grpo,
    record_type="grpo",
    min_batch_size=8,
    learning_rate_scale=0.05,
    lora_learning_rate_scale=0.67,
    starter_data=starter_readings,
    starter_validation=partial(starter_eval_set, generate=exams.readings),
    starter_settings={"max_steps": 80, "batch_size": 16, "accumulation_steps": 2},
)
