"""How far a run has come, and the learning rate that follows from that."""

import math
from dataclasses import dataclass

WARMUP, DECAY = 0.02, 0.6  # Shares of the run.


def rate_factor(progress: float) -> float:
    """Warm up, hold, and decay linearly to zero (Hägele et al. 2024). `progress` runs from 0 to 1."""
    return max(0.0, min(progress / WARMUP, 1.0, (1 - progress) / DECAY))


@dataclass(frozen=True)
class Length:
    """A run ends when its rows or its seconds are used up, whichever comes first."""

    rows_per_step: int
    rows: int | None
    seconds: float | None

    @property
    def steps(self) -> int | None:
        return None if self.rows is None else math.ceil(self.rows / self.rows_per_step)

    def progress(self, step: float, seconds: float) -> float:
        return max(step / self.steps if self.steps else 0, seconds / self.seconds if self.seconds else 0)

    def span(self, step: int) -> range:
        """The places in the data's order that a step takes. The last step of the last epoch may be short."""
        stop = (step + 1) * self.rows_per_step
        return range(step * self.rows_per_step, min(stop, self.rows or stop))
