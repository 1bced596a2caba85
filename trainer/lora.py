"""Supervised fine-tuning of a LoRA adapter. It is `sft` with other defaults: every algorithm takes --lora_rank."""

from dataclasses import dataclass, replace

from ..model.settings import redefault
from .settings import TrainSettings
from .sft import SFT, SftSettings


@dataclass(frozen=True, kw_only=True)
class LoraSftSettings(SftSettings):
    from_weight: str = redefault(TrainSettings, "from_weight", "full_sft")
    save_weight: str = redefault(TrainSettings, "save_weight", "lora", alias="lora_name")
    lora_rank: int = redefault(TrainSettings, "lora_rank", 16)


LORA = replace(
    SFT,
    name="lora",
    settings=LoraSftSettings,
    starter_settings={"max_steps": 100, "learning_rate": 2e-4},
    made_by={"from_weight": SFT},
)
