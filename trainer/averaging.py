"""A moving average of the weights, which generalizes better than the weights of any one step."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from ..device.distributed.sharding import local_shard, placed_like
from ..device.kernels.optimizers import foreach

WINDOWS_PER_RUN = 12  # The average covers about the last twelfth of the steps so far (Shamir and Zhang 2013).
COUNT_KEY = "updates"


class WeightAverage:
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._weights = weights
        self._averages = {name: weight.detach().clone() for name, weight in weights.items()}
        self._updates = 0

    @torch.no_grad()
    def update(self) -> None:
        self._updates += 1
        averages = [local_shard(average) for average in self._averages.values()]
        weights = [local_shard(weight) for weight in self._weights.values()]
        foreach("lerp_", averages, weights, min(1.0, WINDOWS_PER_RUN / self._updates))

    @torch.no_grad()
    def swap(self) -> None:
        """Exchange the model's weights with their averages."""
        for name, weight in self._weights.items():
            current = weight.clone()
            weight.copy_(self._averages[name])
            self._averages[name] = current

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Give the model the averaged weights for the duration of a block."""
        self.swap()
        try:
            yield
        finally:
            self.swap()

    def state_dict(self) -> dict[str, Tensor]:
        return self._averages | {COUNT_KEY: torch.tensor(self._updates)}

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        self._updates = int(tensors[COUNT_KEY])
        self._averages = {name: placed_like(tensors[name], weight) for name, weight in self._weights.items()}
