"""Turn a prompt's episodes into what a model is trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ...device.kernels.cross_entropy import IGNORED
from ...eval.episodes.episode import Episode
from ...model.batching.shared_prefix import LabeledCompletion, PrefixGroup, sharing_prefix


@dataclass(frozen=True)
class ScoredGroup:
    """The episodes that were sampled for one prompt, with their rewards."""

    episodes: list[Episode]
    rewards: Tensor  # [episodes]

    @property
    def lengths(self) -> list[int]:
        """The number of sampled tokens in each episode."""
        return [len(episode.log_probs) for episode in self.episodes]

    @cached_property
    def log_probs(self) -> Tensor:
        """The sampler's log-probability of every sampled token, episode after episode."""
        return torch.tensor([log_prob for episode in self.episodes for log_prob in episode.log_probs])

    @cached_property
    def sequences(self) -> PrefixGroup:
        return to_prefix_group(self.episodes)


def to_prefix_group(episodes: Sequence[Episode]) -> PrefixGroup:
    """Return the training input for one prompt's episodes. Only the sampled tokens have labels.

    An environment may begin each episode differently, so they share only what their prompts have in common.
    """
    sequences = []
    for episode in episodes:
        masked = zip(episode.completion_ids, episode.loss_mask, strict=True)
        labels = [IGNORED] * len(episode.prompt_ids) + [
            token if is_sampled else IGNORED for token, is_sampled in masked
        ]
        sequences.append(LabeledCompletion((episode.prompt_ids + episode.completion_ids)[:-1], labels[1:]))
    return sharing_prefix(sequences)
