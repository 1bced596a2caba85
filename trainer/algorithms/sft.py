"""Supervised fine-tuning: predict the assistant's turns of conversations (Ouyang et al. 2022).

The loss is the cross-entropy of the next token. Only a reply's own tokens and the one that ends it have labels, so the
model learns to answer and then to stop. Conversations are packed side by side, and attention stays inside each.
What they all begin with, such as a system prompt, is computed once for a micro-batch (`dataset/packing.py`).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from ...base.errors import UserError
from ...base.settings import setting
from ...dataset.packing import ChatRows
from ...dataset.starter import starter_chats
from ...device.distributed.world import World
from ...eval.exact_answers import held_out_answers
from ...eval.likelihood import general_bits_per_byte, likelihood_metrics, record_totals
from ...eval.statistics import Score, ratio
from ...model.batching.batch import DeviceBatch
from ...model.experts import balance_loss
from ...model.forward import labeled_states, next_token_loss
from ...model.language_model import LanguageModel
from ..algorithm import Algorithm, Evaluation, Loss, MicroBatch, Stage, Step, StepData, prompt_ending, sample_reply
from ..data import ChatData, PackedData
from ..settings import ModelSettings, OutputSettings, ReplaySettings, TrainSettings

BALANCE_WEIGHT = 0.01  # Fedus et al. 2021


@dataclass(frozen=True, kw_only=True)
class SftSettings(TrainSettings):
    TITLE = "Supervised fine-tuning"
    HAS_BALANCE_LOSS = True

    model: ModelSettings = ModelSettings(from_weight="pretrain")
    output: OutputSettings = OutputSettings(save_weight="full_sft")
    rehearsal: ReplaySettings = ReplaySettings()
    share_prefix: bool = setting(
        True, "compute the tokens that begin every conversation once per micro-batch, if they are a fifth of the data"
    )
    stop_when_learned: bool | None = setting(
        None, "stop once the model gives back every row; by default unless --epochs or --max_steps is given"
    )
    val_samples: int | None = setting(
        None, "validate on this many held-out conversations; by default all, or fewer if --minutes is short", least=1
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stop_when_learned and self.performance.shard:
            raise UserError("--stop_when_learned cannot check a sharded model. Leave out one of them.")


class NextTokenPrediction(Algorithm[int, MicroBatch]):
    """Minimize -log p(label). An example is the index of a packed sequence."""

    def __init__(self, settings: TrainSettings, data: PackedData, model: LanguageModel, world: World) -> None:
        self.data = data
        self.model = model
        self.bears_rounding = not model.backbone.config.num_experts  # A router would choose other experts.
        asked = settings.optimization.router_aux_loss_coef
        self.balance_weight = BALANCE_WEIGHT if asked is None else asked

    def prepare_step(self, step: Step) -> StepData[int]:
        return StepData(updates=[step.indices])

    def collate(self, examples: Sequence[int]) -> MicroBatch:
        tokens = self.data.train.batch(examples).to(self.model.runtime)
        return MicroBatch(tokens, count=tokens.num_labels)

    def loss(self, batch: MicroBatch) -> Loss:
        tokens = batch.tokens
        hidden, routing = labeled_states(self.model, tokens)  # hidden: [labels, width]
        loss = self.token_loss(hidden, tokens)
        if routing is not None:  # A mixture of experts also pays for loading its experts unevenly.
            imbalance = balance_loss(routing, tokens.attention_mask, self.model.backbone.config.num_experts_per_tok)
            loss = loss + self.balance_weight * (imbalance * tokens.labels_per_row).sum()
        return Loss(loss)

    def token_loss(self, hidden: Tensor, tokens: DeviceBatch) -> Tensor:
        """Return `F.cross_entropy(logits, labels, reduction="sum")`, without holding all the logits."""
        return next_token_loss(self.model, hidden, tokens.labels)

    def evaluate(self, batch_size: int) -> Evaluation:
        # One passage may be all that is held out of a text, so its rows are what a verdict counts.
        totals = record_totals(self.model, self.data.held_out, batch_size, by_row=not self.data.corpus.is_chat)
        return Evaluation(likelihood_metrics(totals), self._sample, self._loss_score(totals))

    def _loss_score(self, totals: Tensor) -> Score | None:
        return ratio("val_loss", totals[:, 0], totals[:, 1]).beside(self.data.held_out_groups) if len(totals) else None

    def _sample(self) -> str:
        """Return the reply to a held-out prompt, or what follows the first words of a held-out passage."""
        rows = self.data.held_out if len(self.data.held_out) else self.data.train
        if isinstance(rows, ChatRows):
            (record,) = rows.part.records([rows.order[0]])
            return sample_reply(self.model, record.ids[: record.prompt_len])
        return sample_reply(self.model, rows.batch([0]).input_ids[0, : min(8, rows.length // 2)].tolist())


class SupervisedFineTuning(NextTokenPrediction):
    """It validates short answers by exact match too, and measures what the model forgets of general text."""

    def __init__(self, settings: SftSettings, data: ChatData, model: LanguageModel, world: World) -> None:
        super().__init__(settings, data, model, world)
        self.answers = None
        if data.exact_answers and len(data.held_out) and not settings.performance.shard:  # A shard cannot generate.
            assert isinstance(data.held_out, ChatRows)
            self.answers = held_out_answers(data.corpus.train, data.held_out, data.tokenizer, data.exact_answers)
        self.knows_general_text = not (settings.model.is_new or model.lineage.starter)

    def evaluate(self, batch_size: int) -> Evaluation:
        totals = record_totals(self.model, self.data.held_out, batch_size)
        metrics = likelihood_metrics(totals)
        if metrics and self.knows_general_text:
            metrics["general_bpb"] = general_bits_per_byte(self.model)
        if self.answers is None:
            return Evaluation(metrics, self._sample, self._loss_score(totals))
        matches, replies, score = self.answers.measure(self.model, nats=totals[:, 0])
        prompt, expected = self.answers.prompts[0], self.answers.expected[0]
        sample = f"{prompt_ending(self.model, prompt)} ▸{replies[0]}  (expected: {expected})"
        rated = partial(self.answers.rated, self.model, replies, score)
        return Evaluation(
            metrics | matches, lambda: sample, score.beside(self.data.held_out_groups, score.trivial), rated
        )


SFT = Stage(
    name="sft",
    settings=SftSettings,
    read_data=lambda settings, source: ChatData(settings, source, settings.share_prefix),
    algorithm=SupervisedFineTuning,
    record_type="sft",
    epochs=2,
    starter_data=starter_chats,
    starter_settings={"epochs": 1, "batch_size": 4},
)
