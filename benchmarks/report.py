"""The result of a benchmark."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Report:
    """The field names are the keys of the --json output."""

    setup: str  # What was measured, and on which device.
    rows: list[dict[str, Any]]  # The table of measurements.
    figures: dict[str, float | None]  # The headline numbers.
    verdict: str  # The conclusion in words.


def megabytes(num_bytes: int | None) -> int | None:
    """Round to whole megabytes. None stands for memory that could not be measured."""
    return None if num_bytes is None else round(num_bytes / 1e6)
