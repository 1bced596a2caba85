"""Mix sources by their weights and shuffle them. The order follows from the seed, so resuming needs only a step."""

import logging
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from ..base.errors import UserError
from .files.paths import Files
from .packing import Part

log = logging.getLogger(__name__)

MAX_REPEATS = 1000


def shuffled(size: int, seed: int, start: int, stop: int) -> list[int]:
    """Return items `start` to `stop` of an endless sequence that visits range(size) in a new order every epoch."""
    return [int(_epoch(size, seed, index // size)[index % size]) for index in range(start, stop)]


@lru_cache(maxsize=2)
def _epoch(size: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(size)


def mix_sources(part: Part, files: Files) -> Part:
    """Return the records of one epoch, repeated as the sources' weights require."""
    return part.select(mix_indices(part["source"], part["length"], files))


def mix_indices(sources: np.ndarray, lengths: np.ndarray, files: Files) -> NDArray[np.int64]:
    """Return the indices of one epoch's records, given each record's source and its length in tokens.

    A source's share of the tokens is its share of the weights. Small sources are repeated, and none is subsampled.
    """
    if not any(files.weights):
        return np.arange(len(sources))
    weights = np.array([weight or 1 for weight in files.weights])
    tokens = np.bincount(sources, weights=lengths, minlength=len(weights))
    if not tokens.all():
        raise UserError(f"{files.sources[tokens.argmin()]} has a weight, but nothing to train on. Leave it out.")
    repeats = weights / tokens / (weights / tokens).min()
    if repeats.max() > MAX_REPEATS:
        raise UserError(
            f"These weights would repeat {files.sources[repeats.argmax()]} {repeats.max():,.0f} times in one epoch, "
            f"and the limit is {MAX_REPEATS:,}. Lower its weight."
        )
    for name, weight, times in zip(files.sources, weights / weights.sum(), repeats, strict=True):
        log.info(f"Mix: {weight:.1%} {name}, read {times:.3g}x per epoch")
    return np.concatenate([_repeat(np.flatnonzero(sources == source), times) for source, times in enumerate(repeats)])


def _repeat(indices: NDArray[np.int64], times: float) -> NDArray[np.int64]:
    """Repeat the indices a fractional number of times. The fractional part is a random sample of them."""
    whole_repeats, rest = divmod(round(times * len(indices)), len(indices))
    sample = np.sort(np.random.default_rng(0).permutation(indices)[:rest])
    return np.concatenate([np.tile(indices, whole_repeats), sample])
