"""What an algorithm gives the training loop: each step's examples, a loss, and an evaluation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from ..base.errors import UserError
from ..device.distributed.world import World
from ..eval.evidence import RatedReply
from ..eval.statistics import Score
from ..formats.config import Task
from ..model.batching.batch import DeviceBatch
from ..model.inference.sampling import Sampling
from ..model.inference.scheduler import generate
from ..model.language_model import LanguageModel
from .data import DataSource, TrainingData
from .optimizer import ValueHead
from .settings import OptimizationSettings, TrainSettings

SAMPLE_TOKENS = 48


@dataclass(frozen=True)
class Step:
    """This rank's share of the data in one training step."""

    number: int  # Counted from 0.
    indices: list[int]  # Into the training data.
    sample_ids: range  # Their positions in the run's order of data, whatever the batch size and the world size.
    micro_batch_size: int


E = TypeVar("E")  # An example: whatever an algorithm needs to know about one item of a micro-batch.


@dataclass(frozen=True)
class StepData(Generic[E]):
    """The examples of each optimizer update in a step. Only reinforcement learning has more than one update."""

    updates: Sequence[Sequence[E]]
    metrics: Mapping[str, float] = field(default_factory=dict)  # These are logged with the step.


@dataclass(frozen=True)
class MicroBatch:
    """The input of one forward pass, on the device. An algorithm whose loss needs more adds fields in a subclass."""

    tokens: DeviceBatch
    count: int  # The number of terms in its loss, such as labeled tokens or pairs.


class Loss(NamedTuple):
    """Sums over a micro-batch. The loop divides each by the whole update's count."""

    total: Tensor
    metrics: Mapping[str, Tensor] = {}


class Evaluation(NamedTuple):
    metrics: dict[str, float]  # Empty if no data is held out.
    sample: Callable[[], str]  # It returns some of the model's output, for a person to read.
    score: Score | None = None  # The metric that measures the job itself, by record. The verdict rests on it.
    replies: Callable[[], list[RatedReply]] = list  # It returns the held-out replies, if the score needed them.


class StepFailed(UserError):
    """A step could not be taken. Every rank raises it before any weight changes, so a checkpoint can be saved."""


class ReferenceLost(UserError):
    """The reference model's folder has changed or gone since the run began."""


B = TypeVar("B", bound=MicroBatch)


class Algorithm(ABC, Generic[E, B]):
    """The loop calls `prepare_step` once per step, and then `collate` and `loss` for each micro-batch."""

    value_head: ValueHead | None = None
    # Whether its forward pass may have 8 bits. The difference of two close log-probabilities would be mostly noise.
    bears_rounding = False

    @abstractmethod
    def prepare_step(self, step: Step) -> StepData[E]:
        """Return the examples to train on, with all that is computed for them without gradients."""

    @abstractmethod
    def collate(self, examples: Sequence[E]) -> B:
        """Put some examples into one micro-batch on the device."""

    @abstractmethod
    def loss(self, batch: B) -> Loss:
        """Return a sum, not a mean. The loop divides by the whole update's count, so micro-batches change nothing."""

    @abstractmethod
    def evaluate(self, batch_size: int) -> Evaluation:
        """Measure the model on the held-out data."""

    def should_skip_update(self, metrics: Mapping[str, float]) -> bool:
        """Return whether to discard the gradient that came with these metrics, and the step's remaining updates."""
        return False


S = TypeVar("S", bound=TrainSettings)
D = TypeVar("D", bound=TrainingData)


@dataclass(frozen=True, kw_only=True)
class Stage(Generic[S, D]):
    """A training command: its settings, its data, its algorithm, and the defaults that suit it."""

    name: str
    settings: type[S]
    read_data: Callable[[S, DataSource], D]
    algorithm: Callable[[S, D, LanguageModel, World], Algorithm[Any, Any]]
    record_type: str | None  # What a new tokenizer learns from: a key of dataset.records.STAGES, or None for any.
    task: Task = "text"  # Whether the model predicts tokens or scores.

    epochs: int = 1  # This applies when the user sets no limit.
    # Pretraining is for new text, so it resists memorizing and keeps the best weights. Tuning may be meant to memorize.
    is_pretraining: bool = False
    min_batch_size: int = 1  # The fewest examples per step that the plan chooses.
    # The default learning rate, as a multiple of the one for next-token prediction.
    learning_rate_scale: float = 1
    lora_learning_rate_scale: float = 1

    # A run without --data_path uses generated data. These functions write it into a folder, and return its path.
    starter_data: Callable[[Path], Path]
    starter_validation: Callable[[Path], Path] | None = None  # By default a part of the starter data is held out.
    starter_settings: Mapping[str, Any] = field(default_factory=dict)

    variants: Mapping[str, "Stage[S, Any]"] = field(default_factory=dict)  # By the flag that chooses each.

    def variant(self, asked: S) -> "Stage[S, Any]":
        """Return the stage to run. A flag may choose other data and another algorithm for the same command."""
        return next((stage for flag, stage in self.variants.items() if asked.flat()[flag]), self)

    def optimization(self, asked: S) -> OptimizationSettings:
        """Return the flags of optimization. A run on the starter data that has no limit gets `starter_settings`."""
        given = asked.optimization
        if asked.data.data_path or asked.flat().get("environment") or given.has_limit:
            return given
        return replace(given, **{key: value for key, value in self.starter_settings.items() if not getattr(given, key)})


def sample_reply(model: LanguageModel, prompt: list[int]) -> str:
    """Return the prompt's last turn, followed by what the model says next."""
    (completion,) = generate(model, [prompt], Sampling(max_new_tokens=SAMPLE_TOKENS, seed=0))
    return f"{prompt_ending(model, prompt)} ▸{completion.text}"


def prompt_ending(model: LanguageModel, prompt: list[int]) -> str:
    """Return the end of the prompt's last turn, as text."""
    turn_ends = [index for index, token in enumerate(prompt) if token in model.tokenizer.stop_ids]
    start = turn_ends[-2] if len(turn_ends) > 1 else 0
    return model.tokenizer.decode(prompt[start:])[-120:]
