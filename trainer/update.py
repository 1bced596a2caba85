"""One update: the gradient of the mean loss over some rows, however they are split among passes and ranks."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..device.ranks import Ranks
from ..model.folder import LanguageModel
from .algorithm import Algorithm, B
from .checkpoint import Diverged, Position
from .optimizer import Optimizer
from .plan import Plan


class Update(NamedTuple):
    loss: float
    norm: float  # Of the gradient. It is not finite where float16 overflowed, and the update was skipped.
    tokens: int


def accumulate(
    model: LanguageModel, algorithm: Algorithm[B], batches: Sequence[B], count: int, scaler: torch.amp.GradScaler
) -> Tensor:
    """Add up the gradient of these batches' part of a mean over `count` terms, and return that part."""
    total = torch.zeros((), device=model.runtime.device)
    for batch in batches:
        with model.runtime.autocast():
            loss = algorithm.loss(model, batch) / count
        scaler.scale(loss).backward()
        total += loss.detach()
    return total


@dataclass
class Updater:
    model: LanguageModel
    algorithm: Algorithm[Any]
    optimizer: Optimizer
    plan: Plan
    position: Position
    ranks: Ranks

    def __call__(self, rows: Sequence[Any], rate: float) -> Update | None:
        """None if no rank has anything to learn from: momentum alone should not move the weights."""
        size = self.plan.batch_size
        batches = [self.algorithm.batch(self.model, rows[at : at + size]) for at in range(0, len(rows), size)]
        own = (sum(batch.count for batch in batches), sum(batch.tokens for batch in batches))
        count, tokens = map(sum, zip(*self.ranks.gather(own), strict=True))
        if not count:
            return None
        self.model.transformer.train()
        # A short last batch is not worth compiling again for.
        with torch.compiler.set_stance("default") if self.plan.compile and len(rows) % size == 0 else nullcontext():
            part = accumulate(self.model, self.algorithm, batches, count, self.optimizer.scaler)
        self.ranks.sum_gradients(self.optimizer.weights.values())
        own_loss, norm = torch.stack([part, self.optimizer.clip()]).tolist()  # The update's only wait for the device.
        loss, overflowed = sum(self.ranks.gather(own_loss)), not math.isfinite(norm)
        if not math.isfinite(loss) or (overflowed and self.optimizer.scaler.get_scale() <= 1):
            raise Diverged(self.position.step + 1)
        self.optimizer.step(rate, skip=overflowed)
        return Update(loss, norm, tokens)
