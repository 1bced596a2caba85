"""The settings that GRPO and PPO share."""

from dataclasses import dataclass, replace

from ...base.errors import UserError
from ...base.settings import Settings, setting
from ...eval.episodes.settings import EpisodeSettings
from ..settings import MonitorSettings, ReplaySettings, TrainSettings


@dataclass(frozen=True, kw_only=True)
class RolloutSettings(Settings):
    TITLE = "Rollouts"

    num_generations: int = setting(8, "the number of episodes to sample for each prompt", least=1, most=1024)
    max_gen_len: int = setting(256, "the maximum length of a reply, in tokens", least=1)
    temperature: float = setting(1.0, "the sampling temperature of the rollouts", least=0.01)
    thinking_ratio: float | None = setting(
        None, "the fraction of prompts whose reply starts with <think>", least=0, most=1
    )
    tools: bool = setting(False, "offer the calculator with prompts that name no tools of their own")
    tools_file: str | None = setting(None, "a Python file whose functions are offered as tools in the same way")
    mini_batch_size: int | None = setting(
        None, "the prompts in one update, on each rank; by default all of the step's", least=1
    )


@dataclass(frozen=True, kw_only=True)
class RlSettings(TrainSettings):
    episodes: EpisodeSettings = EpisodeSettings()
    rollout: RolloutSettings = RolloutSettings()
    rehearsal: ReplaySettings = ReplaySettings()
    monitor: MonitorSettings = MonitorSettings(log_interval=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.performance.shard:
            raise UserError("--shard is for the stages that do not sample. Leave it out.")
        if self.lora.lora_dropout:
            raise UserError("Dropout would train another policy than the one that sampled. Leave --lora_dropout out.")
        if self.lora.lora_rank:  # This also turns off the dropout of an adapter that is continued.
            object.__setattr__(self, "lora", replace(self.lora, lora_dropout=0.0))

    def inputs(self) -> list[str]:
        return [*super().inputs(), *filter(None, (self.episodes.reward_model_path, self.rollout.tools_file))]

    @property
    def default_rewards(self) -> tuple[str, ...]:
        return () if self.episodes.reward_model_path else ("answer",)
