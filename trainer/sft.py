"""Supervised fine-tuning: predict the assistant's turns of conversations (Ouyang et al. 2022).

Only a reply's own tokens and the one that ends it are labels, so the model learns to answer and then to stop.
Conversations are packed side by side into rows, and attention stays inside each.
"""

import logging
from dataclasses import dataclass

from ..dataset.corpus import Corpus, read_corpus
from ..dataset.starter import starter_chats
from ..model.renderer import Renderer, with_our_template
from ..model.settings import redefault
from ..model.tokenizer import Tokenizer
from .algorithm import Stage
from .next_token import NextToken
from .pretrain import PRETRAIN
from .settings import TrainSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class SftSettings(TrainSettings):
    from_weight: str = redefault(TrainSettings, "from_weight", "pretrain")
    save_weight: str = redefault(TrainSettings, "save_weight", "full_sft")


def prepare(settings: TrainSettings, tokenizer: Tokenizer) -> NextToken:
    corpus = read_chats(settings, tokenizer)
    return NextToken(corpus, settings.max_seq_len or corpus.fitting_length(), settings)


def read_chats(settings: TrainSettings, tokenizer: Tokenizer) -> Corpus:
    """With the model's own chat template, unless that would drop a part of the data."""
    problem = "has no chat template"
    if tokenizer.template:
        corpus, renderer = read_corpus(settings, tokenizer, chats=True, save_dir=settings.root), Renderer(tokenizer)
        if corpus.notes["tools"] and not renderer.shows_tools:
            problem = "has a chat template that drops the tools in this data"
        elif corpus.notes["reasoning"] and not renderer.shows_reasoning:
            problem = "has a chat template that drops the reasoning in this data"
        else:
            return corpus
    log.warning(f"The model {problem}, so it is trained and saved with Kindling's template.")
    return read_corpus(settings, with_our_template(tokenizer), chats=True, save_dir=settings.root)


SFT = Stage(
    "sft", SftSettings, prepare, epochs=2, starter_data=starter_chats, starter_settings={"epochs": 1}, parent=PRETRAIN
)
