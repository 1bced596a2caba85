"""Compare two results on the same records. Every verdict, `kindling eval`, reports and the web page do it this way."""

import math
from statistics import NormalDist
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..base.wording import plural

Outcome = Literal["improved", "no_difference", "worse"]

LOWER_IS_BETTER = ("val_loss", "val_bpb", "general_bpb", "bits_per_byte")
NEGLIGIBLE = 0.01  # A loss that changes by less than this part of itself is no better, however sure the change is.
NOTABLE = 0.1  # Data is enough if it would show this much: ten points of a share, or a tenth of a larger number.
RELATIONS = {"improved": "is better than", "no_difference": "is not shown to differ from", "worse": "is worse than"}
POWER = NormalDist().inv_cdf(0.8)


class Difference(NamedTuple):
    """The second result minus the first. The bounds of its 95% interval are None if there are too few records."""

    difference: float
    low: float | None
    high: float | None
    outcome: Outcome
    records_needed: int | None  # It is given if the records are too few to tell.

    def __str__(self) -> str:
        if self.low is None:
            return f"{self.difference:+.3f}"
        return f"{self.difference:+.3f}, 95% interval {self.low:+.3f} to {self.high:+.3f}"

    def describe(self, second: str, first: str, measure: str) -> str:
        return f"{second} {RELATIONS[self.outcome]} {first} ({measure} {self})."

    def describe_shortage(self, count: int, unit: str) -> str:
        if not self.records_needed:
            return ""
        return f"With {plural(count, unit)} the data is too little to tell: about {self.records_needed:,} would do."


def compare(
    measure: str, first: ArrayLike, second: ArrayLike, counts: ArrayLike, records: int | None = None, looks: int = 1
) -> Difference:
    """Compare sum(second) / sum(counts) with sum(first) / sum(counts), in which each item is an independent record.

    The interval inverts the score test of the paired differences, which for right and wrong answers is McNemar's
    (1947). Such answers, and rewards, have few values, so that a few differences can be equal by chance. For them,
    half of the largest square is added to the spread.
    If the items are groups, `records` says how many they hold. If `second` was chosen as the best of several `looks`,
    the interval is widened by Bonferroni's correction.
    """
    differences = np.subtract(second, first, dtype=float)
    size, total = len(differences), float(np.sum(counts))
    level = abs(float(np.sum(first))) / total
    value = float(differences.sum()) / total
    is_loss = measure in LOWER_IS_BETTER
    largest = 0 if is_loss else float(np.abs(differences).max()) or 1.0
    error = math.sqrt(np.square(differences - value * np.asarray(counts)).sum() + largest**2 / 2) / total
    z = NormalDist().inv_cdf(1 - 0.025 / looks)
    # The test takes the spread around the supposed difference: margin^2 = z^2 (error^2 + margin^2 / size).
    margin = z * error / math.sqrt(1 - z**2 / size) if size > z**2 else math.inf
    low, high = (value - margin, value + margin) if margin < math.inf else (None, None)
    if low is not None and high is not None and not is_loss and measure != "reward":  # The others are shares.
        low, high = max(low, -1.0), min(high, 1.0)

    if abs(value) > max(margin, is_loss * NEGLIGIBLE * level):
        return Difference(value, low, high, "improved" if (value < 0) == is_loss else "worse", None)
    effect = max(abs(value), NOTABLE * max(1, level))
    items_needed = size * ((z + POWER) * error / effect) ** 2 + z**2 + 1
    needed = 10 * math.ceil(items_needed * (records or size) / size / 10)
    return Difference(value, low, high, "no_difference", needed if items_needed > size else None)
