"""What an algorithm gives the loop. The loop does everything else."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from torch import Tensor

from ..model.config import Task
from ..model.folder import LanguageModel
from ..model.lineage import Lineage
from ..model.tokenizer import Tokenizer
from .settings import TrainSettings


class Counted(Protocol):
    @property
    def count(self) -> int:
        """How many terms this batch's loss sums."""

    @property
    def tokens(self) -> int:
        """How many of its positions are not padding."""


B = TypeVar("B", bound=Counted)
S = TypeVar("S", bound=TrainSettings)


@dataclass(frozen=True)
class DataSize:
    rows: int
    row_length: int
    tokens: int
    fingerprint: str


class Algorithm(Protocol[B]):
    tokenizer: Tokenizer
    data: DataSize

    def batch(self, model: LanguageModel, rows: Sequence[int]) -> B:
        """One micro-batch, made from these rows of the data."""

    def loss(self, model: LanguageModel, batch: B) -> Tensor:
        """A sum, not a mean. The loop divides by the whole step's count, so micro-batches change no gradient."""

    def evaluate(self, model: LanguageModel, batch_size: int) -> dict[str, float]:
        """Measures on held-out data."""

    def sample(self, model: LanguageModel) -> str:
        """A little of the model's own text, for a person to look at."""

    def teaches(self, lineage: Lineage) -> Lineage:
        """What a model can do after this training."""


@dataclass(frozen=True)
class Stage(Generic[S]):
    """A training command."""

    name: str
    settings: type[S]
    prepare: Callable[[S, Tokenizer], Algorithm[Any]]  # Reads the data.
    reads: str | None  # The kind of record, as a key of dataset.records.STAGES; None if it takes several.
    epochs: int  # When no length is given.
    starter_data: Callable[[Path], Path]
    starter_settings: dict[str, Any] = field(default_factory=dict)  # Defaults that suit the starter data.
    made_by: "dict[str, Stage[Any]]" = field(default_factory=dict)  # The stage that makes each default model.
    task: Task = "text"  # Of the model that it trains.
    fewest_rows: int = 1  # In a step, by default.
    rates: tuple[float, float] = (1, 1)  # The default learning rate beside next-token training's: whole, and LoRA.
