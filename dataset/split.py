"""The automatic held-out split."""

import numpy as np
from numpy.typing import NDArray

USUAL_SHARE = 0.05
ENOUGH_BYTES = 200_000  # More would slow each validation without making it much surer.
NOTHING_HELD_OUT = "Nothing is held out, so this run cannot measure itself. Give more data, or a --val_path."


def held_out(prompts: NDArray[np.int64], sizes: NDArray[np.int64], fraction: float | None) -> NDArray[np.bool_]:
    """Which records to hold out, given a hash of each one's prompt and its size in bytes.

    The smallest hashes are taken. They fall anywhere in the input, do not depend on a seed, and keep every copy of
    a prompt on one side. Something is always left to train on.
    """
    wanted = min(USUAL_SHARE * sizes.sum(), ENOUGH_BYTES) if fraction is None else fraction * sizes.sum()
    distinct, group = np.unique(prompts, return_inverse=True)
    group_sizes = np.bincount(group, weights=sizes)
    # A prompt that alone is much more than is wanted would take a large part of the lesson with it.
    small = np.flatnonzero(group_sizes <= max(wanted, group_sizes.min()))
    count = np.searchsorted(group_sizes[small].cumsum(), wanted) + 1 if wanted else 0
    return np.isin(group, small[: min(count, len(distinct) - 1)])
