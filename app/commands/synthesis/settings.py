"""The flags of `kindling synthesize`."""

from dataclasses import dataclass
from pathlib import Path

from ....base.errors import UserError
from ....base.settings import Settings, setting
from ....dataset.files.file_types import is_table
from ....dataset.settings import DataSettings
from ....device.settings import DeviceSettings
from ....eval.client import is_url
from ...inference_settings import EMBEDDING_MODEL

HOLD_OUT_ONE_IN = 7
DOCUMENT_FLAGS = {"questions", "unanswerable", "passages", "limit"}
ROW_FLAGS = {"rewordings", "examples", "decline", "labels", *DataSettings.flags()} - {"data_path"}


@dataclass(frozen=True, kw_only=True)
class SynthesizeSettings(Settings):
    data: DataSettings = DataSettings()
    write: str | None = setting(
        None,
        "by default questions about documents, rewordings of a table's rows, or examples of the job in --system",
        choices=("questions", "rewordings", "examples"),
    )
    teacher: str | None = setting(
        None,
        "the chat model that writes: a stage name, folder, Hub id, .gguf file or http://HOST/v1#NAME; "
        "by default the best that fits the machine and the time",
    )
    output: str = setting("synthetic.jsonl", "the .jsonl file for the rows; a stopped run continues in it")
    test_output: str | None = setting(None, "a .jsonl file for a seventh of what is written, which is then in no row")
    overwrite: bool = setting(False, "begin again, and replace those files")
    rewordings: int = setting(96, "the number of rewordings to ask for, for each row or label", least=1, most=10_000)
    decline: str | None = setting(
        None, 'the reply to what a table does not cover; "" writes no such rows, which is the default for labels'
    )
    examples: int = setting(1200, "the number of inputs to ask for, for the job in --system", least=1, most=1_000_000)
    labels: str | None = setting(None, "the labels that the teacher chooses from, such as spam,ham")
    questions: int = setting(3, "the number of questions to ask for, for each passage", least=1, most=10)
    unanswerable: float = setting(
        0.15, "the share of questions that get a second row, whose passages lack the answer", least=0, most=1
    )
    passages: int | None = setting(
        None, "the number of passages in a row's prompt; give what you will give with --documents", least=1, most=50
    )
    embedding_model: str = setting(EMBEDDING_MODEL, "the model that finds passages and checks rewordings, or none")
    limit: int | None = setting(None, "ask about only N passages, from all over the documents", least=1)
    minutes: float | None = setting(None, "stop after the batch that ends nearest to this time", above=0)
    temperature: float | None = setting(
        None, "the teacher's sampling temperature; by default 0.3 for documents, and otherwise 0.9", least=0
    )
    seed: int = setting(0, "the random seed of the teacher, and of the order of the passages", least=0)
    api_key: str | None = setting(None, "the API key for a teacher at a URL")
    timeout: float = setting(300.0, "the seconds to wait for each reply of a teacher at a URL", above=0)
    save_dir: str = setting("out", "the folder in which stage names are looked up, and the index is kept")
    hardware: DeviceSettings = DeviceSettings()

    @property
    def reads_documents(self) -> bool:
        if self.write:
            return self.write == "questions"
        return not (self.data.system or self.labels or all(map(is_table, self.data.data_path)))

    def check_flags(self) -> None:
        if not (self.data.data_path or (self.data.system and self.write in (None, "examples"))):
            raise UserError("Name documents or a table with --data_path, or describe a job with --system.")
        self.refuse(*ROW_FLAGS if self.reads_documents else DOCUMENT_FLAGS)
        for_other_teacher = DeviceSettings.flags().keys() if is_url(self.teacher or "") else {"api_key", "timeout"}
        if ignored := self.given().keys() & for_other_teacher:
            raise UserError(f"--{min(ignored)} does not apply to the teacher {self.teacher or 'here'}. Leave it out.")
        for path in self.files:
            if path.suffix.lower() != ".jsonl" or path.is_dir():
                raise UserError(f"{path} must name a .jsonl file, such as pairs.jsonl.")
            if any(path.resolve() == Path(name).expanduser().resolve() for name in self.data.data_path):
                raise UserError(f"{path} is the data that is read. Name another file to write.")
        if len({path.resolve() for path in self.files}) < len(self.files):
            raise UserError("--output and --test_output are the same file. Name two.")

    def refuse(self, *flags: str) -> None:
        if ignored := self.given().keys() & set(flags):
            raise UserError(f"--{min(ignored)} does not apply to what is written for this data. Leave it out.")

    @property
    def files(self) -> list[Path]:
        """The file of rows, and then that of test questions if there is one."""
        return [Path(name).expanduser() for name in (self.output, self.test_output) if name is not None]
