"""The flags of `kindling eval`, and the tasks that each applies to."""

from dataclasses import dataclass, replace

from ....base.errors import UserError
from ....base.settings import Settings, setting
from ....dataset.files.paths import split_weight
from ....dataset.settings import DataSettings
from ....device.settings import DeviceSettings
from ....formats.config import Task
from ....model.inference.sampling import Sampling
from ....model.language_model import LanguageModel
from ...loading import DocumentSettings, LookupSettings, SourceSettings

SAMPLING_FLAGS = tuple(Sampling.flags())
DATA_FLAGS = (*DataSettings.flags(), "limit", "json")
SEARCH_FLAGS = tuple(DocumentSettings.flags())
MATCH_FLAGS = (*DATA_FLAGS, *SAMPLING_FLAGS, *SEARCH_FLAGS, "held_out", "api_key", "output", "overwrite")
TASK_FLAGS = {
    None: (*SAMPLING_FLAGS, *SEARCH_FLAGS, "system", "tools", "open_thinking"),
    "bpb": (*DATA_FLAGS, "held_out", "max_seq_len"),
    "choice": tuple(name for name in DATA_FLAGS if name != "system"),
    "match": MATCH_FLAGS,
    "qa": MATCH_FLAGS,
    "math": (*DATA_FLAGS, *SAMPLING_FLAGS, "tools", "samples", "prm"),
    "toolcall": (*DATA_FLAGS, *SAMPLING_FLAGS, "api_key"),
    "preference": (*DATA_FLAGS, "held_out", "max_seq_len", "reference"),
    "steps": (*DATA_FLAGS, "held_out", "max_seq_len"),
}

REMOTE_TASKS = ("match", "qa", "toolcall")


@dataclass(frozen=True, kw_only=True)
class EvalSettings(Settings):
    TITLE = "Tasks"
    ALIASES = {"load_from": "weight"}

    load_from: tuple[str, ...] = setting(
        ("full_sft",), "one or more models to evaluate; --task match, qa and toolcall also take http://HOST/v1#NAME"
    )
    task: str | None = setting(
        None,
        "what to evaluate; without it, show replies to a few sample prompts",
        choices=tuple(filter(None, TASK_FLAGS)),
    )
    limit: int | None = setting(
        None, "evaluate only N records: a random sample for match and qa, else the first", least=1
    )
    json: bool = setting(False, "print one JSON object for each model, instead of a table")
    output: str | None = setting(None, "match, qa: a .csv or .jsonl file, for each reply beside the expected one")
    overwrite: bool = setting(False, "match, qa: replace the --output file if it exists")
    held_out: bool = setting(False, "evaluate only the part of the data that the model's run held out")
    max_seq_len: int | None = setting(
        None, "the sequence length in tokens; by default the one that training would choose", least=2
    )
    tools: bool | None = setting(None, "offer the calculator; on by default if the model was trained with it")
    open_thinking: bool | None = setting(None, "without --task: start each reply with <think>")
    samples: int = setting(1, "math: the number of replies to sample for each problem, for pass@k", least=1, most=1024)
    prm: str | None = setting(None, "math: a process reward model, to pick the best of the samples")
    reference: str | None = setting(None, "preference: DPO's reference model, to rank by the implicit reward")
    api_key: str | None = setting(None, "match, qa and toolcall: the API key for a model at a URL")
    data: DataSettings = DataSettings()
    lookup: LookupSettings = LookupSettings()
    search: DocumentSettings = DocumentSettings()
    sampling: Sampling = Sampling(seed=0)
    hardware: DeviceSettings = DeviceSettings()

    def check_flags(self) -> None:
        """Raise `UserError` for a flag that the chosen task would ignore."""
        task_specific = {name for names in TASK_FLAGS.values() for name in names}
        inapplicable = task_specific - set(TASK_FLAGS[self.task])
        if ignored := sorted(self.given().keys() & inapplicable):
            where = f"to --task {self.task}" if self.task else "without a --task"
            raise UserError(f"--{ignored[0]} does not apply {where}. Leave it out.")
        if any(split_weight(path)[1] for path in self.data.data_path):
            raise UserError("A weight in --data_path is for training; evaluation uses all of the data. Leave it out.")
        if self.overwrite and self.output is None:
            raise UserError("--overwrite applies to the file that --output names. Give one, or leave it out.")
        if self.prm and self.samples == 1:
            raise UserError("--prm picks the best of several replies. Add --samples 8.")

    def source(self, name: str) -> SourceSettings:
        """Return where to find a model to evaluate."""
        return self.convert(SourceSettings, load_from=name)

    def load(self, name: str, task: Task = "text") -> LanguageModel:
        return self.source(name).load(self.hardware.runtime(), task)

    def load_helper(self, name: str, task: Task = "text") -> LanguageModel:
        """Load a PRM or reference model, which gets none of the evaluated model's options."""
        return SourceSettings(load_from=name, save_dir=self.lookup.save_dir).load(self.hardware.runtime(), task)

    @property
    def task_sampling(self) -> Sampling:
        """How a task samples. A single sample is decoded greedily, unless a sampling flag is given."""
        greedy = self.samples == 1 and not self.given().keys() & {"temperature", "top_p", "top_k"}
        return replace(self.sampling, temperature=0) if greedy else self.sampling
