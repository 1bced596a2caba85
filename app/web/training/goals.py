"""What can be trained from the page, from which public models, and the command line that does it."""

from collections.abc import Mapping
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
# The form has a field of its own for the first, and a button for the second. The others need a terminal.
LEFT_OUT = ("minutes", "from_resume", "shard", "use_wandb")
NOTES_MODEL = "answers"  # The step of the notes recipe that makes its model.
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
    command: str
    records: str  # How its data is read: a key of dataset.records.STAGES.
    has_base: bool = True
    lora_rank: int | None = None  # For a command whose own default is to train every weight.

    @property
    def is_recipe(self) -> bool:
        return self.command == "quickstart"

    @property
    def flags(self) -> dict[str, Flag]:
        """Return the flags of its command that the page offers."""
        flags: dict[str, Flag] = find_command(self.command)[0].flags()
        return {name: flag for name, flag in flags.items() if _is_offered(flag)}

    def parse(self, arguments: list[str]) -> Settings:
        """Check a command line as `kindling` would, and return its settings."""
        settings: Settings = parse(find_command(self.command)[0], arguments[1:], self.command)
        return settings

    def run_name(self, name: str) -> str:
        """Return the name under which the page lists the model. A recipe gets a folder, with its models inside."""
        return f"{name}/{NOTES_MODEL}" if self.is_recipe else name


# For each kind of records, the first goal is the default.
GOALS = {
    goal.label: goal
    for goal in (
        Goal("Fine-tune with LoRA", "lora", "sft"),
        Goal("Fine-tune every weight", "sft", "sft"),
        Goal("Distill a teacher", "distill", "sft"),
        Goal("Answer from these documents", "quickstart", "pretrain"),
        Goal("Continue pretraining", "pretrain", "pretrain"),
        Goal("Pretrain a new model", "pretrain", "pretrain", has_base=False),
        Goal("DPO with LoRA", "dpo", "dpo", lora_rank=16),
        Goal("DPO on every weight", "dpo", "dpo"),
        Goal("Train a reward model", "reward", "dpo"),
        Goal("Train a process reward model", "prm", "prm"),
        Goal("Reinforce with GRPO", "grpo", "grpo"),
        Goal("Reinforce with PPO", "ppo", "grpo"),
        Goal("Reinforce tool use", "agent", "grpo"),
    )
}
DEFAULT_GOAL = next(iter(GOALS.values()))


def _is_offered(flag: Flag) -> bool:
    takes_text = flag.type in (str, tuple) and not flag.limits.choices
    return flag.name not in LEFT_OUT and (not takes_text or flag.name in (*TEXT_FLAGS, *MODEL_FLAGS))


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
