"""The one training loop. A step has one or more updates, and an update accumulates the gradient of micro-batches."""

import logging
import math
import time
import traceback
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from ..base.wording import plural
from ..dataset.order import shuffled
from ..device.distributed.world import World
from ..device.kernels.accumulation import accumulating_in_place
from ..device.kernels.x86.products import multiplying_in_integers, rounding_forward, suits_integers
from ..device.memory import is_out_of_memory, release_memory, trim_cache
from ..device.proof.fast_path import ledger, without_culprit
from ..device.proof.ledger import Proof
from ..device.proof.trial import describe_error
from ..device.training import training_on
from ..formats.run import TrainerState
from ..model.backbone import ParameterKind
from ..model.language_model import LanguageModel
from .algorithm import Algorithm, MicroBatch, Step, StepFailed
from .compiling import COMPILING, prove_compiling
from .optimizer import Optimizer
from .planning.plan import Plan
from .replay import Replay, ReplayBatch
from .run.checkpoint import Diverged
from .run.monitor import Monitor

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class UpdateResult:
    loss: float
    metrics: dict[str, float]  # The algorithm's own, as means.
    grad_norm: float  # It is not finite if float16 overflowed.
    count: int  # The number of terms in the loss, over all ranks.
    num_tokens: int


@dataclass
class Loop:
    plan: Plan
    model: LanguageModel
    algorithm: Algorithm[Any, Any]
    optimizer: Optimizer
    state: TrainerState
    world: World
    replay: Replay | None = None

    def __post_init__(self) -> None:
        self.use_compile = self.plan.use_compile
        self._has_run_uncompiled = self.state.step == 0  # A new run's first step is never compiled.
        self._compiling_is_proved = self.plan.shard  # A trial would need every rank to take part.

    def run(self, monitor: Monitor) -> None:
        """Train until the plan's limit. Between steps, the monitor validates, logs and saves checkpoints."""
        if self.use_compile:
            for block in self.model.backbone.blocks:
                block.compile()  # The blocks are alike, so one compilation serves them all.
        # Only the passes that compute gradients are worth compiling, and `_try_accumulate` turns it on for them.
        eager = torch.compiler.set_stance("force_eager") if self.use_compile else nullcontext()
        with (
            training_on(self.model.runtime.device, self.plan.max_memory),
            self._arithmetic(),
            eager,
            monitor.watching(),
        ):
            if self.use_compile and self.plan.shard and self.state.step:
                self._idle_with_other_ranks(1)  # Compiled blocks use the fast paths that an uncompiled pass has proved.
                self.optimizer.zero_grad()
            while not monitor.is_finished:
                learning_rate = self.plan.optimizer.learning_rate * monitor.learning_rate_factor()
                metrics = self.step(self.world.broadcast(learning_rate))
                monitor.after_step(metrics)

    def _arithmetic(self) -> AbstractContextManager[None]:
        """Every rank must round alike, or their weights would drift apart. So must a run after it is resumed."""
        runtime, width, is_new = self.model.runtime, self.model.backbone.config.hidden_size, self.state.step == 0
        may_use = is_new or self.state.in_integers
        suits = may_use and suits_integers(runtime.device, runtime.dtype, width, must_be_faster=is_new)
        self.state.in_integers = all(self.world.all_gather(suits))
        if not self.state.in_integers:
            return nullcontext()
        log.info("Large products are faster in integers here, so training uses those.")
        return multiplying_in_integers(runtime.dtype)

    def step(self, learning_rate: float) -> dict[str, float]:
        """Train on the next batch of data, and return the metrics to log."""
        started = time.perf_counter()
        step_data = self.algorithm.prepare_step(self._next_step())
        results = []
        for examples in step_data.updates:
            result = self.compute_gradient(examples)
            if result is None:  # With nothing to learn from, momentum alone should not move the weights.
                continue
            if self.algorithm.should_skip_update(result.metrics):
                self.optimizer.discard_gradients()
                break
            self._update_weights(result, learning_rate)
            results.append(result)

        self.state.step += 1
        self.state.tokens += sum(result.num_tokens for result in results)
        self.state.seconds += time.perf_counter() - started
        trim_cache(self.model.runtime.device)
        return _mean_metrics(results) | {"lr": learning_rate, **step_data.metrics}

    def compute_gradient(self, examples: Sequence[Any]) -> UpdateResult | None:
        """Compute the clipped gradient of the mean loss over every rank's examples. Return None if there are none."""
        batches = self._micro_batches(examples)
        own = [batch for batch in batches if not isinstance(batch, ReplayBatch)]
        own_sizes = (sum(batch.count for batch in own), sum(batch.tokens.num_tokens for batch in own))
        count, num_tokens = map(sum, zip(*self.world.all_gather(own_sizes), strict=True))
        if not count:
            return None

        # A sharded pass waits for every rank, so the ranks must compare their work before any of them starts one.
        num_idle = max(self.world.all_gather(len(batches))) - len(batches) if self.plan.shard else 0

        self.model.backbone.train()
        while (sums := self._try_accumulate(batches, count, len(examples))) is None:
            batches = self._micro_batches(examples)
        if num_idle:
            self._idle_with_other_ranks(num_idle)

        # This is the only time in an update that the host waits for the device.
        grad_norm, *values = torch.stack([self.optimizer.clip_gradients(), *sums.values()]).tolist()
        by_rank = self.world.all_gather(dict(zip(sums, values, strict=True)))
        metrics = {name: sum(own.get(name, 0) for own in by_rank) for name in dict.fromkeys(chain(*by_rank))}
        return UpdateResult(metrics.pop("loss"), metrics, grad_norm, count, num_tokens)

    def accumulate(self, batches: Sequence[MicroBatch], count: float) -> dict[str, Tensor]:
        """Run forward and backward. Return these batches' part of the mean loss, and of each mean metric."""
        sums: dict[str, Tensor] = {}
        with accumulating_in_place(self._weights_to_accumulate(len(batches))):
            for batch in batches:
                for name, value in self._forward_backward(batch, count).items():
                    sums[name] = sums.get(name, 0) + value / count
        return sums

    def _forward_backward(self, batch: MicroBatch, count: float) -> dict[str, Tensor]:
        """Return the loss and the metrics detached. A graph that outlived its pass would fragment a CPU's heap."""
        if self.replay and isinstance(batch, ReplayBatch):
            with torch.compiler.set_stance("force_eager") if self.use_compile else nullcontext():  # Its shapes vary.
                with self.model.runtime.autocast():
                    divergence = self.replay.loss(batch)
                self.optimizer.scaler.scale(self.replay.weight * divergence).backward()
            return {"replay_kl": count * divergence.detach()}
        with rounding_forward(self.algorithm.bears_rounding):
            with self.model.runtime.autocast():
                loss, metrics = self.algorithm.loss(batch)
            self.optimizer.scaler.scale(loss / count).backward()
        return {name: value.detach() for name, value in {"loss": loss, **metrics}.items()}

    def _weights_to_accumulate(self, num_batches: int) -> list[Tensor]:
        """Return the weights whose gradient is added in place. With one micro-batch, only embeddings gain by it."""
        if self.model.runtime.is_accelerator or self.plan.shard:
            return []
        kinds = ("embedding", "matrix") if num_batches > 1 else ("embedding",)
        return [weight for weight, kind in self._weight_kinds.items() if kind in kinds]

    @cached_property
    def _weight_kinds(self) -> dict[Tensor, ParameterKind]:
        backbone = self.model.backbone
        named_weights = backbone.named_parameters()
        return {weight: backbone.parameter_kind(name) for name, weight in named_weights if weight.requires_grad}

    def _update_weights(self, result: UpdateResult, learning_rate: float) -> None:
        """In float16, an overflow skips the update and lowers the loss scale. Otherwise it means divergence."""
        overflowed = not math.isfinite(result.grad_norm)
        if not math.isfinite(result.loss) or (overflowed and self.optimizer.scaler.get_scale() <= 1):
            raise Diverged(self.state.step + 1)
        if overflowed:
            self.optimizer.discard_gradients()
        else:
            self.optimizer.step(learning_rate)

    def _next_step(self) -> Step:
        """Return this rank's share of the next batch. It follows from the seed and the step number alone."""
        sample_ids = self.plan.length.sample_ids(self.state.step)
        indices = shuffled(self.plan.length.rows_per_epoch, self.plan.seed, sample_ids.start, sample_ids.stop)
        own = slice(self.world.rank, None, self.world.size)
        return Step(self.state.step, indices[own], sample_ids[own], self.state.micro_batch_size(self.plan.batch_size))

    def _micro_batches(self, examples: Sequence[Any]) -> list[MicroBatch]:
        size = self.state.micro_batch_size(self.plan.batch_size)
        batches = [self.algorithm.collate(examples[start : start + size]) for start in range(0, len(examples), size)]
        return [*batches, *self.replay.batches(self.state.step, size)] if self.replay else batches

    def _idle_with_other_ranks(self, num_passes: int) -> None:
        """Run passes that add no gradient while other ranks have more to do, since each pass needs every shard."""
        (examples,) = self.algorithm.prepare_step(Step(self.state.step, [0], range(1), 1)).updates
        self.accumulate([self.algorithm.collate(examples)] * num_passes, math.inf)

    def _try_accumulate(self, batches: list[MicroBatch], count: int, num_examples: int) -> dict[str, Tensor] | None:
        """Accumulate the gradient. After a failure that can be worked around, return None to have it tried again."""
        # The first step is not compiled, so that it rounds as a reference model does. Nor is a short last batch.
        compiled = self.use_compile and self.state.step > 0 and num_examples % self.plan.batch_size == 0
        size = min(self.state.micro_batch_size(self.plan.batch_size), num_examples)
        try:
            if compiled and num_examples and not self._compiling_is_proved:
                compiled = self._prove_compiling(batches[0])
            with torch.compiler.set_stance("default") if compiled else nullcontext():
                return self.accumulate(batches, count)
        except RuntimeError as error:
            if is_out_of_memory(error):
                if not self._can_use_less_memory(size):
                    raise
                self._use_less_memory(size)
            elif compiled:
                self._stop_compiling(Proof(COMPILING.name, "the whole model", "raised", describe_error(error)))
            elif self.plan.shard:  # The other ranks would not repeat their passes.
                raise
            else:
                traceback.clear_frames(error.__traceback__)
                return self._accumulate_after(error, batches, count)
        # The failed pass's tensors are freed only now that the exception is gone.
        self.optimizer.zero_grad()
        release_memory(self.model.runtime.device)
        return None

    def _accumulate_after(self, error: RuntimeError, batches: list[MicroBatch], count: int) -> dict[str, Tensor]:
        """Try again without the fast path that raised, if one did."""

        def again() -> dict[str, Tensor]:
            self.optimizer.zero_grad()
            return self.accumulate(batches, count)

        # Recomputed activations do not match if a path was dropped since their forward pass. It is off already.
        return again() if isinstance(error, CheckpointError) else without_culprit(again, error)

    def _prove_compiling(self, batch: MicroBatch) -> bool:
        """Return whether to go on compiling. If the user asked for it, being slow is no reason to stop."""
        if not self._has_run_uncompiled:  # Compiled blocks use the fast paths that an uncompiled pass has proved.
            rng_state = self.model.runtime.rng_state()
            with torch.no_grad(), self.model.runtime.autocast():
                self.algorithm.loss(batch)
            self.model.runtime.set_rng_state(rng_state)
        proof = prove_compiling(self.model, lambda: self.algorithm.loss(batch))
        self._compiling_is_proved = True
        if proof.is_fault or (proof.outcome != "passed" and not self.plan.must_compile):
            self._stop_compiling(proof)
        return self.use_compile

    def _stop_compiling(self, proof: Proof) -> None:
        if self.plan.must_compile or self.plan.shard:
            raise StepFailed(f"torch.compile failed: {proof.reason}.\nContinue with --from_resume 1 --use_compile 0.")
        self.use_compile = False
        ledger(self.model.runtime.device).report(proof)

    def _can_use_less_memory(self, micro_batch_size: int) -> bool:
        can_checkpoint = self.plan.may_checkpoint_gradients and not self.state.gradient_checkpointing
        return not self.plan.shard and (micro_batch_size > 1 or can_checkpoint)

    def _use_less_memory(self, micro_batch_size: int) -> None:
        self.state.micro_batch_limit = math.ceil(micro_batch_size / 2)
        change = f"a micro-batch has {plural(self.state.micro_batch_limit, 'row')}"
        if micro_batch_size == 1:
            self.state.gradient_checkpointing = self.model.backbone.gradient_checkpointing = True
            change = "activations are recomputed"
        log.warning(f"Out of memory at step {self.state.step + 1}. It is repeated, and from now on {change}.")


def _mean_metrics(results: list[UpdateResult]) -> dict[str, float]:
    """Average the updates of one step."""
    if not results:
        return {"loss": 0.0}
    metrics = {"loss": fmean(result.loss for result in results)}
    if grad_norms := [result.grad_norm for result in results if math.isfinite(result.grad_norm)]:
        metrics["grad_norm"] = fmean(grad_norms)
    count = sum(result.count for result in results)
    for name in results[0].metrics:
        metrics[name] = sum(result.metrics[name] * result.count for result in results) / count
    return metrics
