"""`kindling quickstart` trains a tokenizer and a chat model, exports it and shows its replies, or runs a recipe."""

import logging
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from ...base.errors import UserError
from ...base.settings import Settings, setting
from ...base.wording import plural, quoted, shell_line
from ...dataset.reader import text_sample
from ...dataset.settings import DataSettings
from ...dataset.starter import QUIZ_KINDS, starter_chats
from ...dataset.starter.exams import quiz
from ...dataset.starter.questions import Question
from ...device.choice import choose_device
from ...device.settings import DeviceSettings
from ...eval.quiz import answer_questions, is_correct
from ...formats.lookup import PUBLIC_MODEL
from ...model.language_model import LanguageModel
from ...model.loading import load
from ...trainer.algorithms.pretrain import PretrainSettings
from ...trainer.algorithms.sft import SFT, SftSettings
from ...trainer.settings import TrainSettings
from ...trainer.tokenizer import TokenizerSettings
from ..cli.console import printable
from ..cli.values import check_values
from ..recipes.chain import run_steps
from ..recipes.reading import BUILT_IN_RECIPES, Step, make_steps, read_recipe
from .export import ExportSettings

log = logging.getLogger(__name__)

MIN_CHARACTERS = 2_000_000  # With less text, a model learns spelling and little grammar.
QUIZ_SIZE = 200
EXPECTED_ACCURACY = 0.8  # A model that had enough time answers nearly every question correctly.
GGUF_FILE = "quickstart.gguf"
RECIPE_FLAGS = {"from_weight", "teacher", "decline", "labels", "embedding_model", "test_path", "until"}


@dataclass(frozen=True, kw_only=True)
class QuickstartSettings(Settings):
    config: str | None = setting(None, f"a recipe to run instead: a TOML file, or one of {', '.join(BUILT_IN_RECIPES)}")
    until: str | None = setting(None, "stop after the recipe's step of this name, such as synthesize")
    save_dir: str = setting("out", "the folder to save everything in")
    overwrite: bool = setting(False, "replace existing models in that folder when a step has to run again")
    minutes: float = setting(4.0, "the time limit for all training; with --data_path it is 1.7 times this", above=0)
    from_weight: str | None = setting(None, "the model that a recipe's first training step starts from")
    teacher: str | None = setting(None, "the teacher of a recipe's synthesize or distill step")
    decline: str | None = setting(None, "a recipe's reply to what its data does not cover")
    labels: str | None = setting(None, "the labels that a recipe's teacher chooses from, such as spam,ham")
    embedding_model: str | None = setting(None, "the model with which a recipe searches and checks rewordings, or none")
    test_path: tuple[str, ...] = setting((), "your own test questions and answers, on which a recipe is also scored")
    seed: int = setting(0, "the random seed for weight initialization and data order", least=0)
    data: DataSettings = DataSettings()
    hardware: DeviceSettings = DeviceSettings()

    @property
    def root(self) -> Path:
        return Path(self.save_dir).expanduser()


def with_recipe(settings: QuickstartSettings) -> tuple[QuickstartSettings, list[Step]]:
    """Return the settings with those of --config, and the steps to run if that has any."""
    recipe_steps: list[Step] = []
    if settings.config:
        recipe = read_recipe(settings.config)
        if misplaced := recipe.shared.keys() & (TrainSettings.flags().keys() - settings.flags().keys()):
            remedy = "Put it in a table, such as [pretrain]."
            raise UserError(f"{recipe.path}: {min(misplaced)} is a setting of a single step. {remedy}")
        shared = check_values(QuickstartSettings, recipe.shared, recipe.path)
        flags = settings.given()
        del flags["config"]
        settings = QuickstartSettings.from_flat(shared | flags, explicit=())
        if recipe.tables:  # A file without tables only holds settings for the default steps.
            recipe_steps = make_steps(recipe, shared, {name: flags[name] for name in flags if name != "until"})
    if recipe_steps and settings.until:
        if settings.until not in (names := [step.name for step in recipe_steps]):
            raise UserError(f"--until must name one of the recipe's steps: {', '.join(names)}.")
        del recipe_steps[names.index(settings.until) + 1 :]
    return settings, recipe_steps


def quickstart(settings: QuickstartSettings) -> None:
    settings, recipe_steps = with_recipe(settings)
    choose_device(settings.hardware.device)  # A wrong --device is reported before any step runs.
    if recipe_steps:
        run_steps(recipe_steps, settings.root)
        return
    if for_recipes := settings.given().keys() & RECIPE_FLAGS:
        raise UserError(f"--{min(for_recipes)} applies to a recipe's steps. Name one, as in --config notes.")
    run_steps(_default_steps(settings), settings.root)
    accuracy = _print_demo(load("full_sft", settings.hardware.device, settings.hardware.dtype, settings.root))
    if accuracy < EXPECTED_ACCURACY:
        print("\nThis model needs more training. A slow or busy machine gets little done within the time limit.")
        print(f"To give it more time, run this command again with --minutes {3 * settings.minutes:g} --overwrite 1.")
    _print_next_commands(settings)


def _default_steps(settings: QuickstartSettings) -> list[Step]:
    tokenizer = settings.convert(TokenizerSettings, system=None)
    pretrain = settings.convert(
        PretrainSettings,
        from_weight="none",
        tokenizer=tokenizer.output.save_weight,
        system=None,
        preset="1m",
        epochs=1,
        minutes=0.3 * settings.minutes,
    )
    sft = settings.convert(
        SftSettings,
        from_weight=pretrain.output.save_weight,
        data_path=(),
        columns=None,
        encoding=None,
        split=None,
        sheet=None,
        **SFT.starter_settings,
        minutes=0.7 * settings.minutes,
    )
    if settings.data.data_path:
        _warn_if_too_little_text(settings)
        # The model will be fine-tuned on the starter chats, so the tokenizer has to know their words too.
        tokenizer = tokenizer.updated(
            data_path=(*settings.data.data_path, str(starter_chats(settings.root))), vocab_size=4096
        )
        pretrain = pretrain.updated(preset=None, epochs=4, minutes=settings.minutes)
    gguf = settings.convert(ExportSettings, output=str(settings.root / GGUF_FILE), overwrite=True, minutes=None)
    commands = {"tokenizer": tokenizer, "pretrain": pretrain, "sft": sft, "export": gguf}
    return [Step(command, command, step_settings) for command, step_settings in commands.items()]


def _warn_if_too_little_text(settings: QuickstartSettings) -> None:
    characters = sum(map(len, text_sample(settings.data, "pretrain", quiet=True)))
    if characters < MIN_CHARACTERS:
        log.warning(
            f"A text of {plural(characters, 'character')} is too little to learn a language from; "
            f"that takes at least {MIN_CHARACTERS:,}. "
            f"To train a pretrained model on it instead: kindling pretrain --from_weight {PUBLIC_MODEL}"
        )


def _print_demo(model: LanguageModel) -> float:
    """Print a few replies, and the score on each kind of held-out starter question. Return the overall accuracy."""
    quizzes = {name: quiz(kind, QUIZ_SIZE) for name, kind in QUIZ_KINDS.items()}
    examples = [
        Question("Hello!", ""),
        *(questions[0] for questions in quizzes.values()),
        Question("Tell me a story about a fox.", ""),
    ]
    print("\nSample replies:")
    for question, answer in zip(examples, answer_questions(model, examples), strict=True):
        print(f"\n  > {question.text}")
        for message in answer.messages:
            for call in message.get("tool_calls", []):
                print(printable(f"  (calls {call['function']['name']} with {call['function']['arguments']})"))
            if text := printable(message["content"]):
                print(f"  (gets {text})" if message["role"] == "tool" else f"  {text}")
    print("\nCorrect answers to held-out starter questions:")
    total_correct = 0
    for name, questions in quizzes.items():
        correct = sum(map(is_correct, questions, answer_questions(model, questions)))
        print(f"  {name:<12}{correct} of {len(questions)}")
        total_correct += correct
    return total_correct / sum(map(len, quizzes.values()))


def _print_next_commands(settings: QuickstartSettings) -> None:
    # `make quickstart` runs without the virtual environment on PATH.
    command = "kindling" if shutil.which("kindling") else shell_line(Path(sys.executable).with_name("kindling"))
    save_dir_flag = "" if settings.save_dir == "out" else f" --save_dir {quoted(settings.save_dir)}"
    print("\nWhat to try next:")
    print(f"  {command} chat{save_dir_flag}")
    print(f"  {command} web{save_dir_flag}")
    print(f"  {command} pretrain{save_dir_flag} --data_path YOUR_BOOKS --minutes 10")
    print(f"  {command} sft{save_dir_flag} --data_path YOUR_CHATS.jsonl")
