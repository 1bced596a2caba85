"""The flags of `kindling eval`, and which task takes which."""

from dataclasses import dataclass, replace

from ...dataset.files import split_weight
from ...dataset.settings import DataSettings
from ...device.errors import UserError
from ...model.sampling import Sampling
from ...model.settings import DeviceSettings, redefault, setting
from ..loading import LookupSettings, ModelSettings

SAMPLING = tuple(field.name for field in Sampling.fields())
DATA = (*(field.name for field in DataSettings.fields()), "limit", "json")
FLAGS = {
    None: (*SAMPLING, "tools", "open_thinking"),
    "bpb": (*DATA, "held_out", "max_seq_len"),
    "choice": DATA,
    "math": (*DATA, *SAMPLING, "tools", "samples", "prm"),
    "toolcall": (*DATA, *SAMPLING, "api_key"),
    "preference": (*DATA, "held_out", "max_seq_len", "reference"),
    "steps": (*DATA, "held_out", "max_seq_len"),
}


@dataclass(frozen=True, kw_only=True)
class EvalSettings(Sampling, DeviceSettings, DataSettings, LookupSettings):
    load_from: tuple[str, ...] = setting(
        ("full_sft",), "one or more models; for toolcall also http://HOST/v1#NAME", alias="weight"
    )
    task: str | None = setting(
        None, "what to measure; with none, replies to a few sample prompts", choices=tuple(filter(None, FLAGS))
    )
    limit: int | None = setting(None, "measure only the first so many records", least=1)
    json: bool = setting(False, "print one JSON object for each model, instead of a table")
    held_out: bool = setting(False, "measure only the part of the data that training holds out by default")
    max_seq_len: int | None = setting(None, "tokens in a row; by default what training would choose", least=2)
    tools: bool | None = setting(None, "offer the calculator; by default if the model was trained with it")
    open_thinking: bool | None = setting(None, "with no task: start each reply with <think>")
    samples: int = setting(1, "math: replies to each problem, for pass@k", least=1, most=1024)
    prm: str | None = setting(None, "math: a process reward model, to pick the best of the samples")
    reference: str | None = setting(None, "preference: the model that DPO started from, to measure margins against")
    api_key: str | None = setting(None, "toolcall: the key for a model at an address")
    seed: int | None = redefault(Sampling, "seed", 0)

    def check_flags(self) -> None:
        specific = {name for names in FLAGS.values() for name in names}
        if idle := sorted(self.given().keys() & specific - set(FLAGS[self.task])):
            where = f"to --task {self.task}" if self.task else "without a --task"
            raise UserError(f"--{idle[0]} does not apply {where}. Leave it out.")
        if any(split_weight(path)[1] for path in self.data_path):
            raise UserError("A weight in --data_path is for training; here all of the data is measured. Leave it out.")
        if self.prm and self.samples == 1:
            raise UserError("--prm picks the best of several replies. Add --samples 8.")

    def source(self, name: str) -> ModelSettings:
        return self.part(ModelSettings, load_from=name)

    def aside(self, name: str) -> ModelSettings:
        """A model that helps to measure, and so takes no adapter meant for the one that is measured."""
        return replace(self.source(name), lora_weight=None, tokenizer=None, inference_rope_scaling=False)

    @property
    def sampling(self) -> Sampling:
        """A single reply is the likeliest one, unless a way of sampling is asked for."""
        greedy = self.samples == 1 and not self.given().keys() & {"temperature", "top_p", "top_k"}
        return self.part(Sampling, temperature=0) if greedy else self.part(Sampling)
