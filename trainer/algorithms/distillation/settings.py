"""The settings of both kinds of distillation."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from ....base.errors import UserError
from ....base.settings import setting
from ...rl.settings import RlSettings
from ...settings import ModelSettings, OutputSettings, ReplaySettings, TrainSettings


@dataclass(frozen=True, kw_only=True)
class DistillSettings(TrainSettings):
    TITLE = "Distillation"
    ALIASES = {"from_weight": "from_student_weight", "teacher": "from_teacher_weight"}
    HAS_BALANCE_LOSS = True

    model: ModelSettings = ModelSettings(from_weight="pretrain")
    rehearsal: ReplaySettings = ReplaySettings()
    output: OutputSettings = OutputSettings(save_weight="distill")
    teacher: str = setting("full_sft", "the model to learn from: a stage name, folder or Hub id")
    alpha: float = setting(0.5, "the weight of the label loss; the KL divergence gets the rest", least=0, most=1)
    temperature: float = setting(
        1.5, "softens both distributions, so that unlikely tokens count more; 1 on-policy", above=0
    )
    kl: str = setting(
        "forward",
        "forward covers all that the teacher might say; reverse, the default on-policy, keeps to its likeliest tokens",
        choices=("forward", "reverse"),
    )
    on_policy: bool = setting(False, "learn from the teacher's predictions in the student's own replies to the prompts")
    max_gen_len: int = setting(256, "on-policy: the maximum length of a reply, in tokens", least=1)
    teacher_system: str | None = setting(None, "on-policy: a system prompt that only the teacher sees")

    def __post_init__(self) -> None:
        super().__post_init__()
        unused = {"alpha", "router_aux_loss_coef"} if self.on_policy else {"max_gen_len", "teacher_system"}
        if ignored := self.changed().keys() & unused:
            raise UserError(f"--{min(ignored)} does not apply with --on_policy {self.on_policy:d}. Leave it out.")
        if self.on_policy:  # It has no dropout, as in reinforcement learning.
            object.__setattr__(self, "lora", RolloutsOnly.of(self).lora)
        if self.model.is_new and not self.model.tokenizer:  # A new student needs the teacher's vocabulary.
            object.__setattr__(self, "model", replace(self.model, tokenizer=self.teacher))

    @classmethod
    def implied_defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {"temperature": 1.0, "kl": "reverse"} if values.get("on_policy") else {}

    def inputs(self) -> list[str]:
        return [*super().inputs(), self.teacher]


class RolloutsOnly(RlSettings):
    """The teacher's predictions take the place of a reward."""

    @property
    def default_rewards(self) -> tuple[str, ...]:
        return ()

    @classmethod
    def of(cls, settings: DistillSettings) -> Self:
        return settings.convert(cls, num_generations=1, temperature=1.0)
