"""Next-token prediction, the objective of both pretraining and supervised fine-tuning: minimise -log p(label)."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from ..dataset.corpus import Corpus
from ..dataset.packing import Batch
from ..eval.likelihood import Labelled, labelled_states, measure_likelihood
from ..model.experts import balance_loss
from ..model.folder import LanguageModel
from ..model.lineage import Lineage
from ..model.loss import IGNORED, cross_entropy_sum
from .algorithm import Algorithm, DataSize
from .progress import sample_reply
from .settings import TrainSettings

BALANCE_WEIGHT = 0.01  # Fedus et al. 2021


class NextToken(Algorithm[Batch]):
    def __init__(self, corpus: Corpus, settings: TrainSettings) -> None:
        length = settings.max_seq_len or corpus.fitting_length()
        self.corpus, self.tokenizer = corpus, corpus.tokenizer
        self.train, self.held_out = corpus.rows(length, settings.seed)
        self.data = DataSize(len(self.train), length, self.train.tokens, corpus.fingerprint, length)
        self.balance_weight = BALANCE_WEIGHT if settings.router_aux_loss_coef is None else settings.router_aux_loss_coef

    def batch(self, model: LanguageModel, rows: Sequence[int]) -> Batch:
        return self.train.batch(rows)

    def loss(self, model: LanguageModel, batch: Batch) -> Tensor:
        states, runtime = labelled_states(model, batch), model.runtime
        loss, routing = self.token_loss(model, batch, states), states.routing
        if routing is None:
            return loss
        balance = balance_loss(routing, runtime.put(batch.documents > 0), model.transformer.config.num_experts_per_tok)
        labels_per_row = runtime.put((batch.labels != IGNORED).sum(dim=1))
        return loss + self.balance_weight * (balance * labels_per_row).sum()

    def token_loss(self, model: LanguageModel, batch: Batch, states: Labelled) -> Tensor:
        head = model.transformer.head
        return cross_entropy_sum(states.hidden, head, states.labels, model.runtime.logits_chunk(len(head)))

    def evaluate(self, model: LanguageModel, batch_size: int) -> dict[str, float]:
        return measure_likelihood(model, self.held_out, batch_size)

    def sample(self, model: LanguageModel) -> str:
        """The reply to a held-out prompt, or what follows the first words of a held-out passage."""
        batch = (self.held_out if len(self.held_out) else self.train).batch([0])
        first_reply = int((batch.labels[0] != IGNORED).nonzero()[0]) + 1
        lead = first_reply if self.corpus.chats else min(8, batch.ids.size(1) // 2)
        return sample_reply(model, batch.ids[0, :lead].tolist())

    def teaches(self, lineage: Lineage) -> Lineage:
        tools = self.corpus.tally.tools
        return replace(lineage, chats=lineage.chats or self.corpus.chats, tools=sorted({*lineage.tools, *tools}))
