"""The flags that say where episodes take place and what they earn."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ...base.settings import Settings, setting
from .environment import BUILT_IN_ENVIRONMENTS

ENVIRONMENT_TURNS = 32


@dataclass(frozen=True, kw_only=True)
class EpisodeSettings(Settings):
    TITLE = "Environments and rewards"

    environment: str | None = setting(
        None, f"what the model acts in and is rewarded by: {', '.join(BUILT_IN_ENVIRONMENTS)} or FILE.py:CLASS"
    )
    reward: tuple[str, ...] = setting(
        (), "any of answer (the default), match, format, length, model and FILE.py:FUNCTION; length:0.1 gives a weight"
    )
    reward_model_path: str | None = setting(None, "a reward model, process reward model or sequence classifier")
    max_turns: int = setting(4, f"the most replies in an episode; {ENVIRONMENT_TURNS} in an environment", least=1)

    @classmethod
    def implied_defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {"max_turns": ENVIRONMENT_TURNS} if values.get("environment") else {}
