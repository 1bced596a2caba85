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
    corpus = read_corpus(settings, tokenizer, chats=False, save_dir=settings.root)
    # Attention's cost grows with the row, and only long runs learn to use more than a few hundred tokens of context.
    length = 256 if corpus.train.records["length"].sum() < 50_000_000 else 512
    return NextToken(corpus, settings.max_seq_len or length, settings)


PRETRAIN = Stage("pretrain", PretrainSettings, prepare, epochs=1, starter_data=starter_text)
