"""What a benchmark returns."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Report:
    setup: str
    rows: list[dict[str, Any]]
    figures: dict[str, float | None]
    verdict: str
