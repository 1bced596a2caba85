"""Generated sums that are worked out a step at a time, with or without a planted mistake."""

from random import Random
from typing import NamedTuple

LARGEST = 19  # Of any total along the way.
ASKING = ["Work it out in steps: {}", "Show your steps: {}", "Step by step: {}"]


class Sum(NamedTuple):
    start: int
    terms: list[int]

    def __str__(self) -> str:
        return " ".join([str(self.start), *(f"{'+-'[term < 0]} {abs(term)}" for term in self.terms)])

    @property
    def total(self) -> int:
        return self.start + sum(self.terms)


def draw_sum(rng: Random) -> Sum:
    drawn = Sum(rng.randint(1, LARGEST), [])
    for _ in range(rng.randint(3, 4)):
        drawn.terms.append(rng.choice([term for term in range(-9, 10) if term and 0 <= drawn.total + term <= LARGEST]))
    return drawn


def working(problem: Sum, rng: Random, slips: float = 0) -> tuple[list[str], list[bool]]:
    """The steps, and whether each is right.

    A slip writes any other number; a later step that follows from it is right."""
    steps, labels, total = [], [], problem.start
    for term in [*problem.terms, 0]:
        right = total + term
        slipped = rng.random() < slips
        written = rng.choice([number for number in range(LARGEST + 1) if number != right]) if slipped else right
        steps.append(f"{Sum(total, [term])} = {written}" if term else f"The answer is {written}.")
        labels.append(not slipped)
        total = written
    return steps, labels
