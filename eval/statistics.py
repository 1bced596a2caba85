"""Compute scores with their 95% confidence intervals."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

Z = 1.959964  # The 97.5th percentile of the standard normal distribution.


class ScoredReply(NamedTuple):
    prompt: str
    expected: str
    reply: str
    match: bool


class RewardedReply(NamedTuple):
    prompt: str
    episode: str
    reward: float


@dataclass(frozen=True)
class Score:
    """A metric measured on `n` items, with its 95% confidence interval."""

    name: str
    n: int
    score: float
    low: float | None  # The bounds are None if there are too few items to estimate them.
    high: float | None
    extras: dict[str, float] = field(default_factory=dict)  # Secondary metrics, which have no interval.
    totals: list[float] = field(default_factory=list)  # Each item's part of the score, if that is a sum over items.
    counts: list[float] = field(default_factory=list)  # What each adds to the divisor. Empty if the score is a mean.
    keys: list[int] = field(default_factory=list)  # A hash of each item's prompt, which its duplicates share.
    trivial: dict[str, list[float]] = field(default_factory=dict)  # The `totals` of methods that need no model.
    details: dict[str, Any] = field(default_factory=dict)  # What else --json shows, such as the commonest confusions.
    replies: list[ScoredReply | RewardedReply] = field(default_factory=list)  # Some tasks keep them for --output.

    def estimate(self) -> dict[str, float | None]:
        return {"n": self.n, "score": self.score, "low": self.low, "high": self.high}

    def beside(self, keys: ArrayLike, trivial: dict[str, list[float]] | None = None) -> Self:
        return replace(self, keys=np.asarray(keys).tolist(), trivial=trivial or {})

    def where(self, mask: NDArray[np.bool_]) -> "Score":
        """Return the score on some of the items."""
        totals = np.array(self.totals)[mask]
        return ratio(self.name, totals, np.array(self.counts)[mask]) if self.counts else proportion(self.name, totals)


def proportion(name: str, outcomes: ArrayLike, **extras: float) -> Score:
    """Return the mean of outcomes between 0 and 1, with the Wilson score interval (1927).

    That interval stays valid near 0 and 1. For fractional outcomes it is somewhat too wide.
    """
    totals = np.asarray(outcomes, float)
    n = len(totals)
    mean = float(totals.mean())
    center = mean + Z**2 / (2 * n)
    margin = Z * math.sqrt(mean * (1 - mean) / n + Z**2 / (4 * n**2))
    scale = 1 + Z**2 / n
    low, high = max(0.0, (center - margin) / scale), min(1.0, (center + margin) / scale)
    return Score(name, n, mean, low, high, extras, totals.tolist())


def wins(margins: ArrayLike) -> list[float]:
    """Return 1 for each positive margin and 0 for each negative one. A tie counts as half."""
    outcomes: list[float] = ((np.sign(np.asarray(margins)) + 1) / 2).tolist()
    return outcomes


def ratio(name: str, numerators: ArrayLike, denominators: ArrayLike, **extras: float) -> Score:
    """Return sum(numerators) / sum(denominators), with a delta-method interval that treats items as independent."""
    numerators = np.asarray(numerators)
    denominators = np.asarray(denominators)
    n = len(numerators)
    value = float(numerators.sum() / denominators.sum())
    score = Score(name, n, value, None, None, extras, numerators.tolist(), denominators.tolist())
    if n < 2:
        return score
    residuals = numerators - value * denominators
    margin = Z * float(residuals.std(ddof=1) / math.sqrt(n) / denominators.mean())
    return replace(score, low=value - margin, high=value + margin)


def roc_auc(scores: ArrayLike, labels: ArrayLike) -> Score | None:
    """Return the area under the ROC curve with DeLong's interval (1988), or None if there is only one class.

    The area is the probability that a positive item scores higher than a negative one, with ties counting half.
    """
    scores = np.asarray(scores)
    labels = np.asarray(labels, bool)
    positives = np.sort(scores[labels])
    negatives = np.sort(scores[~labels])
    if not len(positives) or not len(negatives):
        return None
    positive_ranks = _fraction_below(positives, negatives)
    negative_ranks = _fraction_below(negatives, positives)
    auc = float(positive_ranks.mean())
    margin = Z * math.sqrt(positive_ranks.var() / len(positives) + negative_ranks.var() / len(negatives))
    return Score("auc", len(scores), auc, max(0.0, auc - margin), min(1.0, auc + margin))


def pass_at_k(k: int, num_samples: int, num_correct: int) -> float:
    """Return the probability that at least one of k samples is correct (Chen et al. 2021, eq. 1)."""
    return 1 - math.comb(num_samples - num_correct, k) / math.comb(num_samples, k)


def _fraction_below(values: NDArray[np.float64], sorted_others: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return, for each value, the fraction of the others that are lower. Ties count half."""
    lower = sorted_others.searchsorted(values, "left")
    lower_or_equal = sorted_others.searchsorted(values, "right")
    return (lower + lower_or_equal) / (2 * len(sorted_others))
