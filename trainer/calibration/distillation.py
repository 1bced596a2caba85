"""Distill the float model into the scales of its rounded blocks. Every weight keeps its level, so the size stays."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ...device.choice import HOST
from ...device.distributed.world import SINGLE_PROCESS
from ...device.runtime import Runtime
from ...device.training import training_on
from ...formats.blocks import Blocks
from ...formats.run import DataSize, TrainerState
from ...formats.saved_model import SavedModel
from ...model.batching.shared_prefix import LabeledCompletion, PrefixGroup, collate_groups
from ...model.forward import forward_in_batches
from ...model.language_model import LanguageModel
from ...model.loading import load_frozen
from ...model.quantized.frozen import frozen_layer
from ..algorithm import Algorithm, Evaluation, Loss, MicroBatch, Step, StepData
from ..loop import Loop
from ..optimizer import Optimizer, OptimizerConfig
from ..planning.memory import MicroBatching
from ..planning.plan import Plan, tokens_per_step
from ..planning.schedule import RunLength, learning_rate_factor
from ..run.progress import ProgressDisplay
from ..top_k import divergences, likeliest
from .text import Sequences, num_tokens

log = logging.getLogger(__name__)

TOP_K = 100
# A scale is trained as a factor on its first value. The rate falls with the width, as more scales add up their noise.
MAX_LEARNING_RATE = 0.002
LEARNING_RATE_TIMES_WIDTH = 0.17
MAX_EPOCHS = 3
MIN_STEP_TOKENS = 512
HELD_OUT_SHARE = 0.05

T = TypeVar("T")
Example = tuple[LabeledCompletion, Tensor]  # A sequence, and the teacher's likeliest tokens in it.


def split(text: list[T]) -> tuple[list[T], list[T]]:
    """Return what is rounded with and trained on, and what is held out from both."""
    count = math.ceil(HELD_OUT_SHARE * len(text))
    return text[count:], text[:count]


def with_targets(teacher: LanguageModel, text: Sequences) -> list[Example]:
    targets = forward_in_batches(teacher, [PrefixGroup([], [each]) for each in text], partial(likeliest, k=TOP_K))
    return list(zip(text, targets.split([each.num_labels for each in text]), strict=True))


class ScaledLinear(nn.Module):
    def __init__(self, blocks: Blocks, bias: Tensor | None, runtime: Runtime) -> None:
        super().__init__()
        self.blocks = blocks.to(runtime.device)
        self.bias = None if bias is None else bias.to(runtime.device, torch.float32)
        self.growth: Tensor = torch.zeros_like(self.blocks.scales, dtype=torch.float32)  # It is trained once loaded.

    @property
    def scales(self) -> Tensor:
        return self.blocks.scales * (1 + self.growth)

    @property
    def weight(self) -> Tensor:
        return (self.blocks.levels() * self.scales).flatten(1)

    def forward(self, x: Tensor) -> Tensor:
        """The matrix is made again in the backward pass, so only one is in memory at a time."""
        output: Tensor = checkpoint(lambda x: F.linear(x, self.weight, self.bias), x, use_reentrant=False)
        return output


@dataclass(frozen=True)
class TopKBatch(MicroBatch):
    targets: Tensor  # [labels, 2, TOP_K]


class ScaleDistillation(Algorithm[Example, TopKBatch]):
    def __init__(self, model: LanguageModel, train: list[Example], held_out: list[Example]) -> None:
        self.model, self.train, self.held_out = model, train, held_out

    def prepare_step(self, step: Step) -> StepData[Example]:
        return StepData([[self.train[index] for index in step.indices]])

    def collate(self, examples: Sequence[Example]) -> TopKBatch:
        return _collate(examples, self.model.runtime)

    def loss(self, batch: TopKBatch) -> Loss:
        return Loss(divergences(self.model, batch.tokens, batch.targets).sum())

    def evaluate(self, batch_size: int) -> Evaluation:
        return Evaluation({"val_loss": mean_divergence(self.model, self.held_out, batch_size)}, sample=lambda: "")


@torch.no_grad()
def mean_divergence(model: LanguageModel, examples: list[Example], batch_size: int) -> float:
    total = 0.0
    for start in range(0, len(examples), batch_size):
        batch = _collate(examples[start : start + batch_size], model.runtime)
        with model.runtime.autocast():
            total += divergences(model, batch.tokens, batch.targets).sum().item()
    return total / sum(len(targets) for _, targets in examples)


def _collate(examples: Sequence[Example], runtime: Runtime) -> TopKBatch:
    sequences, targets = zip(*examples, strict=True)
    tokens = collate_groups([PrefixGroup([], [each]) for each in sequences], runtime)
    return TopKBatch(tokens, tokens.num_labels, runtime.put(torch.cat(targets)))


def distill_scales(saved: SavedModel, examples: list[Example], runtime: Runtime, minutes: float) -> dict[str, Blocks]:
    """Return the blocks whose scales were trained, or none if that did no good on held-out text."""
    model = load_frozen(saved, runtime, None, _student_layer)
    model.backbone.requires_grad_(False)
    modules = model.backbone.decoder.named_modules()
    layers = {f"model.{name}.weight": layer for name, layer in modules if isinstance(layer, ScaledLinear)}
    if not layers:
        return {}
    for layer in layers.values():
        layer.growth = nn.Parameter(layer.growth)
    algorithm = ScaleDistillation(model, *split(examples))
    learning_rate = min(MAX_LEARNING_RATE, LEARNING_RATE_TIMES_WIDTH / saved.config.hidden_size)
    plan, state = _plan([sequence for sequence, _ in algorithm.train], minutes, learning_rate), TrainerState()
    loop = Loop(plan, model, algorithm, Optimizer(model, plan.optimizer), state, SINGLE_PROCESS)

    before = algorithm.evaluate(plan.batch_size).metrics["val_loss"]
    with training_on(runtime.device, None), ProgressDisplay("distill") as display:
        while (progress := plan.length.progress(state.step + 0.5, state.seconds)) < 1:
            metrics = loop.step(learning_rate * learning_rate_factor(progress))
            display.update(state, plan.length.progress(state.step, state.seconds), metrics)
    after = algorithm.evaluate(plan.batch_size).metrics["val_loss"]
    outcome = "" if after < before else ", so the scales stay as they were rounded"
    log.info(f"Distilled the scales for {state.step:,} steps: held-out KL {before:.4f} -> {after:.4f}{outcome}")
    if not after < before:
        return {}
    return {name: layer.blocks.with_scales(layer.scales.detach()).to(HOST) for name, layer in layers.items()}


def _student_layer(saved: SavedModel, runtime: Runtime, storage: str, name: str) -> nn.Module:
    if blocks := saved.blocks.get(f"model.{name}.weight"):
        return ScaledLinear(blocks, saved.weights.get(f"model.{name}.bias"), runtime)
    return frozen_layer(saved, runtime, storage, name)


def _plan(text: Sequences, minutes: float, learning_rate: float) -> Plan:
    tokens, longest = num_tokens(text), max(len(each.input_ids) for each in text)
    batch_size = math.ceil(max(MIN_STEP_TOKENS, tokens_per_step(tokens)) * len(text) / tokens)
    length = RunLength(len(text), batch_size, MAX_EPOCHS, None, minutes)
    return Plan(
        length=length,
        expected_steps=length.steps or 0,
        data=DataSize(len(text), longest, tokens, "", longest),
        batch_size=batch_size,
        batching=MicroBatching(batch_size, gradient_checkpointing=False),
        estimated_memory=0,
        optimizer=OptimizerConfig("adamw", learning_rate, weight_decay=0),
    )
