"""Agent RL is GRPO on a task that has tools, so it is `grpo` with other defaults.

The model's tool calls are really run, and the episode continues with their results. Those are masked out of the loss.
"""

from dataclasses import dataclass, replace
from functools import partial

from ...dataset.starter import exams, starter_calculations, starter_eval_set
from ..rl.settings import RolloutSettings
from ..settings import OutputSettings
from .grpo import GRPO, GrpoSettings


@dataclass(frozen=True, kw_only=True)
class AgentSettings(GrpoSettings):
    rollout: RolloutSettings = RolloutSettings(tools=True)
    output: OutputSettings = OutputSettings(save_weight="agent")

    @property
    def default_rewards(self) -> tuple[str, ...]:
        """A reward model cannot tell whether a calculation is correct, so it never replaces the answer check."""
        return ("answer",)


AGENT = replace(
    GRPO,
    name="agent",
    settings=AgentSettings,
    starter_data=starter_calculations,
    starter_validation=partial(starter_eval_set, generate=exams.calculations),
    starter_settings={"max_steps": 40, "batch_size": 4, "accumulation_steps": 4},
)
