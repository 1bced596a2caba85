"""Validate during training, notice when it has stopped helping or has diverged, and save the weights to keep."""

import logging
import math
import shutil
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...base.files import atomic_write, remove, temporary_path
from ...device.distributed.sharding import gather_to_main
from ...device.distributed.world import World
from ...device.memory import peak_memory
from ...eval.evidence import (
    RatedReply,
    baselines,
    recall,
    record_scores,
    starting_replies,
    watched_replies,
    worst_replies,
)
from ...eval.verdict import verdict
from ...formats.replacement import BEST, commit_replacement, staging_folder
from ...formats.run import Evidence, Run, Validation, read_run, read_training_run
from ...model.language_model import LanguageModel
from ...model.loading import save
from ..algorithm import Algorithm, Evaluation
from ..data import ChatData, TrainingData
from ..planning.plan import Plan
from .checkpoint import Diverged
from .data_sample import Sample
from .logs import SAMPLES, append_to_log
from .progress import format_metrics

log = logging.getLogger(__name__)

MAX_EARLIER_ROWS = 100


@dataclass
class Validator:
    """It keeps the best weights as a model folder of their own. Every rank has one, and calls its methods together."""

    plan: Plan
    model: LanguageModel
    data: TrainingData
    algorithm: Algorithm[Any, Any]
    sample: Sample
    run: Run
    folder: Path
    world: World

    def __post_init__(self) -> None:
        self.state = self.run.position
        self._can_generate = self.world.is_main and not self.plan.shard  # One rank cannot run a sharded model alone.
        self._earlier_rows = self.sample.earlier[:MAX_EARLIER_ROWS] if self.model.backbone.config.task == "text" else []
        # After a crash, this may be from a step past the checkpoint. It is a model with its own metrics all the same.
        saved = read_run(self.folder / BEST) if self.world.is_main else None
        best = (saved.best or Validation(saved.position.step, saved.after or {})) if saved else None
        self.best = self.world.broadcast(best)

    def evaluate(self) -> Evaluation:
        self.model.backbone.eval()
        evaluation = self.algorithm.evaluate(self.state.micro_batch_size(self.plan.batch_size))
        evaluation = evaluation._replace(metrics=self.world.broadcast(evaluation.metrics))
        if not all(map(math.isfinite, evaluation.metrics.values())):
            raise Diverged(self.state.step)
        return evaluation

    def validate(self, is_last: bool) -> dict[str, float]:
        """Evaluate the model, show the result with a sample of its output, and return the metrics."""
        evaluation = self.evaluate()
        metrics = evaluation.metrics
        if metrics:
            log.info(f"Step {self.state.step}, validation: {format_metrics(metrics)}")
        self._check_for_divergence(metrics)
        if self._can_generate:
            text = " ".join(evaluation.sample().split())
            append_to_log(self.folder / SAMPLES, {"step": self.state.step, "text": text})
            log.info(f"  {text}")
        self.state.validations += 1
        self.record(evaluation, is_last)
        return metrics

    def record_start(self) -> None:
        """Evaluate the starting weights, with which the verdict compares the saved ones."""
        started = time.perf_counter()
        evaluation = self.evaluate()
        evidence = record_scores(evaluation.score)
        if self._can_generate and self.run.tunes_chat_model and self.model.backbone.config.task == "text":
            watched, rated = self._replies(evaluation)
            evidence |= watched | starting_replies(rated)
        if self._can_generate and self._earlier_rows:
            evidence["earlier"] = recall(self.model, self._earlier_rows)
        self.run.before = evaluation.metrics
        self.run.baselines = baselines(evaluation.score, evidence)
        self.run.validation_seconds = self.world.broadcast(time.perf_counter() - started)
        if self.world.is_main:
            self.run.write(self.folder)
        self._keep_if_best(Validation(0, evaluation.metrics, evidence), is_last=False)

    def record(self, evaluation: Evaluation, is_last: bool = False) -> None:
        """Gather the evidence about the current weights, and keep them if they are the best so far."""
        evidence = record_scores(evaluation.score)
        if self._can_generate and (is_last or self.plan.keep == "best"):  # These weights may be the saved ones.
            if "general_replies" in (start := self.run.baselines.get("start", {})):
                watched, rated = self._replies(evaluation)
                evidence |= watched | worst_replies(start, rated)
            if isinstance(self.data, ChatData) and self.data.has_rows_by_heart and self.sample.new:
                evidence["taught"] = recall(self.model, [row for row in self.sample.new if row.rewords is None])
            if self._earlier_rows:
                evidence["earlier"] = recall(self.model, self._earlier_rows)
        validation = Validation(self.state.step, evaluation.metrics, evidence)
        if is_last:
            self.run.after, self.run.last = evaluation.metrics, validation
        self._keep_if_best(validation, is_last)

    def has_learned(self) -> bool:
        """Return whether the model gives back all of its rows, and with replay every answer that it gave before."""
        self.model.backbone.eval()
        before = self.run.baselines.get("start", {}).get("earlier")
        is_learned = self.world.is_main and bool(self.sample.new) and not recall(self.model, self.sample.new)["missed"]
        if is_learned and before and self.run.settings["replay"]:
            is_learned = set(before["missed"]).issuperset(recall(self.model, self._earlier_rows)["missed"])
        return self.world.broadcast(is_learned)

    def save_model(self) -> None:
        """Save the weights that the plan keeps, and complete the run's record with its verdict."""
        run, state, best, folder = self.run, self.state, self.best, self.folder
        weights = gather_to_main(self.model.backbone.state_dict(), self.world)
        if not self.world.is_main:
            return
        save(self.model, folder, weights)
        saved = state
        if best and best.step == state.step and (folder / BEST).exists():
            with temporary_path(folder / BEST) as discarded:
                (folder / BEST).rename(discarded)
        elif best and best.step != state.step and self.plan.keep == "best":
            for source in (folder / BEST).glob("*.safetensors"):
                with atomic_write(folder / source.name) as temporary:
                    shutil.copyfile(source, temporary)
            run.after, saved = best.metrics, read_training_run(folder / BEST).position
        if state.has_cooled_down:
            run.ended_early = "learned" if state.has_learned else "patience"
        elif self.plan.epochs_are_capped and state.step == self.plan.length.steps:
            run.ended_early = "data"
        run.status, run.best, run.saved_step = "finished", best, saved.step
        run.peak_memory = peak_memory(self.model.runtime.device)
        run.lineage = run.lineage_after(saved.step, saved.tokens)
        judged = verdict(run, folder)
        run.verdict = {"outcome": judged.outcome, **judged.figures}
        run.write(folder)

    def _replies(self, evaluation: Evaluation) -> tuple[Evidence, list[RatedReply]]:
        watched, rated = watched_replies(self.model, self.data.watched)
        return watched, evaluation.replies() or rated

    def _keep_if_best(self, validation: Validation, is_last: bool) -> None:
        """Also count the validations since the last improvement."""
        if not validation.metrics:
            return
        state = self.state
        if state.best_cost is None or validation.cost < state.best_cost:
            state.best_cost = validation.cost
            state.validations_since_best = 0
        else:
            state.validations_since_best += 1
        if self.best is None or validation.cost <= self.best.cost:
            self.best = validation
            if not is_last:  # The last weights are saved anyway.
                self._save_best(validation)

    def _save_best(self, validation: Validation) -> None:
        weights = gather_to_main(self.model.backbone.state_dict(), self.world)
        if not self.world.is_main:
            return
        record = replace(self.run, status="best", after=validation.metrics, best=validation)
        record.lineage = record.lineage_after(self.state.step, self.state.tokens)
        target = self.folder / BEST
        is_first = read_run(target) is None
        remove(staging_folder(target))
        with atomic_write(target if is_first else staging_folder(target)) as temporary:
            save(self.model, temporary, weights)
            record.write(temporary)
        if not is_first:
            commit_replacement(target)

    def _check_for_divergence(self, metrics: dict[str, float]) -> None:
        """Overfitting raises only the validation loss. If the training loss is far above its start too, stop."""
        first, recent = self.state.first_loss, self.state.recent_loss
        if first is None or recent is None:
            return
        limit = 1.5 * max(first, (self.run.before or {}).get("val_loss", 0)) + 0.5
        if recent > limit and metrics.get("val_loss", math.inf) > limit:
            raise Diverged(self.state.step, f"the training loss rose from {first:,.2f} to {recent:,.2f}")
