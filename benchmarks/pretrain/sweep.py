"""Tune a baseline by hill climbing, one setting at a time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...trainer.settings import SIZES


class Trial(NamedTuple):
    """The settings of one run in a sweep."""

    preset: str
    batch_size: int
    learning_rate: float

    def __str__(self) -> str:
        return f"size {self.preset}, batch size {self.batch_size} and learning rate {self.learning_rate:g}"


# An axis returns the next trial up (1) or down (-1). At its end, it returns the same trial.
Axis = Callable[[Trial, int], Trial]


def scaled_learning_rate(trial: Trial, direction: int) -> Trial:
    return trial._replace(learning_rate=trial.learning_rate * 2.0**direction)


def scaled_batch_size(trial: Trial, direction: int) -> Trial:
    return trial._replace(batch_size=max(1, int(trial.batch_size * 2.0**direction)))


def shifted_preset(trial: Trial, direction: int) -> Trial:
    index = SIZES.index(trial.preset) + direction
    return trial._replace(preset=SIZES[index]) if 0 <= index < len(SIZES) else trial


def hill_climb(first: Trial, axes: Sequence[Axis], loss: Callable[[Trial], float]) -> Trial:
    """Return a trial that has a lower loss than its neighbors on every axis. `loss` should cache its results."""
    best = first
    while True:
        neighbors = (axis(best, direction) for axis in axes for direction in (1, -1))
        better = next((trial for trial in neighbors if loss(trial) < loss(best)), None)
        if better is None:
            return best
        best = better
