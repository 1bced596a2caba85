"""What GRPO and PPO share: rollouts from the current weights, their log-probabilities, and evaluation."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from random import Random
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor

from ...chat.conversation import Assistant
from ...dataset.records import Problem
from ...device.distributed.world import World
from ...eval import statistics
from ...model.batching.batch import DeviceBatch
from ...model.forward import forward_in_batches, labeled_states, next_token_log_probs
from ...model.inference.sampling import Sampling
from ...model.inference.scheduler import Scheduler
from ...model.language_model import LanguageModel
from ..algorithm import Algorithm, B, E, Evaluation, ReferenceLost, Step, StepFailed
from ..planning.fitting import memory_estimator
from .environment import Environment
from .rewards import Scores, is_correct, score_episodes
from .rollout import Episode, RolloutRequest, ScoredGroup, sample_episodes
from .settings import RlSettings
from .signal import SignalWatcher


def clipped_policy_loss(ratio: Tensor, advantages: Tensor, low: float, high: float) -> tuple[Tensor, Tensor]:
    """Return the loss of Schulman et al. 2017, eq. 7, for each token, and whether the clip removed its gradient."""
    unclipped = ratio * advantages
    clipped = ratio.clamp(low, high) * advantages
    return -torch.minimum(unclipped, clipped), clipped < unclipped


def kl_estimate(log_probs: Tensor, other_log_probs: Tensor) -> Tensor:
    """Estimate KL(p || other) from tokens that p sampled. It is unbiased and never negative (k3 in Schulman 2020)."""
    log_ratio = (other_log_probs - log_probs).clamp(max=10)  # One freak token must not overflow.
    return log_ratio.exp() - log_ratio - 1


class MeanMetrics:
    """Metrics that are means over all the episodes or tokens of a step, on every rank."""

    def __init__(self) -> None:
        self._totals: dict[str, float | Tensor] = defaultdict(float)
        self._counts: dict[str, int] = defaultdict(int)

    def add(self, name: str, total: float | Tensor, count: int) -> None:
        """Add the sum of `count` values."""
        self._totals[name] = self._totals[name] + total
        self._counts[name] += count

    def extend(self, name: str, values: Iterable[float]) -> None:
        for value in values:
            self.add(name, value, 1)

    def compute(self, world: World) -> dict[str, float]:
        """Return the means. Every rank must call this together."""
        own = {name: (float(total), self._counts[name]) for name, total in self._totals.items()}
        totals: dict[str, float] = defaultdict(float)
        counts: dict[str, int] = defaultdict(int)
        for sums in world.all_gather(own):
            for name, (total, count) in sums.items():
                totals[name] += total
                counts[name] += count
        return {name: totals[name] / count for name, count in counts.items() if count}


class OnPolicy(Algorithm[E, B]):
    def __init__(self, settings: RlSettings, environment: Environment, model: LanguageModel, world: World) -> None:
        self.rollout = settings.rollout  # These are the settings for sampling, and not a rollout.
        self.seed = settings.optimization.seed
        self.environment = environment
        self.model = model
        self.world = world
        self.signal = SignalWatcher(environment.checks_answers, world)  # It only warns, when all rewards stay equal.
        # The scheduler is kept for the whole run, with its KV cache and its CUDA graphs.
        estimator = memory_estimator(settings, model.backbone.config, model.runtime, environment, world.size)
        self.scheduler = Scheduler(model, estimator.rollout_batch_size, record_log_probs=True)

    def collect_rollouts(self, step: Step, metrics: MeanMetrics) -> list[ScoredGroup]:
        """Sample and score a group of episodes for each of this rank's prompts. Add their statistics to `metrics`."""
        group_size = self.rollout.num_generations
        problems = [self.environment.prompts.train[index].problem for index in step.indices]
        groups = self._sample(problems, step.sample_ids, self.rollout.temperature, group_size)
        episodes = [episode for group in groups for episode in group]
        scores = self._score(episodes)

        metrics.extend("train_reward", scores.total)
        for name, values in scores.by_reward.items():
            metrics.extend(f"reward/{name}", values)
        for episode in episodes:
            metrics.add("length", len(episode.log_probs), 1)
            metrics.add("cut_off", not episode.finished, 1)
            # The mean negative log-probability of sampled tokens estimates the policy's entropy.
            metrics.add("entropy", -sum(episode.log_probs), len(episode.log_probs))
            if self.environment.tool_names:
                metrics.add("tool_use", episode.used_tools, 1)

        rewards = torch.tensor(scores.total, dtype=torch.float32).view(len(groups), group_size)
        return [ScoredGroup(group, group_rewards) for group, group_rewards in zip(groups, rewards, strict=True)]

    def compute_ref_log_probs(self, groups: Sequence[ScoredGroup], metrics: MeanMetrics) -> list[Tensor]:
        """Return the reference model's log-probabilities of each group's sampled tokens. Add the KL to `metrics`."""
        if not groups:
            return []
        if self.environment.reference is None:
            raise ReferenceLost("The model that this run started from has changed or gone.")

        def label_log_probs_of(reference: LanguageModel, tokens: DeviceBatch) -> Tensor:
            hidden = labeled_states(reference, tokens).hidden
            return self.log_probs(reference, hidden, tokens.labels)[: tokens.num_labels]

        with self.environment.reference.loaded_beside(self.model) as reference:
            flat = forward_in_batches(reference, [group.sequences for group in groups], label_log_probs_of)
        all_ref_log_probs = list(flat.split([len(group.log_probs) for group in groups]))
        for group, ref_log_probs in zip(groups, all_ref_log_probs, strict=True):
            # The log has the plain mean log-ratio (k1), which can be negative. GRPO's loss uses `kl_estimate` (k3).
            metrics.add("kl", (group.log_probs - ref_log_probs).sum(), len(ref_log_probs))
        return all_ref_log_probs

    def mini_batches(self, experiences: list[E], epochs: int, seed: int) -> list[list[E]]:
        """Split the experiences into the step's updates. Every rank gets the same number, so that they pair up."""
        max_experiences = max(self.world.all_gather(len(experiences)))
        num_batches = math.ceil(max_experiences / (self.rollout.mini_batch_size or max_experiences or 1))
        rng = Random(seed)
        updates = []
        for _ in range(epochs):
            shuffled = rng.sample(experiences, len(experiences))
            updates += [shuffled[index::num_batches] for index in range(num_batches)]
        return updates

    def per_label(self, tokens: DeviceBatch, values: Sequence[Tensor]) -> Tensor:
        """Concatenate the groups' per-token values, pad them like `tokens.labels`, and copy them to the device."""
        return self.model.runtime.put(F.pad(torch.cat(list(values)), (0, len(tokens.labels) - tokens.num_labels)))

    def log_probs(self, model: LanguageModel, hidden: Tensor, labels: Tensor) -> Tensor:
        """Return the labels' log-probabilities in the distribution that is sampled: at its temperature, in float32."""
        vocab_size = len(model.tokenizer)  # The embedding table's spare rows are never sampled.
        with model.runtime.autocast(enabled=False):
            return next_token_log_probs(model, hidden.float(), labels, self.rollout.temperature, vocab_size)

    def evaluate(self, batch_size: int) -> Evaluation:
        """Score the greedy episode for each held-out prompt. If there are none, a training prompt gives the sample."""
        prompts = self.environment.prompts
        problems = [prompt.problem for prompt in prompts.held_out or prompts.train[:1]]
        episodes = [episode for (episode,) in self._sample(problems, range(len(problems)), 0, group_size=1)]
        rewards = self._score(episodes).total
        sample = f"{episodes[0]} [reward {rewards[0]:.2f}]"
        if not prompts.held_out:
            return Evaluation({}, lambda: sample)
        score = statistics.ratio("reward", rewards, [1] * len(rewards)).beside(prompts.groups)
        metrics = {"reward": score.score}
        correct = [is_correct(episode) for episode in episodes if episode.problem.answers]
        if correct and self.environment.checks_answers:
            metrics = {"accuracy": fmean(correct)} | metrics
        if trivial := self.environment.trivial:  # The job is to be right, and a reward for the format is only a means.
            score = statistics.proportion("accuracy", correct).beside(prompts.groups, trivial)
        return Evaluation(metrics, lambda: sample, score)

    def _sample(
        self, problems: Sequence[Problem], sample_ids: Sequence[int], temperature: float, group_size: int
    ) -> list[list[Episode]]:
        rollout = self.rollout
        sampling = Sampling(max_new_tokens=rollout.max_gen_len, temperature=temperature, top_p=1, seed=self.seed)
        requests = []
        for problem, sample_id in zip(problems, sample_ids, strict=True):
            thinking = None
            if rollout.thinking_ratio is not None:
                thinking = Random(f"{self.seed}/{sample_id}/think").random() < rollout.thinking_ratio
            assistant = Assistant(self.model, sampling, self.environment.toolbox(problem), thinking, rollout.max_turns)
            requests.append(RolloutRequest(problem, assistant, sample_id))
        self.model.backbone.eval()
        self.scheduler.runner.sync_weights()  # It trains nothing: the scheduler's copies catch up with the policy.
        return sample_episodes(self.scheduler, requests, group_size)

    def _score(self, episodes: list[Episode]) -> Scores:
        """Compute the rewards. One that fails on any rank stops them all, so that they can save together."""
        failure = None
        try:
            scores = score_episodes(self.environment.rewards, episodes, self.model.runtime)
        except StepFailed as error:
            failure = str(error)
        if failures := list(filter(None, self.world.all_gather(failure))):
            raise StepFailed(failures[0])
        return scores
