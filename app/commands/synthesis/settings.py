"""The flags of `kindling synthesize`."""

from dataclasses import dataclass
from pathlib import Path

from ....base.errors import UserError
from ....base.settings import Settings, setting
from ....device.settings import DeviceSettings
from ....eval.remote import is_url
from ...loading import DocumentSettings


@dataclass(frozen=True, kw_only=True)
class SynthesizeSettings(Settings):
    data_path: tuple[str, ...] = setting((), "the documents: files, folders or globs")
    teacher: str | None = setting(
        None, "the chat model that writes: a stage name, folder, Hub id or .gguf file, or http://HOST/v1#NAME"
    )
    output: str = setting("synthetic.jsonl", "the .jsonl file for the rows; a stopped run continues in it")
    test_output: str | None = setting(
        None, "a .jsonl file for the questions about a seventh of the passages, which then appear in no row"
    )
    overwrite: bool = setting(False, "begin again, and replace those files")
    questions: int = setting(3, "the number of questions to ask for, for each passage", least=1, most=10)
    unanswerable: float = setting(
        0.15, "the share of questions that get a second row, whose passages lack the answer", least=0, most=1
    )
    passages: int | None = setting(
        None, "the number of passages in a row's prompt; give what you will give with --documents", least=1, most=50
    )
    limit: int | None = setting(None, "ask about only N passages, from all over the documents", least=1)
    minutes: float | None = setting(None, "begin no further batch of passages after this time", above=0)
    temperature: float = setting(0.3, "the teacher's sampling temperature", least=0)
    seed: int = setting(0, "the random seed of the teacher, and of the order of the passages", least=0)
    api_key: str | None = setting(None, "the API key for a teacher at a URL")
    timeout: float = setting(300.0, "the seconds to wait for each reply of a teacher at a URL", above=0)
    save_dir: str = setting("out", "the folder in which stage names are looked up, and the index is kept")
    hardware: DeviceSettings = DeviceSettings()

    def check_flags(self) -> None:
        if not self.data_path:
            raise UserError("There are no documents to ask about. Name them with --data_path.")
        if not self.teacher:
            raise UserError(
                "Name the model that writes the questions with --teacher, such as ibm-granite/granite-4.0-350m, "
                "or http://localhost:11434/v1#NAME for Ollama."
            )
        for_other_teacher = DeviceSettings.flags().keys() if is_url(self.teacher) else {"api_key", "timeout"}
        if ignored := self.given().keys() & for_other_teacher:
            raise UserError(f"--{min(ignored)} does not apply to the teacher {self.teacher}. Leave it out.")
        for path in self.files:
            if path.suffix.lower() != ".jsonl" or path.is_dir():
                raise UserError(f"{path} must name a .jsonl file, such as pairs.jsonl.")
        if len({path.resolve() for path in self.files}) < len(self.files):
            raise UserError("--output and --test_output are the same file. Name two.")

    @property
    def files(self) -> list[Path]:
        """The file of rows, and then that of test questions if there is one."""
        return [Path(name).expanduser() for name in (self.output, self.test_output) if name is not None]

    @property
    def search(self) -> DocumentSettings:
        return DocumentSettings(documents=self.data_path, passages=self.passages)
