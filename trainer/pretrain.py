"""Pretraining: predict every next token of plain text (Radford et al. 2018).

Documents are joined by <|endoftext|> and cut into full rows, so nothing is padded. Attention may look back across a
document's start; the model learns that there is nothing to find there, and plain causal attention is the fastest kind.
"""

from dataclasses import dataclass

from ..dataset.corpus import read_corpus
from ..dataset.starter import starter_text
from ..model.settings import redefault
from ..model.tokenizer import Tokenizer
from .algorithm import Stage
from .next_token import NextToken
from .settings import TrainSettings


@dataclass(frozen=True, kw_only=True)
class PretrainSettings(TrainSettings):
    save_weight: str = redefault(TrainSettings, "save_weight", "pretrain")


def prepare(settings: PretrainSettings, tokenizer: Tokenizer) -> NextToken:
    return NextToken(read_corpus(settings, tokenizer, "pretrain", settings.root), settings)


PRETRAIN = Stage("pretrain", PretrainSettings, prepare, reads="pretrain", epochs=1, starter_data=starter_text)
