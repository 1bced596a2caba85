"""`kindling quickstart`: a tokenizer, pretraining, fine-tuning, a GGUF file, and what the model can do; or a recipe."""

import logging
import shlex
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from ..dataset.sample import text_sample
from ..dataset.settings import DataSettings
from ..dataset.starter import QUIZ_KINDS, starter_chats
from ..dataset.starter.exams import quiz
from ..dataset.starter.questions import Question
from ..device.choice import choose_device
from ..device.errors import UserError
from ..eval.quiz import ask, is_right
from ..model.folder import LanguageModel
from ..model.lookup import PUBLIC_MODEL, load
from ..model.settings import DeviceSettings, setting
from ..trainer.pretrain import PretrainSettings
from ..trainer.settings import TrainSettings
from ..trainer.sft import SFT, SftSettings
from ..trainer.tokenizer import TokenizerSettings
from .console import printable
from .export import ExportSettings
from .recipes.chain import run_chain
from .recipes.reading import SHIPPED, Step, make_steps, read_recipe
from .values import check_values

log = logging.getLogger(__name__)

ENOUGH_TEXT = 2_000_000  # Characters. With fewer, a model learns spelling and little grammar.
QUIZ_SIZE = 200
GGUF_FILE = "quickstart.gguf"


@dataclass(frozen=True, kw_only=True)
class QuickstartSettings(DeviceSettings, DataSettings):
    config: str | None = setting(None, f"a recipe to run instead: a TOML file, or one of {', '.join(SHIPPED)}")
    save_dir: str = setting("out", "the folder for everything that is made")
    overwrite: bool = setting(False, "replace your own earlier models there, where a step has to be run again")
    minutes: float = setting(4.0, "the most that training may take in all; 1.7 times this with your own text", above=0)
    seed: int = setting(0, "decides the first weights and the order of the data", least=0)

    @property
    def root(self) -> Path:
        return Path(self.save_dir).expanduser()


def quickstart(settings: QuickstartSettings) -> None:
    steps: list[Step] = []
    if settings.config:
        recipe, flags = read_recipe(settings.config), settings.given()
        stage_flags = {field.name for field in TrainSettings.fields()} - vars(settings).keys()
        if misplaced := sorted(stage_flags & recipe.shared.keys()):
            raise UserError(
                f"{recipe.path}: {misplaced[0]} is one step's setting. Put it in a table, such as [pretrain]."
            )
        shared = check_values(QuickstartSettings, recipe.shared, recipe.path)
        del flags["config"]
        settings = QuickstartSettings(**shared | flags)
        steps = make_steps(recipe, shared, flags) if recipe.tables else []
    choose_device(settings.device)
    run_chain(steps or _usual_steps(settings), settings.root)
    if not steps:
        _demonstrate(load("full_sft", settings.device, settings.dtype, settings.root))
        _suggest(settings)


def _usual_steps(settings: QuickstartSettings) -> list[Step]:
    tokenizer = settings.part(TokenizerSettings)
    pretrain = settings.part(
        PretrainSettings, tokenizer=tokenizer.save_weight, preset="1m", epochs=1, minutes=0.3 * settings.minutes
    )
    sft = settings.part(
        SftSettings, data_path=(), columns=None, encoding=None, **SFT.starter_settings, minutes=0.7 * settings.minutes
    )
    if settings.data_path:
        _warn_if_little(settings)
        # The model will be tuned on the starter chats, so the tokenizer has to know their words too.
        tokenizer = replace(
            tokenizer, data_path=(*settings.data_path, str(starter_chats(tokenizer.root))), vocab_size=4096
        )
        pretrain = replace(pretrain, preset=None, epochs=4, minutes=settings.minutes)
    gguf = settings.part(ExportSettings, output=str(settings.root / GGUF_FILE), overwrite=True)
    chain = {"tokenizer": tokenizer, "pretrain": pretrain, "sft": sft, "export": gguf}
    return [Step(command, command, its_settings) for command, its_settings in chain.items()]


def _warn_if_little(settings: QuickstartSettings) -> None:
    size = sum(map(len, text_sample(settings, "pretrain")))
    if size < ENOUGH_TEXT:
        log.warning(
            f"{size:,} characters is too little to learn a language from; that takes {ENOUGH_TEXT:,} at least. "
            f"To teach this text to a model that already speaks: kindling pretrain --from_weight {PUBLIC_MODEL}"
        )


def _demonstrate(model: LanguageModel) -> None:
    quizzes = {name: quiz(kind, QUIZ_SIZE) for name, kind in QUIZ_KINDS.items()}
    shown = [
        Question("Hello!", ""),
        *(questions[0] for questions in quizzes.values()),
        Question("Tell me a story about a fox.", ""),
    ]
    print("\nA sample:")
    for question, answer in zip(shown, ask(model, shown), strict=True):
        print(f"\n  > {question.text}")
        for message in answer.messages:
            for call in message.get("tool_calls", []):
                print(printable(f"  (calls {call['function']['name']} with {call['function']['arguments']})"))
            if text := printable(message["content"]):
                print(f"  (gets {text})" if message["role"] == "tool" else f"  {text}")
    print("\nRight answers to starter questions that it was not trained on:")
    for name, questions in quizzes.items():
        right = sum(map(is_right, questions, ask(model, questions)))
        print(f"  {name:<12}{right} of {len(questions)}")


def _suggest(settings: QuickstartSettings) -> None:
    # `make quickstart` runs without the virtual environment on PATH.
    command = "kindling" if shutil.which("kindling") else shlex.quote(str(Path(sys.executable).with_name("kindling")))
    where = "" if settings.save_dir == "out" else f" --save_dir {shlex.quote(settings.save_dir)}"
    print(
        f"\nWhat to try next:\n  {command} chat{where}\n  {command} web{where}\n"
        f"  {command} pretrain{where} --data_path YOUR_BOOKS --minutes 10\n"
        f"  {command} sft{where} --data_path YOUR_CHATS.jsonl"
    )
