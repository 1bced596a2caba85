"""All that happens between steps: the clock, progress, validation, logging, checkpoints and stopping."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass

from ...base.interrupt import Interrupted, StopSignals
from ..algorithm import ReferenceLost, StepFailed
from ..optimizer import Optimizer
from ..planning.schedule import COOLDOWN, learning_rate_factor
from ..settings import TrainSettings
from .checkpoint import save_checkpoint
from .logs import Tracker, open_trackers
from .progress import ProgressDisplay
from .validation import Validator

log = logging.getLogger(__name__)

# A checkpoint follows each sixth of a run, so that a crash loses less than a fifth, but within these seconds.
CHECKPOINTS_PER_RUN = 6
SECONDS_BETWEEN_CHECKPOINTS = (5, 300)
LEARNED_LOSS = 0.1
STEPS_BETWEEN_CHECKS = 5
SAMPLE_SECONDS = 0.2  # A tiny model takes about this long to write the sample that each validation shows.


@dataclass
class Monitor:
    """Every rank has one, and they decide alike."""

    settings: TrainSettings
    validator: Validator
    optimizer: Optimizer
    signals: StopSignals

    def __post_init__(self) -> None:
        self.plan, self.run, self.world = self.validator.plan, self.validator.run, self.validator.world
        self.state = self.run.position
        self._display = ProgressDisplay(self.run.stage)
        self._trackers: list[Tracker] = []
        self._started = time.perf_counter() - self.state.clock
        self._last_checkpoint = (self.state.step, self.state.clock)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Evaluate before the first step. If a step fails while the weights are intact, save a checkpoint."""
        with ExitStack() as stack:
            if self.world.is_main:
                self._trackers = stack.enter_context(open_trackers(self.settings, self.validator.folder, self.run))
            stack.enter_context(self._display)
            if self.run.before is None:
                self.validator.record_start()
            elif self.run.before and self.validator.best is None:  # The best weights need a first candidate.
                with self._averaged_weights():
                    self.validator.record(self.validator.evaluate())
            try:
                yield
            except (StepFailed, ReferenceLost) as failure:
                # Only some ranks may have noticed a lost reference, and saving needs them all.
                if self.state.step and (isinstance(failure, StepFailed) or self.world.size == 1):
                    self._save_checkpoint()
                raise
            if self.run.after is None:  # The run was resumed after its last step.
                with self._averaged_weights():
                    self.validator.record(self.validator.evaluate(), is_last=True)

    @property
    def is_finished(self) -> bool:
        state = self.state
        return state.has_cooled_down or (state.step > 0 and self._progress(state.step, state.clock) >= 1)

    def learning_rate_factor(self) -> float:
        """Return the schedule's value at the middle of the next step, so that even a run of one step learns.

        Under a time limit, that middle may lie past the end. The step then gets the rate of a last step.
        """
        state = self.state
        seconds_per_step = state.seconds / max(1, state.step)
        middle = self._progress(state.step + 0.5, self._now() + seconds_per_step / 2)
        half_step = self._progress(0.5, seconds_per_step / 2)
        factor = learning_rate_factor(min(middle, 1 - min(half_step, 0.5)) if state.step else min(middle, 0.5))
        if state.cooldown:
            start, end = state.cooldown
            factor *= (end - (state.step + 0.5)) / (end - start)
        return factor

    def after_step(self, step_metrics: dict[str, float]) -> None:
        """Validate, log and save if any of these is due. Raise `Interrupted` if a signal has asked to stop."""
        state = self.state
        previous_progress = self._progress(state.step - 1, state.clock)
        # Every decision below follows from these two values, so the ranks all make the same ones.
        clocks, signals = zip(*self.world.all_gather((self._now(), self.signals.received)), strict=True)
        state.clock = clocks[0]
        signal = max(signals)

        if "num_generations" not in self.run.settings:  # In RL the loss says nothing about the model.
            loss = step_metrics["loss"]
            state.first_loss = loss if state.first_loss is None else state.first_loss
            state.recent_loss = loss if state.recent_loss is None else 0.8 * state.recent_loss + 0.2 * loss
        metrics = {"step": state.step, "tokens": state.tokens, "seconds": state.seconds} | step_metrics
        progress = self._progress(state.step, state.clock)
        shown_progress = max(progress, state.step / state.cooldown[1]) if state.cooldown else progress
        self._display.update(state, shown_progress, metrics)

        self._cool_down_if_learned()
        validation: dict[str, float] = {}
        is_last = self.is_finished
        if is_last or self._is_validation_due(previous_progress, progress):
            with self._averaged_weights():
                validation = self.validator.validate(is_last)
            self._cool_down_if_out_of_patience()

        if self.is_finished or validation or state.step == 1 or state.step % self.settings.monitor.log_interval == 0:
            for track in self._trackers:
                track(metrics | validation)
        if self.is_finished or signal or self._is_checkpoint_due():
            self._save_checkpoint()
        if signal and not self.is_finished:
            raise Interrupted(signal, f"Stopped and saved at step {state.step}. Continue with --from_resume 1.")

    def _averaged_weights(self) -> AbstractContextManager[None]:
        return self.optimizer.average.swapped_in() if self.optimizer.average else nullcontext()

    def _now(self) -> float:
        return time.perf_counter() - self._started

    def _progress(self, step: float, clock: float) -> float:
        """Setting up and the last validation come out of a timed run's minutes too, up to a tenth of them."""
        budget = 60 * (self.plan.length.minutes or math.inf)
        overhead = min(0.1, (self.run.setup_seconds + self.run.validation_seconds) / budget)
        return self.plan.length.progress(step, clock / (1 - overhead))

    def _is_validation_due(self, previous_progress: float, progress: float) -> bool:
        """By default the run is cut into equal parts. Without a time limit, that depends on the steps alone."""
        if interval := self.settings.monitor.val_interval:
            return self.state.step % interval == 0
        parts = self.plan.num_validations
        if minutes := self.plan.length.minutes:  # Validating should take about a twentieth of the time.
            fewest = 4 if self.plan.keep == "best" else 2  # Keeping the best needs some weights to choose from.
            affordable = 60 * minutes / 20 / (self.run.validation_seconds + SAMPLE_SECONDS)
            parts = min(parts, max(fewest, int(affordable)))
        return int(progress * parts) > int(previous_progress * parts)

    def _cool_down_if_out_of_patience(self) -> None:
        state = self.state
        patience = self.plan.patience
        if patience and state.validations_since_best >= patience and not (state.cooldown or self.is_finished):
            self._cool_down(f"Validation has not improved {patience} times in a row")

    def _cool_down_if_learned(self) -> None:
        """A low mean loss can hide a wrong token, so it only says when to look: after an epoch, or a few steps."""
        state, length = self.state, self.plan.length
        if not self.plan.stops_when_learned or state.cooldown or self.is_finished:
            return
        is_due = state.step % max(STEPS_BETWEEN_CHECKS, math.ceil(length.rows_per_epoch / length.rows_per_step)) == 0
        if is_due and (state.recent_loss or 0) < LEARNED_LOSS and self.validator.has_learned():
            state.has_learned = True
            self._cool_down("The model gives back every row")

    def _cool_down(self, reason: str) -> None:
        step = self.state.step
        self.state.cooldown = [step, step + math.ceil(COOLDOWN * step)]
        log.info(f"{reason}, so the learning rate now decays to 0 and the run ends by step {self.state.cooldown[1]}.")

    def _is_checkpoint_due(self) -> bool:
        if interval := self.settings.monitor.save_interval:
            return self.state.step % interval == 0
        least, most = SECONDS_BETWEEN_CHECKPOINTS
        step, clock = self._last_checkpoint
        part = self._progress(self.state.step, self.state.clock) - self._progress(step, clock)
        return self.state.clock - clock >= (least if part >= 1 / CHECKPOINTS_PER_RUN else most)

    def _save_checkpoint(self) -> None:
        save_checkpoint(self.validator.folder, self.validator.model, self.optimizer, self.run, self.world)
        self._last_checkpoint = (self.state.step, self.state.clock)
