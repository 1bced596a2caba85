"""Tune a baseline by hill climbing, one setting at a time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ....trainer.planning.shape import SIZES


class Choice(NamedTuple):
    """The settings of one run."""

    preset: str
    batch_size: int
    learning_rate: float

    def __str__(self) -> str:
        return f"size {self.preset}, batch size {self.batch_size} and learning rate {self.learning_rate:g}"


# An axis returns the next choice up (1) or down (-1). At its end, it returns the same choice.
Axis = Callable[[Choice, int], Choice]


def scaled_learning_rate(choice: Choice, direction: int) -> Choice:
    return choice._replace(learning_rate=choice.learning_rate * 2.0**direction)


def scaled_batch_size(choice: Choice, direction: int) -> Choice:
    return choice._replace(batch_size=max(1, int(choice.batch_size * 2.0**direction)))


def shifted_preset(choice: Choice, direction: int) -> Choice:
    index = SIZES.index(choice.preset) + direction
    return choice._replace(preset=SIZES[index]) if 0 <= index < len(SIZES) else choice


def hill_climb(first: Choice, axes: Sequence[Axis], loss: Callable[[Choice], float]) -> Choice:
    """Return a choice that has a lower loss than its neighbors on every axis. `loss` should cache its results."""
    best = first
    while True:
        neighbors = (axis(best, direction) for axis in axes for direction in (1, -1))
        better = next((choice for choice in neighbors if loss(choice) < loss(best)), None)
        if better is None:
            return best
        best = better
