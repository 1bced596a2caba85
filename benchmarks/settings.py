"""The flags of `kindling bench`, and the benchmarks that each applies to."""

from dataclasses import dataclass

from ..app.inference_settings import EMBEDDING_MODEL
from ..base.errors import UserError
from ..base.settings import Settings, setting
from ..dataset.settings import DataSettings
from ..device.settings import DeviceSettings
from ..formats.lookup import PUBLIC_MODEL
from ..trainer.planning.presets import PRESETS

SPEED_BENCHMARKS = ("flops", "sft", "lora", "labels", "dpo", "grpo", "decode", "int8", "int4", "moe")
DEVICE_FLAGS = tuple(DeviceSettings.flags())
DATA_FLAGS = tuple(DataSettings.flags())
SPEED_FLAGS = (*DEVICE_FLAGS, "load_from", "chats_path", "labels_path", "pairs_path", "prompts_path", "rounds", "plot")
RACE_FLAGS = ("minutes", "preset", "own_size", "peer", "peer_batch_size", "peer_learning_rate")
BENCHMARK_FLAGS = {
    **dict.fromkeys(("speed", *SPEED_BENCHMARKS), SPEED_FLAGS),
    "kernels": DEVICE_FLAGS,
    "pretrain": (*DEVICE_FLAGS, *DATA_FLAGS, *RACE_FLAGS),
    "serve": (*DEVICE_FLAGS, "load_from", "requests"),
    "turns": (*DEVICE_FLAGS, "load_from"),
    "structured": (*DEVICE_FLAGS, "load_from", "replies"),
    "data": (*DATA_FLAGS, "megabytes"),
    "documents": (*DEVICE_FLAGS, "data_path", "megabytes", "save_documents", "embedding_model"),
}


@dataclass(frozen=True, kw_only=True)
class BenchSettings(Settings):
    benchmark: str = setting(
        "speed", "what to measure; speed runs the ten that follow it", choices=tuple(BENCHMARK_FLAGS), positional=True
    )
    json: bool = setting(False, "print JSON instead of a table")
    plot: str | None = setting(None, "also draw the speedups, in a new .svg or .png file")
    load_from: str = setting(PUBLIC_MODEL, "the chat model to fine-tune, decode with or serve")
    rounds: int = setting(6, "the number of timed rounds for each implementation", least=1, most=100)
    chats_path: str | None = setting(None, "sft and lora: a file of conversations; by default they are generated")
    labels_path: str | None = setting(None, "labels: a table of texts and labels; by default they are generated")
    pairs_path: str | None = setting(None, "dpo: a file of preference pairs; by default they are generated")
    prompts_path: str | None = setting(None, "grpo: a file of prompts; by default they are generated")
    minutes: float = setting(8.0, "pretrain: the time for each run of a baseline; its sweep has five or more", above=0)
    preset: str = setting("5m", "pretrain: the size of every model", choices=tuple(PRESETS))
    own_size: bool = setting(False, "pretrain: give each trainer its own best size and precision, instead of --preset")
    peer: str = setting(
        "both", "pretrain: the baseline to race; plain is MiniMind's recipe", choices=("both", "plain", "packed")
    )
    peer_batch_size: int = setting(
        2, "pretrain: the baselines' batch size; unless it is given, it is swept from the default", least=1
    )
    peer_learning_rate: float = setting(7e-4, "pretrain: their learning rate, which is swept in the same way", above=0)
    requests: int = setting(1000, "serve: the number of short requests over which memory is tracked", least=10)
    replies: int = setting(200, "structured: the number of replies, which share ten schemas", least=10)
    megabytes: float = setting(
        1000.0,
        "data: the size of the largest text file; the conversation files are a tenth as large. "
        "documents: the size of all their text, by default 50",
        above=0,
    )
    save_documents: str | None = setting(None, "documents: a new folder in which to keep the articles and questions")
    embedding_model: str = setting(EMBEDDING_MODEL, "documents: the model that finds passages by meaning, or none")
    data: DataSettings = DataSettings()
    hardware: DeviceSettings = DeviceSettings()

    def check_flags(self) -> None:
        """Raise `UserError` for a flag that the chosen benchmark would ignore."""
        if ignored := self.given().keys() - {"benchmark", "json", *BENCHMARK_FLAGS[self.benchmark]}:
            raise UserError(f"--{min(ignored)} does not apply to `kindling bench {self.benchmark}`. Leave it out.")
        if self.own_size and "preset" in self.given():
            raise UserError("--own_size lets each trainer choose its size, so --preset cannot apply. Leave one out.")
