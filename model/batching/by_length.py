"""Rows of one sequence each, for a model in which packed sequences would affect each other."""

import math

import numpy as np

from ...device.kernels.packed import Indices
from ...device.runtime import Runtime

MAX_PADDING = 0.2  # As a share of a group's positions.


def group_by_length(
    sequences: list[Indices], runtime: Runtime, boundary: int | None = None, one_group: bool = False
) -> list[Indices]:
    """Return the sequences in groups of like length, each [rows, length] with -1 as padding at the rows' ends.

    No group has both sequences that are longer than `boundary` and sequences that are not.
    """
    groups: list[list[Indices]] = []
    for sequence in sorted(sequences, key=len, reverse=True):
        if groups and (one_group or _fits(groups[-1], len(sequence), boundary)):
            groups[-1].append(sequence)
        else:
            groups.append([sequence])
    tables = []
    for group in groups:
        length = runtime.row_multiple * math.ceil(len(group[0]) / runtime.row_multiple)
        tables.append(np.stack([np.pad(each, (0, length - len(each)), constant_values=-1) for each in group]))
    return tables


def _fits(group: list[Indices], length: int, boundary: int | None) -> bool:
    longest = len(group[0])
    if boundary and length <= boundary < longest:
        return False
    return sum(map(len, group)) + length >= (1 - MAX_PADDING) * longest * (len(group) + 1)
