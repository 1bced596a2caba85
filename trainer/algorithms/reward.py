"""A reward model (Ouyang et al. 2022): one score for a whole reply, learned from which of two was preferred.

It is saved as a transformers sequence classifier, and gives the same scores there.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from ...dataset.labeled import reward_group
from ...dataset.starter import starter_pairs
from ...dataset.tokenizing import TokenizedRecord
from ...device.distributed.world import World
from ...model.batching.shared_prefix import PrefixGroup, collate_groups
from ...model.forward import forward_in_batches, labeled_scores
from ...model.language_model import LanguageModel
from ...text.renderer import Renderer
from ..algorithm import Algorithm, Evaluation, Loss, MicroBatch, Stage, Step, StepData
from ..data import RecordData
from ..settings import OutputSettings, TrainSettings


@dataclass(frozen=True, kw_only=True)
class RewardSettings(TrainSettings):
    output: OutputSettings = OutputSettings(save_weight="reward")


def bradley_terry_loss(rewards: Tensor) -> Tensor:
    """Return -log P(chosen beats rejected) from rewards [pairs, 2], chosen first (Bradley and Terry 1952)."""
    return -F.logsigmoid(rewards[:, 0] - rewards[:, 1])


class RewardModeling(Algorithm[TokenizedRecord, MicroBatch]):
    def __init__(self, settings: RewardSettings, data: RecordData, model: LanguageModel, world: World) -> None:
        self.data = data
        self.model = model
        self.renderer = Renderer(data.tokenizer)

    def prepare_step(self, step: Step) -> StepData[TokenizedRecord]:
        return StepData(updates=[self.data.train.records(step.indices)])

    def collate(self, examples: Sequence[TokenizedRecord]) -> MicroBatch:
        return MicroBatch(collate_groups(self._groups(examples), self.model.runtime), count=len(examples))

    def loss(self, batch: MicroBatch) -> Loss:
        rewards = labeled_scores(self.model, batch.tokens).view(-1, 2)
        return Loss(bradley_terry_loss(rewards).sum())

    def evaluate(self, batch_size: int) -> Evaluation:
        if not self.data.held_out:
            return Evaluation({}, self._sample)
        rewards = forward_in_batches(self.model, self._groups(self.data.held_out), labeled_scores).view(-1, 2)
        score = self.data.ranking_score(rewards[:, 0] - rewards[:, 1])
        metrics = {"val_loss": bradley_terry_loss(rewards).mean().item(), "accuracy": score.score}
        return Evaluation(metrics, self._sample, score)

    def _sample(self) -> str:
        """Return both replies of one pair, each with its score."""
        pair = self.data.sample_record
        (group,) = self._groups([pair])
        rewards = forward_in_batches(self.model, [group], labeled_scores).tolist()
        parts = []
        for side, reward, completion in zip(("chosen", "rejected"), rewards, group.completions, strict=True):
            reply = self.data.tokenizer.decode([*group.prefix, *completion.input_ids][pair.prompt_len :])
            parts.append(f"[{side} {reward:+.2f}] {reply[:100]}")
        return " ".join(parts)

    def _groups(self, pairs: Sequence[TokenizedRecord]) -> list[PrefixGroup]:
        return [reward_group(pair, self.data.seq_len, self.renderer) for pair in pairs]


REWARD = Stage(
    name="reward",
    settings=RewardSettings,
    read_data=partial(RecordData, record_type="dpo"),
    algorithm=RewardModeling,
    record_type="dpo",
    task="reward",
    min_batch_size=8,
    learning_rate_scale=0.3,
    starter_data=starter_pairs,
)
