"""What a person sees of a run: a progress bar on a terminal or plain lines anywhere else, and a summary at the end."""

import logging
import math
import time
from collections import deque
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from ...base.wording import plural, quoted
from ...eval.verdict import describe_side_effects, metric_name, verdict
from ...formats.run import Run, TrainerState
from ..planning.memory import gigabytes

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 10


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
        parts.append(f"{metric_name(name)} {earlier}{value:.3f}")
    return ", ".join(parts)


def log_summary(run: Run, path: Path) -> None:
    """Say how a finished run went, and which command to try next."""
    position, before, after = run.position, run.before or {}, run.after or {}
    log.info(
        f"Saved {path}: {plural(position.step, 'step')}, {plural(position.tokens, 'token')} in "
        f"{position.seconds:.0f} s ({position.tokens / position.seconds:,.0f} tokens/s)"
    )
    if run.peak_memory:
        log.info(f"Peak memory: {gigabytes(run.peak_memory)}; the estimate was {gigabytes(run.estimated_memory)}")
    if after:
        held_out = plural(run.held_out.count, run.held_out.unit)
        log.info(f"Validation on {held_out}, before -> after: {format_metrics(after, before)}")
    if "general_bpb" in before:
        first, last = before["general_bpb"], after["general_bpb"]
        change = f"{abs(last / first - 1):.1%} {'worse' if last > first else 'better'}"
        log.info(f"On general English text, bits per byte went from {first:.3f} to {last:.3f}, which is {change}.")
    if side_effects := describe_side_effects(run):
        log.info(side_effects)
    judged = verdict(run, path)
    log.log(logging.WARNING if judged.is_warning else logging.INFO, judged.text)
    log.info(f"Next: {_next_command(run, path)}")


def _next_command(run: Run, path: Path) -> str:
    model = quoted(path)
    if run.stage == "reward":
        return f"kindling ppo --reward_model_path {model} --data_path YOUR_PROMPTS"
    if run.stage == "prm":
        return f"kindling eval --task math --samples 8 --prm {model}"
    if "exact_match" in (run.after or {}):
        return f"kindling eval --task match --load_from {model} --data_path YOUR_TEST_FILE"
    if run.lineage.chats:
        return f"kindling chat --load_from {model}"
    return (
        f'kindling chat --load_from {model} --prompt "Once upon a time", or to teach it to chat: '
        f"kindling sft --from_weight {model} --data_path YOUR_CHATS"
    )
