"""What the on-policy algorithms share: rollouts from the current weights, their log-probabilities, and evaluation."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from random import Random
from statistics import fmean
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from ...chat.conversation import Assistant
from ...dataset.records import Problem
from ...device.distributed.world import World
from ...eval import statistics
from ...eval.episodes.episode import Episode, RolloutRequest, sample_episodes
from ...eval.episodes.rewards import Scores, is_correct, score_episodes
from ...eval.episodes.task import episode_seed
from ...eval.episodes.user_code import EpisodeFailed
from ...eval.evidence import RatedReply
from ...model.batching.batch import DeviceBatch
from ...model.forward import forward_in_batches, labeled_states, next_token_log_probs
from ...model.inference.sampling import Sampling
from ...model.inference.scheduler import Scheduler
from ...model.language_model import LanguageModel
from ..algorithm import Algorithm, B, E, Evaluation, ReferenceLost, Step, StepFailed
from ..planning.fitting import memory_estimator
from .data import RlData
from .rollout import ScoredGroup
from .settings import RlSettings
from .signal import SignalWatcher

log = logging.getLogger(__name__)

T = TypeVar("T")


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
    def __init__(self, settings: RlSettings, data: RlData, model: LanguageModel, world: World) -> None:
        self.rollout = settings.rollout  # These are the settings for sampling, and not a rollout.
        self.max_turns = settings.episodes.max_turns
        self.seed = settings.optimization.seed
        self.data = data
        self.model = model
        self.world = world
        self.signal = SignalWatcher(data.task.checks_answers, world)
        # The scheduler is kept for the whole run, with its KV cache and its CUDA graphs.
        estimator = memory_estimator(settings, model.backbone.config, model.runtime, data, world.size)
        self.scheduler = Scheduler(model, estimator.rollout_batch_size, record_log_probs=True)

    def collect_rollouts(self, step: Step, metrics: MeanMetrics) -> list[ScoredGroup]:
        """Sample and score a group of episodes for each of this rank's prompts. Add their statistics to `metrics`."""
        groups = self.sample_step(step, metrics)
        scores = self._score([episode for group in groups for episode in group], step.number)
        metrics.extend("train_reward", (total for total in scores.total if total is not None))
        for name, values in scores.by_reward.items():
            metrics.extend(f"reward/{name}", values)

        totals, scored_groups = iter(scores.total), []
        for group in groups:  # An episode that no reward applies to is neither better nor worse than the others.
            if scored := [(episode, total) for episode in group if (total := next(totals)) is not None]:
                episodes, rewards = zip(*scored, strict=True)
                scored_groups.append(ScoredGroup(list(episodes), torch.tensor(rewards, dtype=torch.float32)))
        return scored_groups

    def sample_step(self, step: Step, metrics: MeanMetrics) -> list[list[Episode]]:
        problems = [self.data.prompts.train[index].problem for index in step.indices]
        groups = self.sample(problems, step.sample_ids, self.rollout.temperature, self.rollout.num_generations)
        for episode in (episode for group in groups for episode in group):
            metrics.add("length", len(episode.log_probs), 1)
            metrics.add("cut_off", not episode.finished, 1)
            # The mean negative log-probability of sampled tokens estimates the policy's entropy.
            metrics.add("entropy", -sum(episode.log_probs), len(episode.log_probs))
            if self.data.tool_names:
                metrics.add("tool_use", episode.used_tools, 1)
            if self.data.task.environment:
                metrics.add("turns", len(episode.replies), 1)
        return groups

    def compute_ref_log_probs(self, groups: Sequence[ScoredGroup], metrics: MeanMetrics) -> list[Tensor]:
        """Return the reference model's log-probabilities of each group's sampled tokens. Add the KL to `metrics`."""
        if not groups:
            return []
        if self.data.reference is None:
            raise ReferenceLost("The model that this run started from has changed or gone.")

        def label_log_probs_of(reference: LanguageModel, tokens: DeviceBatch) -> Tensor:
            hidden = labeled_states(reference, tokens).hidden
            return self.log_probs(reference, hidden, tokens.labels)[: tokens.num_labels]

        with self.data.reference.loaded_beside(self.model) as reference:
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
        """Score the greedy episode for each held-out prompt."""
        prompts = self.data.prompts
        episodes = self.sample_held_out(temperature=0)
        # A reward that changes with the step is held at its first, so that validations can be compared.
        totals = self._score(episodes, step=0).total
        if unscored := totals.count(None):
            log.warning(f"No reward applies to {unscored:,} of the validation's replies, which count there as 0.")
        rewards = [total or 0.0 for total in totals]
        sample = f"{episodes[0]} [reward {rewards[0]:.2f}]"
        if not prompts.held_out:
            return Evaluation({}, lambda: sample)
        score = statistics.ratio("reward", rewards, [1] * len(rewards)).beside(prompts.groups)
        metrics = {"reward": score.score}
        correct = [is_correct(episode) for episode in episodes if episode.problem.answers]
        if correct and self.data.task.checks_answers:
            metrics = {"accuracy": fmean(correct)} | metrics
        if trivial := self.data.trivial:  # The job is to be right, and a reward for the format is only a means.
            score = statistics.proportion("accuracy", correct).beside(prompts.groups, trivial)
        rated = [
            RatedReply(episode.problem.question, next(iter(episode.problem.answers), ""), episode.transcript, reward)
            for episode, reward in zip(episodes, rewards, strict=True)
        ]
        return Evaluation(metrics, lambda: sample, score, rated.copy)

    def sample_held_out(self, temperature: float) -> list[Episode]:
        """Return an episode for each held-out prompt. If there are none, a training prompt gives a sample to show."""
        problems = [prompt.problem for prompt in self.data.prompts.held_out or self.data.prompts.train[:1]]
        return [episode for (episode,) in self.sample(problems, range(len(problems)), temperature, 1, "validation")]

    def sample(
        self,
        problems: Sequence[Problem],
        sample_ids: Sequence[int],
        temperature: float,
        group_size: int,
        split: str = "train",
    ) -> list[list[Episode]]:
        rollout = self.rollout
        sampling = Sampling(max_new_tokens=rollout.max_gen_len, temperature=temperature, top_p=1, seed=self.seed)
        requests = []
        for problem, sample_id in zip(problems, sample_ids, strict=True):
            thinking = None
            if rollout.thinking_ratio is not None:
                thinking = Random(f"{self.seed}/{sample_id}/think").random() < rollout.thinking_ratio
            assistant = Assistant(self.model, sampling, self.data.task.toolbox(problem), thinking, self.max_turns)
            seed = episode_seed(split, self.seed if split == "train" else 0, sample_id)
            requests.append(RolloutRequest(problem, assistant, sample_id, self.data.task.environment, seed))
        self.model.backbone.eval()
        self.scheduler.runner.sync_weights()  # It trains nothing: the scheduler's copies catch up with the policy.
        return self._on_every_rank(lambda: sample_episodes(self.scheduler, requests, group_size))

    def _score(self, episodes: list[Episode], step: int) -> Scores:
        rewards = self.data.task.rewards if episodes else []
        return self._on_every_rank(lambda: score_episodes(rewards, episodes, self.model.runtime, step))

    def _on_every_rank(self, function: Callable[[], T]) -> T:
        """Run the user's code. If it fails on any rank, that stops them all, so that they can save together."""
        failure = None
        try:
            result = function()
        except EpisodeFailed as error:
            failure = str(error)
        if failures := list(filter(None, self.world.all_gather(failure))):
            raise StepFailed(f"{failures[0]}\nFix it, and continue with --from_resume 1.")
        return result
