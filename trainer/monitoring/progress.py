"""What a person sees of a run: a progress bar on a terminal, and plain lines anywhere else."""

import logging
import math
import time
from collections import deque
from contextlib import suppress
from datetime import timedelta
from statistics import fmean
from typing import NamedTuple, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from ...model.inference.sampling import Sampling
from ...model.inference.scheduler import generate
from ...model.language_model import LanguageModel
from ..run.checkpoint import TrainerState

log = logging.getLogger(__name__)

SAMPLE_TOKENS = 48

SECONDS_BETWEEN_LINES = 10
METRIC_NAMES = {
    "val_loss": "loss",
    "val_bpb": "bits per byte",
    "auc": "AUC",
    "exact_match": "exact match",
    "macro_f1": "macro F1",
    "valid_json": "valid JSON",
    "field_f1": "field F1",
    "general_bpb": "bits per byte on general text",
}


class Reading(NamedTuple):
    value: float  # The loss, or the reward.
    tokens: int
    step_seconds: float
    progress: float
    time: float


class ProgressDisplay:
    def __init__(self, stage: str) -> None:
        console = Console(stderr=True)
        self._bar = None
        if console.is_terminal and log.isEnabledFor(logging.INFO):
            columns = [TextColumn(stage), BarColumn(None), TaskProgressColumn(), TextColumn("{task.description}")]
            self._bar = Progress(*columns, console=console, expand=True, refresh_per_second=2)
        self._recent: deque[Reading] = deque(maxlen=50)
        self._last_line_time = -math.inf

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.add_task("", total=1)
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            with suppress(OSError):  # The terminal may have been closed.
                self._bar.stop()

    def update(self, state: TrainerState, progress: float, metrics: dict[str, float]) -> None:
        """Show the loss, the speed and the time left, averaged over recent steps. RL shows its reward instead."""
        name = "train_reward" if "train_reward" in metrics else "loss"
        now = Reading(metrics[name], state.tokens, state.seconds, progress, time.monotonic())
        self._recent.append(now)
        earlier = self._recent[0]
        mean = fmean(reading.value for reading in list(self._recent)[-10:])
        text = f"step {state.step}  {name.removeprefix('train_')} {mean:.3f}"
        if now.step_seconds > earlier.step_seconds and progress > earlier.progress:
            speed = (now.tokens - earlier.tokens) / (now.step_seconds - earlier.step_seconds)
            seconds_left = max(0, 1 - progress) * (now.time - earlier.time) / (progress - earlier.progress)
            text += f"  {speed:,.0f} tokens/s  {timedelta(seconds=round(seconds_left))} left"
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=progress, description=text)
        elif progress >= 1 or now.time - self._last_line_time >= SECONDS_BETWEEN_LINES:
            self._last_line_time = now.time
            log.info(f"{min(progress, 1):4.0%}  {text}")


def format_metrics(metrics: dict[str, float], before: dict[str, float] | None = None) -> str:
    """Return text such as "loss 2.104", or "loss 6.238 -> 2.104" if the values `before` are given."""
    parts = []
    for name, value in metrics.items():
        if name == "general_bpb":  # It is not measured on the validation data, so the summary gives it its own line.
            continue
        earlier = f"{before[name]:.3f} -> " if before and name in before else ""
        parts.append(f"{METRIC_NAMES.get(name, name)} {earlier}{value:.3f}")
    return ", ".join(parts)


def sample_reply(model: LanguageModel, prompt: list[int]) -> str:
    """Return the prompt's last turn, followed by what the model says next."""
    (completion,) = generate(model, [prompt], Sampling(max_new_tokens=SAMPLE_TOKENS, seed=0))
    return f"{prompt_ending(model, prompt)} ▸{completion.text}"


def prompt_ending(model: LanguageModel, prompt: list[int]) -> str:
    """Return the end of the prompt's last turn, as text."""
    turn_ends = [index for index, token in enumerate(prompt) if token in model.tokenizer.stop_ids]
    start = turn_ends[-2] if len(turn_ends) > 1 else 0
    return model.tokenizer.decode(prompt[start:])[-120:]
