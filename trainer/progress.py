"""What a person sees of a run: a bar on a terminal, and plain lines anywhere else."""

import logging
import time
from collections import deque
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from ..model.folder import LanguageModel
from ..model.generation import generate
from ..model.sampling import Sampling
from .checkpoint import Position

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 10
MEASURE_NAMES = {"val_loss": "loss", "val_bpb": "bits per byte", "auc": "AUC"}


class Display:
    def __init__(self, stage: str) -> None:
        console = Console(stderr=True)
        columns = (TextColumn(stage), BarColumn(bar_width=None), TaskProgressColumn(), TextColumn("{task.description}"))
        self._bar = (
            Progress(*columns, console=console, expand=True, refresh_per_second=2)
            if console.is_terminal and log.isEnabledFor(logging.INFO)
            else None
        )
        self._recent: deque[tuple[float, int, float, float, float]] = deque(maxlen=50)
        self._last_line = -float("inf")

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.add_task("", total=1)
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def update(self, position: Position, progress: float, metrics: dict[str, float]) -> None:
        """Loss, speed and time left are taken over the recent steps. Where there is a reward, the loss says little."""
        now, shown = time.monotonic(), "train_reward" if "train_reward" in metrics else "loss"
        self._recent.append((metrics[shown], position.tokens, position.seconds, progress, now))
        _, tokens, seconds, earlier_progress, then = self._recent[0]
        losses = [entry[0] for entry in self._recent][-10:]
        text = f"step {position.step}  {shown.removeprefix('train_')} {sum(losses) / len(losses):.3f}"
        if position.seconds > seconds and progress > earlier_progress:
            left = timedelta(seconds=round(max(0, 1 - progress) * (now - then) / (progress - earlier_progress)))
            text += f"  {(position.tokens - tokens) / (position.seconds - seconds):,.0f} tokens/s  {left} left"
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=progress, description=text)
        elif progress >= 1 or now - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = now
            log.info(f"{min(progress, 1):4.0%}  {text}")


def format_measures(measures: dict[str, float], before: dict[str, float] | None = None) -> str:
    return ", ".join(
        f"{MEASURE_NAMES.get(name, name)} {f'{before[name]:.3f} -> ' if before else ''}{value:.3f}"
        for name, value in measures.items()
    )


def sample_reply(model: LanguageModel, prompt: list[int]) -> str:
    """The prompt's last turn, and what the model says next."""
    (completion,) = generate(model, [prompt], Sampling(max_new_tokens=48, seed=0))
    ends = [0, 0, *(place for place, token in enumerate(prompt) if token in model.tokenizer.stop_ids)]
    return f"{model.tokenizer.decode(prompt[ends[-2] :])[-120:]} ▸{completion.text}"
