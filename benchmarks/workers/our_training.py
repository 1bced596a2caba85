"""The benchmark worker that runs one of Kindling's training commands, as a user would."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...app.cli.commands import find_command
from ...app.cli.values import from_values
from ...trainer.algorithm import Algorithm, Evaluation, Loss, MicroBatch, Step, StepData
from ...trainer.algorithms.sft import NextTokenPrediction
from ...trainer.train import train
from .protocol import RoundTimer


class Timed(Algorithm[Any, MicroBatch]):
    """It runs another algorithm, and reports the work done whenever a round of steps is over."""

    def __init__(
        self, inner: Algorithm[Any, Any], timer: RoundTimer, unit: str, steps_per_round: int, warmup_steps: int
    ) -> None:
        self.inner = inner
        self.value_head = inner.value_head
        self.bears_rounding = inner.bears_rounding
        self.timer = timer
        self.unit = unit
        self.steps_per_round = steps_per_round
        self.warmup_steps = warmup_steps
        self.work = 0

    def prepare_step(self, step: Step) -> StepData[Any]:
        timed_steps = step.number - self.warmup_steps
        if timed_steps >= 0 and timed_steps % self.steps_per_round == 0:
            self.timer.end_round(self.work)
            self.work = 0
        data = self.inner.prepare_step(step)
        if "train_reward" in data.metrics:
            self.timer.rewards.append(data.metrics["train_reward"])
        return data

    def collate(self, examples: Sequence[Any]) -> MicroBatch:
        batch: MicroBatch = self.inner.collate(examples)
        if self.unit == "conversations":
            assert isinstance(self.inner, NextTokenPrediction)
            self.work += int(self.inner.data.train.batch(examples).sequence_ids.amax(dim=1).sum())
        else:
            self.work += batch.tokens.num_tokens if self.unit == "tokens" else batch.count
        return batch

    def loss(self, batch: MicroBatch) -> Loss:
        return self.inner.loss(batch)

    def evaluate(self, batch_size: int) -> Evaluation:
        return self.inner.evaluate(batch_size)

    def should_skip_update(self, metrics: Mapping[str, float]) -> bool:
        return self.inner.should_skip_update(metrics)


def run(command: str, flags: dict[str, Any], unit: str, steps_per_round: int) -> None:
    """Train until stopped. The `unit` of work is "tokens", "conversations", or each batch's own "count"."""
    settings_class, stage = find_command(command)
    settings = from_values(settings_class, flags, command)
    timer = RoundTimer(settings.hardware.runtime())
    warmup_steps = 2 if flags["use_compile"] else 1  # The loop compiles the model in its second step.

    def timed_algorithm(*arguments: Any) -> Timed:
        return Timed(stage.algorithm(*arguments), timer, unit, steps_per_round, warmup_steps)

    train(replace(stage, algorithm=timed_algorithm), settings)


if __name__ == "__main__":
    run(**json.loads(sys.argv[1]))
