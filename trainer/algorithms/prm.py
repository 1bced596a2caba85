"""A process reward model (Lightman et al. 2023): at the end of each step of a solution, is that step correct?

Each step is followed by a line break, and scored at its last token. It is saved as a transformers token classifier.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...base.errors import UserError
from ...dataset.labeled import step_labels, steps_group
from ...dataset.starter import starter_solutions
from ...dataset.tokenizing import TokenizedRecord
from ...device.distributed.world import World
from ...eval.statistics import ratio, roc_auc, wins
from ...eval.trivial import CONSTANT
from ...model.batching.shared_prefix import PrefixGroup, collate_groups
from ...model.forward import forward_in_batches, labeled_scores
from ...model.language_model import LanguageModel
from ..algorithm import Algorithm, Evaluation, Loss, MicroBatch, Stage, Step, StepData
from ..data import DataSource, RecordData
from ..settings import OutputSettings, TrainSettings

SAMPLE_STEPS = 6


@dataclass(frozen=True, kw_only=True)
class PrmSettings(TrainSettings):
    output: OutputSettings = OutputSettings(save_weight="prm")


def step_loss(scores: Tensor, labels: Tensor) -> Tensor:
    """Return the binary cross-entropy of each step. `scores` are the log-odds that it is correct."""
    return F.binary_cross_entropy_with_logits(scores, labels.float(), reduction="none")


def read_solutions(settings: PrmSettings, source: DataSource) -> RecordData:
    """Read the data, and check that it has both correct and wrong steps."""
    data = RecordData(settings, source, "prm")
    classes: set[int] = set()
    for index in range(len(data.train)):
        classes.update(step_labels(data.train.records([index]), data.seq_len).tolist())
        if len(classes) == 2:
            return data
    raise UserError(
        f"The steps to train on are of only one class: all within --max_seq_len {data.seq_len} are "
        f"{'right' if 1 in classes else 'wrong'}. Give solutions with both right and wrong steps."
    )


class ProcessRewardModeling(Algorithm[TokenizedRecord, MicroBatch]):
    def __init__(self, settings: PrmSettings, data: RecordData, model: LanguageModel, world: World) -> None:
        self.data = data
        self.model = model

    def prepare_step(self, step: Step) -> StepData[TokenizedRecord]:
        return StepData(updates=[self.data.train.records(step.indices)])

    def collate(self, examples: Sequence[TokenizedRecord]) -> MicroBatch:
        tokens = collate_groups(self._groups(examples), self.model.runtime)
        return MicroBatch(tokens, count=tokens.num_labels)

    def loss(self, batch: MicroBatch) -> Loss:
        scores = labeled_scores(self.model, batch.tokens)
        return Loss(step_loss(scores, batch.tokens.labels[: batch.count]).sum())

    def evaluate(self, batch_size: int) -> Evaluation:
        if not self.data.held_out:
            return Evaluation({}, self._sample)
        scores = forward_in_batches(self.model, self._groups(self.data.held_out), labeled_scores)
        labels = step_labels(self.data.held_out, self.data.seq_len)
        losses = step_loss(scores, labels)
        metrics = {
            "val_loss": losses.mean().item(),
            "accuracy": fmean(wins(torch.where(labels.bool(), scores, -scores))),
        }
        if auc := roc_auc(scores.numpy(), labels.numpy()):
            metrics["auc"] = auc.score
        counts = [len(step_labels([solution], self.data.seq_len)) for solution in self.data.held_out]
        # Giving every step the share of correct ones as its probability needs no model.
        blind_losses = step_loss(labels.float().mean().logit(1e-6).expand(len(labels)), labels)
        totals, blind = ([float(steps.sum()) for steps in each.split(counts)] for each in (losses, blind_losses))
        score = ratio("val_loss", totals, counts).beside(self.data.held_out_groups, {CONSTANT: blind})
        return Evaluation(metrics, self._sample, score)

    def _sample(self) -> str:
        """Return the first steps of one solution, each with the probability that it is correct."""
        solution = self.data.sample_record
        ends = np.flatnonzero(list(solution.loss_mask[: self.data.seq_len])) + 1
        probabilities = forward_in_batches(self.model, self._groups([solution]), labeled_scores).sigmoid().tolist()
        return " ".join(
            f"{self.data.tokenizer.decode(solution.ids[start:end])[-70:]} [{probability:.0%}]"
            for start, end, probability in zip([0, *ends], ends, probabilities[:SAMPLE_STEPS], strict=False)
        )

    def _groups(self, solutions: Sequence[TokenizedRecord]) -> list[PrefixGroup]:
        return [steps_group(solution, self.data.seq_len) for solution in solutions]


PRM = Stage(
    name="prm",
    settings=PrmSettings,
    read_data=read_solutions,
    algorithm=ProcessRewardModeling,
    record_type="prm",
    task="steps",
    min_batch_size=8,
    learning_rate_scale=0.3,
    starter_data=starter_solutions,
)
