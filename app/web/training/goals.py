"""What can be trained from the page, from which public models, and the command line that does it."""

import tomllib
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from ....base.errors import UserError
from ....base.settings import Flag, Settings
from ....device.memory import total_memory
from ....device.runtime import Runtime
from ....eval.episodes.rewards import BUILT_IN_REWARDS, split_reward_weight
from ....formats.lookup import PUBLIC_MODEL
from ....trainer.planning.memory import MemoryEstimator
from ...cli.commands import find_command
from ...cli.flags import parse
from ...commands.doctor.capacity import PUBLIC_SHAPES, ROW_LENGTH

# A flag that takes free text could name a path or an address. So the page offers only these, and picks models itself.
TEXT_FLAGS = ("columns", "system", "sheet", "encoding", "lora_targets", "reward")
MODEL_FLAGS = ("teacher", "reward_model_path")
# The form has fields of its own for the first two, and a button for the third. The others need a terminal.
LEFT_OUT = ("minutes", "overwrite", "from_resume", "shard", "use_wandb")
RECIPE_MODELS = {"notes": "answers", "faq": "answers", "task": "model"}  # The step that makes each one's model.
# Each public model, smallest first, with the key of its shape or of one about as large.
PUBLIC_MODELS = {
    PUBLIC_MODEL: "135M",
    "HuggingFaceTB/SmolLM2-360M-Instruct": "360M",
    "ibm-granite/granite-4.0-350m": "360M",
    "Qwen/Qwen3-1.7B": "1.7B",
    "HuggingFaceTB/SmolLM3-3B": "3.2B",
    "Qwen/Qwen3-4B": "4B",
    "Qwen/Qwen3-8B": "8B",
}
MAX_CPU_PARAMETERS = 5e8  # A larger model fits, but a CPU would take days to tune it.
MAX_DEFAULT_PARAMETERS = 2e9  # A larger one learns little in the few minutes of a first run.


class Goal(NamedTuple):
    label: str
    hint: str
    command: str
    records: str  # How its data is read: a key of dataset.records.STAGES.
    preset: Mapping[str, str] = {}  # The flags that it sets, unless the user does.
    fields: Sequence[str] = ()  # The flags that it asks for on the form itself.
    has_base: bool = True
    minutes: int = 5

    @property
    def recipe(self) -> str | None:
        return self.preset.get("config")

    @property
    def is_reviewed(self) -> bool:
        """Whether it stops once a teacher has written its rows, so that the user can correct them."""
        return "until" in self.preset

    @property
    def needs_data(self) -> bool:
        return self.recipe != "task"

    @property
    def flags(self) -> dict[str, Flag]:
        """Return the flags of its command that the page offers under Advanced."""
        flags: dict[str, Flag] = find_command(self.command)[0].flags()
        return {name: flag for name, flag in flags.items() if _is_offered(flag) and name not in self.fields}

    def parse(self, arguments: list[str]) -> Settings:
        """Check a command line as `kindling` would, and return its settings."""
        settings: Settings = parse(find_command(self.command)[0], arguments[1:], self.command)
        return settings

    def run_name(self, name: str) -> str:
        """Return the name under which the page lists the model. A recipe gets a folder, with its models inside."""
        return f"{name}/{RECIPE_MODELS[self.recipe]}" if self.recipe else name


def _read_goals() -> dict[str, Goal]:
    tables = tomllib.loads(resources.files(__package__).joinpath("goals.toml").read_text(encoding="utf-8"))
    return {label: Goal(label, **table) for label, table in tables.items()}


GOALS = _read_goals()
DEFAULT_GOAL = next(iter(GOALS.values()))


def _is_offered(flag: Flag) -> bool:
    takes_text = flag.type in (str, tuple) and not flag.limits.choices
    return flag.name not in LEFT_OUT and (not takes_text or flag.name in TEXT_FLAGS)


def command_line(command: str, flags: Mapping[str, str | Path]) -> list[str]:
    """Return the arguments of `kindling`. No value can be taken for a flag."""
    arguments = [command]
    for name, value in ((name, str(value)) for name, value in flags.items()):
        if "\0" in value:
            raise UserError(f"--{name} has a NUL character. Remove it.")
        if name == "reward":
            arguments += ["--reward", *_built_in_rewards(value)]
        else:
            arguments += [f"--{name}={value}"] if value.startswith("-") else [f"--{name}", value]
    return arguments


def _built_in_rewards(text: str) -> list[str]:
    specs = text.replace(",", " ").split()
    if any(split_reward_weight(spec)[0] not in BUILT_IN_REWARDS for spec in specs):
        raise UserError(f"The page takes only these rewards: {', '.join(BUILT_IN_REWARDS)}. Your own need a terminal.")
    return specs


def suggested_bases(runtime: Runtime) -> list[str]:
    """Return the public models that LoRA can tune here. The default comes first."""
    memory = total_memory(runtime.device)

    def fits(name: str, max_parameters: float) -> bool:
        config = PUBLIC_SHAPES[PUBLIC_MODELS[name]]
        estimator = MemoryEstimator(config, runtime, ROW_LENGTH, lora_rank=16)
        return config.parameters() <= max_parameters and estimator.fit(memory, 1, None) is not None

    if not runtime.is_accelerator:
        return [name for name in PUBLIC_MODELS if name == PUBLIC_MODEL or fits(name, MAX_CPU_PARAMETERS)]
    default = next((name for name in reversed(PUBLIC_MODELS) if fits(name, MAX_DEFAULT_PARAMETERS)), PUBLIC_MODEL)
    return list(dict.fromkeys([default, *(name for name in PUBLIC_MODELS if fits(name, float("inf")))]))
