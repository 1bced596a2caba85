"""Validate during training, keep the best weights, and notice when training has stopped helping or has diverged."""

import logging
import math
import time
from typing import Any

from ...device.distributed.world import World
from ...model.language_model import LanguageModel
from ..algorithm import Algorithm, Evaluation
from ..data import TrainingData
from ..planning.plan import Plan
from ..run.best import Validation, read_best, save_best
from ..run.checkpoint import Diverged, TrainerState
from ..run.folder import RunLog
from ..run.record import Run
from .evidence import describe_held_out, gather_evidence
from .progress import format_metrics

log = logging.getLogger(__name__)


class Validator:
    """Every rank has one, and must call its methods together."""

    def __init__(
        self,
        plan: Plan,
        model: LanguageModel,
        data: TrainingData,
        algorithm: Algorithm[Any, Any],
        state: TrainerState,
        run_log: RunLog,
        run: Run,
        world: World,
    ) -> None:
        self.plan = plan
        self.model = model
        self.data = data
        self.algorithm = algorithm
        self.state = state
        self.run_log = run_log
        self.run = run
        self.world = world
        # After a crash, this may be from a step past the checkpoint. It is a model with its own metrics all the same.
        self.best = world.broadcast(read_best(run_log.path) if world.is_main else None)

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
            self.run_log.log_sample(self.state.step, text)
            log.info(f"  {text}")
        self.state.validations += 1
        self.record(evaluation, is_last)
        return metrics

    def record_start(self) -> None:
        """Evaluate the starting weights, with which the verdict compares the saved ones."""
        started = time.perf_counter()
        evaluation = self.evaluate()
        self.run["before"] = evaluation.metrics
        start = gather_evidence(self.model, self.data, evaluation.score, self._shows_replies, with_recall=False)
        self.run["evidence"] = describe_held_out(evaluation.score) | {"start": start}
        self.run["validation_seconds"] = self.world.broadcast(time.perf_counter() - started)
        self.run_log.write(self.run)
        self._keep_if_best(Validation(0, evaluation.metrics, start), save=True)

    def record(self, evaluation: Evaluation, is_last: bool = False) -> None:
        """Gather the evidence about the current weights, and keep them if they are the best so far."""
        may_be_saved = is_last or self.plan.keep == "best"
        with_replies = may_be_saved and "general_replies" in self.run.get("evidence", {}).get("start", {})
        evidence = gather_evidence(
            self.model,
            self.data,
            evaluation.score,
            with_replies and self._can_generate,
            may_be_saved and self._can_generate,
        )
        validation = Validation(self.state.step, evaluation.metrics, evidence)
        if is_last:
            self.run |= {"after": evaluation.metrics, "last": validation._asdict()}
        self._keep_if_best(validation, save=not is_last)  # The last weights are saved anyway.

    @property
    def _can_generate(self) -> bool:
        return self.world.is_main and not self.plan.shard  # One rank cannot run a sharded model by itself.

    @property
    def _shows_replies(self) -> bool:
        return self._can_generate and self.run["tunes_chat_model"] and self.model.backbone.config.task == "text"

    def _keep_if_best(self, validation: Validation, save: bool) -> None:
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
            if save:
                save_best(self.run_log.path, self.model, state, self.run, validation, self.world)

    def _check_for_divergence(self, metrics: dict[str, float]) -> None:
        """Overfitting raises only the validation loss. If the training loss is far above its start too, stop."""
        first, recent = self.state.first_loss, self.state.recent_loss
        if first is None or recent is None:
            return
        limit = 1.5 * max(first, self.run["before"].get("val_loss", 0)) + 0.5
        if recent > limit and metrics.get("val_loss", math.inf) > limit:
            raise Diverged(self.state.step, f"the training loss rose from {first:,.2f} to {recent:,.2f}")
