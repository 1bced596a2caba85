"""Supervised fine-tuning: predict the assistant's turns of conversations (Ouyang et al. 2022).

Only a reply's own tokens and the one that ends it are labels, so the model learns to answer and then to stop.
Conversations are packed side by side into rows, and attention stays inside each.
"""

from dataclasses import dataclass

from ..dataset.corpus import read_corpus
from ..dataset.starter import starter_chats
from ..model.settings import redefault
from ..model.tokenizer import Tokenizer
from .algorithm import Stage
from .next_token import NextToken
from .pretrain import PRETRAIN
from .settings import TrainSettings


@dataclass(frozen=True, kw_only=True)
class SftSettings(TrainSettings):
    from_weight: str = redefault(TrainSettings, "from_weight", "pretrain")
    save_weight: str = redefault(TrainSettings, "save_weight", "full_sft")


def prepare(settings: TrainSettings, tokenizer: Tokenizer) -> NextToken:
    return NextToken(read_corpus(settings, tokenizer, "sft", settings.root), settings)


SFT = Stage(
    "sft",
    SftSettings,
    prepare,
    reads="sft",
    epochs=2,
    starter_data=starter_chats,
    starter_settings={"epochs": 1, "batch_size": 4},
    made_by={"from_weight": PRETRAIN},
)
