"""Proximal policy optimization (Schulman et al. 2017) for a language model (Ouyang et al. 2022).

Each token is an action. Its reward is a KL penalty, and the last token also gets the episode's reward. A critic learns
what return to expect after each prefix, and a token is made likelier where the return was higher than expected.
The critic is a small value head on the policy's hidden states, so it needs no second model and no second pass.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ...base.settings import setting
from ...dataset.starter import exams, starter_eval_set, starter_readings
from ...device.distributed.world import World
from ...device.kernels.cross_entropy import IGNORED
from ...model.batching.batch import DeviceBatch
from ...model.batching.shared_prefix import PrefixGroup, collate_groups
from ...model.forward import forward_in_batches, labeled_states
from ...model.language_model import LanguageModel
from ..algorithm import Loss, MicroBatch, Stage, Step, StepData
from ..optimizer import ValueHead
from ..rl.data import RlData
from ..rl.on_policy import MeanMetrics, OnPolicy, clipped_policy_loss, kl_estimate
from ..rl.rollout import ScoredGroup
from ..rl.settings import RlSettings, RolloutSettings
from ..rl.signal import rewards_differ
from ..settings import OutputSettings

CRITIC_WIDTH = 256
# The share of the critic's gradient that reaches the policy. All of it can undo what the policy has learned.
CRITIC_GRADIENT_SHARE = 0.1


@dataclass(frozen=True, kw_only=True)
class PpoSettings(RlSettings):
    TITLE = "PPO"

    rollout: RolloutSettings = RolloutSettings(num_generations=2)
    output: OutputSettings = OutputSettings(save_weight="ppo")
    clip_epsilon: float = setting(0.2, "clip the probability ratio at this distance from 1", above=0, most=1)
    cliprange_value: float = setting(0.2, "clip each value at this distance from its old value", above=0)
    vf_coef: float = setting(0.5, "the weight of the value loss", least=0)
    critic_learning_rate: float = setting(1e-3, "the peak learning rate of the value head", above=0)
    kl_coef: float = setting(0.02, "the weight of a KL penalty toward the model that the run started from", least=0)
    gamma: float = setting(1.0, "the discount from one token to the next", above=0, most=1)
    lam: float = setting(0.95, "GAE's lambda; a lower value trusts the critic more", least=0, most=1)
    ppo_update_iters: int = setting(2, "the number of epochs over each step's rollouts", least=1)
    early_stop_kl: float = setting(0.25, "end a step's updates at this KL divergence from the old policy", above=0)


def compute_gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """Return generalized advantage estimates (Schulman et al. 2016, eq. 16). All tensors are [episodes, tokens]."""
    values = values * mask
    next_values = F.pad(values[:, 1:], (0, 1))
    deltas = (rewards + gamma * next_values - values) * mask
    advantages = torch.zeros_like(rewards)
    running = torch.zeros(len(rewards))
    for t in reversed(range(rewards.size(1))):
        running = deltas[:, t] + gamma * lam * running
        advantages[:, t] = running
    return advantages


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """Return the squared error for each token. A value gains nothing by moving further than `clip` in one step."""
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns) ** 2, (clipped - returns) ** 2)


def whiten(advantages: Sequence[Tensor], world: World) -> list[Tensor]:
    """Scale the advantages to a mean of 0 and a standard deviation of 1, over all ranks."""
    moments = MeanMetrics()
    for part in advantages:
        moments.add("mean", part.sum(), len(part))
        moments.add("square", part.square().sum(), len(part))
    means = moments.compute(world)
    std = max(means["square"] - means["mean"] ** 2, 1e-6) ** 0.5
    return [(part - means["mean"]) / std for part in advantages]


def new_critic(width: int, seed: int) -> nn.Module:
    """Return a value head whose output starts at 0."""
    first = nn.Linear(width, CRITIC_WIDTH, bias=False)
    last = nn.Linear(CRITIC_WIDTH, 1)
    nn.init.normal_(first.weight, std=width**-0.5, generator=torch.Generator().manual_seed(seed))
    for weight in last.parameters():
        nn.init.zeros_(weight)
    return nn.Sequential(nn.LayerNorm(width, elementwise_affine=False), first, nn.SiLU(), last, nn.Flatten(0))


@dataclass(frozen=True)
class Experience:
    """One prompt's episodes. Each tensor has a value for every sampled token, episode after episode."""

    sequences: PrefixGroup
    old_log_probs: Tensor
    old_values: Tensor
    advantages: Tensor
    returns: Tensor


@dataclass(frozen=True)
class PpoBatch(MicroBatch):
    """Each tensor is [labels], and 0 at padding."""

    old_log_probs: Tensor
    old_values: Tensor
    advantages: Tensor
    returns: Tensor


class Ppo(OnPolicy[Experience, PpoBatch]):
    def __init__(self, settings: PpoSettings, data: RlData, model: LanguageModel, world: World) -> None:
        super().__init__(settings, data, model, world)
        self.settings = settings
        width = model.backbone.config.hidden_size
        self.critic = new_critic(width, settings.optimization.seed).to(model.runtime.device)
        self.value_head = ValueHead(self.critic, settings.critic_learning_rate)

    def prepare_step(self, step: Step) -> StepData[Experience]:
        metrics = MeanMetrics()
        groups = self.collect_rollouts(step, metrics)
        own_rewards = [reward for group in groups for reward in group.rewards.tolist()]
        all_rewards = torch.tensor([reward for rewards in self.world.all_gather(own_rewards) for reward in rewards])
        self.signal.record(step.number, groups, has_signal=rewards_differ(all_rewards))
        if not rewards_differ(all_rewards):  # Whitening would make a full-sized update of the critic's errors alone.
            return StepData([], metrics.compute(self.world))

        # The critic shares the policy's body, so a reward model's large scores must not become large gradients.
        rewards = (torch.tensor(own_rewards) - all_rewards.mean()) / all_rewards.std(correction=0).clamp(min=1)
        ref_log_probs = self.compute_ref_log_probs(groups, metrics)
        values = forward_in_batches(self.model, [group.sequences for group in groups], self._label_values)
        advantages = self._advantages(groups, rewards, ref_log_probs, values) if groups else values

        sizes = [len(group.log_probs) for group in groups]
        whitened = whiten(advantages.split(sizes), self.world)
        returns = (advantages + values).split(sizes)
        experiences = [
            Experience(group.sequences, group.log_probs, *tensors)
            for group, *tensors in zip(groups, values.split(sizes), whitened, returns, strict=True)
        ]
        updates = self.mini_batches(experiences, self.settings.ppo_update_iters, seed=step.number)
        return StepData(updates, metrics.compute(self.world))

    def collate(self, examples: Sequence[Experience]) -> PpoBatch:
        tokens = collate_groups([example.sequences for example in examples], self.model.runtime)
        return PpoBatch(
            tokens=tokens,
            count=tokens.num_labels,
            old_log_probs=self.per_label(tokens, [example.old_log_probs for example in examples]),
            old_values=self.per_label(tokens, [example.old_values for example in examples]),
            advantages=self.per_label(tokens, [example.advantages for example in examples]),
            returns=self.per_label(tokens, [example.returns for example in examples]),
        )

    def loss(self, batch: PpoBatch) -> Loss:
        settings = self.settings
        hidden = labeled_states(self.model, batch.tokens).hidden
        log_probs = self.log_probs(self.model, hidden, batch.tokens.labels)
        ratio = (log_probs - batch.old_log_probs).exp()
        epsilon = settings.clip_epsilon
        policy_losses, clipped = clipped_policy_loss(ratio, batch.advantages, 1 - epsilon, 1 + epsilon)

        values = self._values(hidden) * (batch.tokens.labels != IGNORED)
        value_loss = clipped_value_loss(values, batch.old_values, batch.returns, settings.cliprange_value).sum()

        approx_kl = kl_estimate(batch.old_log_probs, log_probs.detach()).sum()
        metrics = {"clipped": clipped.sum(), "value_loss": value_loss, "approx_kl": approx_kl}
        return Loss(policy_losses.sum() + settings.vf_coef * value_loss, metrics)

    def should_skip_update(self, metrics: Mapping[str, float]) -> bool:
        return metrics["approx_kl"] > self.settings.early_stop_kl

    def _advantages(
        self, groups: list[ScoredGroup], episode_rewards: Tensor, ref_log_probs: list[Tensor], values: Tensor
    ) -> Tensor:
        """Return the advantage of every sampled token, episode after episode."""
        lengths = [length for group in groups for length in group.lengths]
        kl = torch.cat([group.log_probs for group in groups]) - torch.cat(ref_log_probs)
        last_tokens = torch.tensor(lengths).cumsum(0) - 1
        rewards = (-self.settings.kl_coef * kl).index_add(0, last_tokens, episode_rewards)

        def by_episode(flat: Tensor) -> Tensor:
            return pad_sequence(list(flat.split(lengths)), batch_first=True)

        mask = by_episode(torch.ones_like(values))
        advantages = compute_gae(by_episode(rewards), by_episode(values), mask, self.settings.gamma, self.settings.lam)
        return advantages[mask.bool()]

    def _values(self, hidden: Tensor) -> Tensor:
        hidden = torch.lerp(hidden.detach(), hidden, CRITIC_GRADIENT_SHARE)  # This scales only the gradient.
        with self.model.runtime.autocast(enabled=False):
            values: Tensor = self.critic(hidden.float())
        return values

    def _label_values(self, model: LanguageModel, tokens: DeviceBatch) -> Tensor:
        return self._values(labeled_states(model, tokens).hidden)[: tokens.num_labels]


PPO = Stage(
    name="ppo",
    settings=PpoSettings,
    read_data=partial(RlData, needs_reference=True),
    algorithm=Ppo,
    record_type="grpo",
    min_batch_size=16,
    learning_rate_scale=0.05,
    lora_learning_rate_scale=0.3,
    starter_data=starter_readings,
    starter_validation=partial(starter_eval_set, generate=exams.readings),
    starter_settings={"max_steps": 80, "batch_size": 32, "accumulation_steps": 2},
)
