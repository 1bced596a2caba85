"""How far a run has come, and the learning rate that follows from that."""

import math
from dataclasses import dataclass

from ...base.wording import plural

# These are fractions of the run.
WARMUP = 0.02
DECAY = 0.6
COOLDOWN = 0.2  # This one is a fraction of the steps that an early stop has already taken.


def learning_rate_factor(progress: float) -> float:
    """Warm up, hold, and decay linearly to zero (Hägele et al. 2024). `progress` runs from 0 to 1."""
    return max(0.0, min(progress / WARMUP, 1.0, (1 - progress) / DECAY))


@dataclass(frozen=True)
class RunLength:
    """A run ends at the first of its limits. It has at least one."""

    rows_per_epoch: int
    rows_per_step: int  # Over all ranks.
    epochs: int | None
    max_steps: int | None
    minutes: float | None

    def __str__(self) -> str:
        limits = (self.steps and plural(self.steps, "step"), self.minutes and f"{self.minutes:.4g} minutes")
        return " or ".join(str(limit) for limit in limits if limit)

    @property
    def rows(self) -> int | None:
        """The number of rows to train on, or None if only the time is limited."""
        limits = []
        if self.epochs:
            limits.append(self.epochs * self.rows_per_epoch)
        if self.max_steps:
            limits.append(self.max_steps * self.rows_per_step)
        return min(limits, default=None)

    @property
    def steps(self) -> int | None:
        return None if self.rows is None else math.ceil(self.rows / self.rows_per_step)

    def progress(self, step: float, seconds: float) -> float:
        """Return the fraction of the run that is done, by whichever limit is nearer."""
        by_steps = step / self.steps if self.steps else 0
        by_time = seconds / (60 * self.minutes) if self.minutes else 0
        return max(by_steps, by_time)

    def sample_ids(self, step: int) -> range:
        """Return the positions in the data's order that a step trains on. The last step may have fewer."""
        stop = (step + 1) * self.rows_per_step
        return range(step * self.rows_per_step, min(stop, self.rows or stop))
