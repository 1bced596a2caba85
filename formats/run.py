"""The record of a run. Only this file reads, checks and writes run.json, whose keys are the fields of `Run`."""

from dataclasses import MISSING, asdict, dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import Any, Self, TypedDict, get_type_hints, is_typeddict

from ..base.errors import UserError
from ..base.files import RUN_FILE, read_json, write_json
from ..base.settings import plain_type
from .lineage import LATER_FIELDS, Lineage
from .replacement import finish_replacement

FORMAT_VERSION = 1
STORED_NAMES = {"micro_batch_limit": "pass_rows", "gradient_checkpointing": "recompute", "baselines": "evidence"}


@dataclass(frozen=True)
class DataSize:
    """A row is one item of a batch: a packed sequence, a pair, a solution or a prompt."""

    rows: int = 0
    row_length: int = 0
    tokens: int = 0
    fingerprint: str = ""  # It covers all that the gradients depend on, so a reference or teacher model too.
    largest_row: int = 0  # In tokens. A row with several completions can exceed the sequence length.

    def depending_on(self, model_fingerprint: str) -> Self:
        """Add another model to the fingerprint, so that a run cannot be resumed after that model has changed."""
        return replace(self, fingerprint=f"{self.fingerprint} from {model_fingerprint}")


@dataclass(frozen=True)
class HeldOutSize:
    count: int = 0
    unit: str = ""  # What is counted, such as "pair".
    rows: int = 0  # In the same rows as `DataSize`.


@dataclass
class TrainerState:
    """How far a run has come. The order of the data follows from the step, so no loader has a state."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0  # The time spent in steps, including compiling.
    clock: float = 0.0  # The time that --minutes limits, which includes validation and saving.
    micro_batch_limit: int | None = None  # It is set if the planned batch size does not fit in memory.
    gradient_checkpointing: bool = False
    first_loss: float | None = None
    recent_loss: float | None = None  # A moving average of the training loss.
    best_cost: float | None = None  # The lowest `Validation.cost` so far.
    validations: int = 0  # Those after the start, among which the best weights were chosen.
    validations_since_best: int = 0
    cooldown: list[int] | None = None  # If the run ends early, the steps between which the rate falls to 0.
    has_learned: bool = False  # Whether it ends early because the model gives back all of its rows.
    in_integers: bool = False  # Whether large products are computed in integers, which a timing decided at the start.

    @property
    def has_cooled_down(self) -> bool:
        return self.cooldown is not None and self.step >= self.cooldown[1]

    def micro_batch_size(self, planned: int) -> int:
        return min(planned, self.micro_batch_limit or planned)


class Recall(TypedDict):
    """How well a model knows some rows that it was taught."""

    rows: int
    missed: list[str]  # The questions whose answer it does not give back.
    loss: float


class Example(TypedDict):
    """A held-out prompt, with the replies of the starting weights and of some later ones."""

    prompt: str
    expected: str  # It is empty where a reward or a preference decides.
    before: str
    after: str


class Evidence(TypedDict, total=False):
    """What a verdict rests on, for one set of weights."""

    totals: list[float]  # The score of each group of held-out records.
    general_replies: dict[str, str]  # By question.
    held_out_replies: list[str]  # The start has these. Later weights have them only to count those that changed.
    worst: list[Example]  # The worst reply comes first.
    taught: Recall  # Of the answers to learn by heart.
    earlier: Recall  # Of what earlier stages taught.


class Baselines(TypedDict, total=False):
    """What every set of weights is compared with, on which held-out records."""

    measure: str
    records: int  # A hash of them.
    counts: list[float]  # What each group adds to the score's divisor.
    trivial: dict[str, list[float]]  # The totals of the methods that need no model.
    start: Evidence


@dataclass(frozen=True)
class Validation:
    step: int
    metrics: dict[str, float]
    evidence: Evidence = field(default_factory=lambda: Evidence())

    @property
    def deciding_metric(self) -> str:
        """The metric that decides which weights are best. In reinforcement learning, that is the reward."""
        if "val_loss" not in self.metrics:
            return "reward"
        return "exact_match" if "exact_match" in self.metrics else "val_loss"

    @property
    def cost(self) -> float:
        """The deciding metric as a number of which less is better. Beside exact match, the loss only breaks ties."""
        if self.deciding_metric == "exact_match":
            return 1e-6 * self.metrics["val_loss"] - self.metrics["exact_match"]
        return self.metrics["val_loss"] if self.deciding_metric == "val_loss" else -self.metrics["reward"]


@dataclass
class Run:
    """A field that has its default is not stored. A tokenizer and an export have only the first few."""

    stage: str
    status: str  # "training" or "finished", and in a run's sub-folders "checkpoint" or "best".
    lineage: Lineage
    settings: dict[str, Any] = field(default_factory=dict)  # Every flag, with the automatic choices filled in.
    versions: dict[str, str] = field(default_factory=dict)
    recipe: dict[str, Any] | None = None  # All that the result depends on, if a recipe started the run.

    data: DataSize = DataSize()
    held_out: HeldOutSize = HeldOutSize()
    tokenizer: str | None = None  # Its fingerprint.
    rows_per_step: int = 0
    device: dict[str, str] = field(default_factory=dict)
    ranks: int = 0
    tunes_chat_model: bool | None = None
    estimated_memory: int = 0
    setup_seconds: float = 0.0
    wandb_id: str | None = None

    before: dict[str, float] | None = None  # The validation metrics at step 0. They are empty if nothing is held out.
    baselines: Baselines = field(default_factory=lambda: Baselines())
    validation_seconds: float = 0.0
    position: TrainerState = field(default_factory=TrainerState)  # It is stored only beside weights.
    scaler: dict[str, Any] | None = None  # A checkpoint has the state of float16's loss scaler.

    after: dict[str, float] | None = None  # The validation metrics of the saved weights.
    best: Validation | None = None
    last: Validation | None = None
    saved_step: int | None = None
    ended_early: str | None = None  # The reason: "patience", "data" or "learned".
    peak_memory: int | None = None
    verdict: dict[str, Any] | None = None

    @property
    def epochs(self) -> float:
        return self.position.step * self.rows_per_step / self.data.rows

    @property
    def saved(self) -> Validation:
        """The validation of the weights that a finished run saved."""
        kept = self.best if self.last and self.last.step != self.saved_step else self.last
        return kept or Validation(self.saved_step or 0, self.after or {})

    def lineage_after(self, steps: int, tokens: int) -> Lineage:
        """Return the lineage of the weights that the run had after this many steps and tokens."""
        names = [path if path.startswith("hf://") else Path(path).name for path in self.settings["data_path"]]
        stage = {"stage": self.stage, "data": names or ["Kindling's generated starter data"], "steps": steps}
        return replace(
            self.lineage,
            stages=[*self.lineage.stages, stage | {"tokens": tokens, "before": self.before, "after": self.after}],
        )

    def write(self, folder: Path) -> None:
        values, blank = (asdict(run, dict_factory=_with_stored_names) for run in (self, Run("", "", self.lineage)))
        always = {"lineage"} | ({"ended_early", "peak_memory"} if self.saved_step is not None else set())
        stored = {name: value for name, value in values.items() if value != blank[name] or name in always}
        if self.status == "training":
            stored.pop("position", None)
        elif self.rows_per_step:
            stored["position"] = values["position"]
        later = {name: stored["lineage"].pop(name) for name in LATER_FIELDS}
        write_json(folder / RUN_FILE, {"format_version": FORMAT_VERSION} | stored | later)


def read_run(folder: Path) -> Run | None:
    """Return the folder's run.json, or None for a folder that Kindling did not write."""
    finish_replacement(folder)
    stored = read_json(folder / RUN_FILE) if (folder / RUN_FILE).is_file() else {}
    if not isinstance(stored.get("format_version"), int):
        return None
    check_format(stored["format_version"], folder)
    if isinstance(lineage := stored.get("lineage"), dict):
        lineage |= {name: stored.get(name) for name in LATER_FIELDS}
        for key in {"starter", "chats"} - {name for name, value in lineage.items() if value is not None}:
            raise damaged(folder, f"it has no {key}")
    run: Run = _from_json(Run, stored, folder)
    if not all(isinstance(label, str) and label.strip() for label in run.lineage.labels):
        raise damaged(folder, "its labels are not a list of texts")
    return run


def read_training_run(folder: Path) -> Run:
    """Return the record of a training run, or of one of its checkpoints."""
    run = read_run(folder)
    if run is None or not run.settings:
        raise UserError(f"{folder / RUN_FILE} is missing, or is not a training run's. Restore it, or name another run.")
    return run


def damaged(folder: Path, fault: str) -> UserError:
    return UserError(f"{folder / RUN_FILE} is damaged: {fault}. Restore it from a copy, or remove it.")


def check_format(version: int, path: Path) -> None:
    """Raise `UserError` if a newer release of Kindling wrote the file."""
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} is in format {version}, but this Kindling reads up to {FORMAT_VERSION}. Upgrade Kindling."
        )


def _with_stored_names(items: list[tuple[str, Any]]) -> dict[str, Any]:
    return {STORED_NAMES.get(name, name): value for name, value in items}


def _from_json(kind: type, stored: dict[str, Any], folder: Path) -> Any:
    """Build a dataclass, and check each value's type. What an earlier version did not store keeps its default."""
    values = {}
    for each, hint in zip(fields(kind), map(plain_type, get_type_hints(kind).values()), strict=True):
        key = STORED_NAMES.get(each.name, each.name)
        value: Any = stored.get(key)
        expected: Any = dict if is_dataclass(hint) or is_typeddict(hint) else (int, float) if hint is float else hint
        if isinstance(value, expected):
            values[each.name] = _from_json(hint, value, folder) if is_dataclass(hint) else value
        elif value is not None:
            raise damaged(folder, f"its {key} has the wrong type")
        elif each.default is each.default_factory is MISSING:
            raise damaged(folder, f"it has no {key}")
    return kind(**values)
