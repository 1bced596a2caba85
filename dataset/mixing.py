"""Mix several sources of data in given proportions."""

import logging

import numpy as np
from numpy.typing import NDArray

from ..device.errors import UserError
from .files import Files
from .packing import Part

log = logging.getLogger(__name__)

MOST_REPEATS = 1000


def mixed(part: Part, files: Files) -> Part:
    return Part(part.tokens, part.numbers[mixed_places(part["source"], part["length"], files)])


def mixed_places(sources: np.ndarray, lengths: np.ndarray, files: Files) -> NDArray[np.int64]:
    """A source's share of an epoch's tokens is its share of the weights. Small ones are repeated; none is cut short."""
    if not any(files.weights):
        return np.arange(len(sources))
    weights = np.array([weight or 1 for weight in files.weights])
    tokens = np.bincount(sources, weights=lengths, minlength=len(weights))
    if not tokens.all():
        raise UserError(f"{files.sources[tokens.argmin()]} has a weight, but nothing to train on. Leave it out.")
    repeats = weights / tokens / (weights / tokens).min()
    if repeats.max() > MOST_REPEATS:
        raise UserError(
            f"These weights would repeat {files.sources[repeats.argmax()]} {repeats.max():,.0f} times in one epoch, "
            f"and the limit is {MOST_REPEATS:,}. Lower its weight."
        )
    for name, weight, times in zip(files.sources, weights / weights.sum(), repeats, strict=True):
        log.info(f"Mix: {weight:.1%} {name}, which an epoch goes through {times:.3g} times")
    return np.concatenate([_repeated(np.flatnonzero(sources == source), times) for source, times in enumerate(repeats)])


def _repeated(numbers: NDArray[np.int64], times: float) -> NDArray[np.int64]:
    """The last, partial pass is drawn from all over the source."""
    passes, rest = divmod(round(times * len(numbers)), len(numbers))
    return np.concatenate([np.tile(numbers, passes), np.sort(np.random.default_rng(0).permutation(numbers)[:rest])])
