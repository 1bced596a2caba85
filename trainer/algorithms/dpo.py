"""Direct preference optimization (Rafailov et al. 2023): make the chosen reply likelier than the rejected one.

Each reply's log-probability is measured against the reference model's, which is the model that the run started from.
SimPO (Meng et al. 2024) has no reference model, and compares the replies' mean log-probabilities per token.

A margin can grow while both replies become less likely, and the model then writes what marks the chosen ones and little
else. So a small next-token loss on the chosen reply is added (Pang et al. 2024).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...base.errors import UserError
from ...base.settings import setting
from ...dataset.starter import starter_pairs
from ...dataset.tokenizing import TokenizedRecord
from ...device.distributed.world import World
from ...eval.evidence import Watched
from ...model.batching.shared_prefix import PrefixGroup, collate_groups
from ...model.forward import completion_log_probs, forward_in_batches
from ...model.language_model import LanguageModel
from ..algorithm import Algorithm, Evaluation, Loss, MicroBatch, Stage, Step, StepData, sample_reply
from ..data import DataSource, MemoryNeeds, RecordData
from ..reference import PairReference, Reference
from ..settings import OutputSettings, ReplaySettings, TrainSettings

# These are the SimPO authors' beta for base models, and the ratio of gamma to beta that they advise starting from.
SIMPO_BETA = 2.0
SIMPO_GAMMA_BETA_RATIO = 0.5
SIMPO_SFT_WEIGHT = 0.5  # Nothing else holds the model, since there is no reference.


@dataclass(frozen=True, kw_only=True)
class DpoSettings(TrainSettings):
    TITLE = "DPO"

    rehearsal: ReplaySettings = ReplaySettings()
    output: OutputSettings = OutputSettings(save_weight="dpo")
    loss_type: str = setting(
        "dpo",
        "ipo pulls the margin to a target, where dpo pushes it ever higher; simpo needs no reference model",
        choices=("dpo", "ipo", "simpo"),
    )
    beta: float = setting(
        0.1,
        "a higher value keeps the model closer to the reference model. "
        f"For simpo it scales the rewards, and is {SIMPO_BETA:g} by default",
        above=0,
    )
    simpo_gamma: float | None = setting(
        None, f"simpo's target reward margin; {SIMPO_GAMMA_BETA_RATIO:g} times --beta by default", least=0
    )
    label_smoothing: float = setting(0.0, "the fraction of pairs that you believe are mislabeled", least=0, most=0.49)
    sft_weight: float = setting(
        0.1,
        f"the weight of a next-token loss on the chosen reply, which keeps replies to the point; {SIMPO_SFT_WEIGHT:g} "
        "by default for simpo",
        least=0,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.label_smoothing and self.loss_type == "ipo":
            raise UserError("--label_smoothing is for --loss_type dpo and simpo. Leave it out with ipo.")
        if self.simpo_gamma is not None and self.loss_type != "simpo":
            raise UserError("--simpo_gamma applies only to SimPO. Add --loss_type simpo, or leave it out.")

    @classmethod
    def implied_defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {"beta": SIMPO_BETA, "sft_weight": SIMPO_SFT_WEIGHT} if values.get("loss_type") == "simpo" else {}

    @property
    def target_margin(self) -> float:
        """SimPO's gamma, with its default filled in."""
        return SIMPO_GAMMA_BETA_RATIO * self.beta if self.simpo_gamma is None else self.simpo_gamma


def margins(log_probs: Tensor, ref_log_probs: Tensor) -> Tensor:
    """Return how much more the policy prefers each chosen reply than the reference does.

    Both are [pairs, 2], chosen first, and summed over the reply. Averaging them is a different objective.
    """
    chosen, rejected = (log_probs - ref_log_probs).unbind(dim=1)
    return chosen - rejected


def dpo_loss(margin: Tensor, beta: float, smoothing: float = 0) -> Tensor:
    """Return the loss of Rafailov et al. 2023, eq. 7, for each pair. Label smoothing is from Mitchell 2023."""
    return -(1 - smoothing) * F.logsigmoid(beta * margin) - smoothing * F.logsigmoid(-beta * margin)


def ipo_loss(margin: Tensor, beta: float) -> Tensor:
    """Return the loss of Azar et al. 2023, eq. 17, for each pair."""
    return (margin - 1 / (2 * beta)) ** 2


def simpo_margins(log_probs: Tensor, lengths: Tensor) -> Tensor:
    """Return how much higher each chosen reply's mean log-probability per token is than the rejected one's.

    Both are [pairs, 2], chosen first. The log-probabilities are summed over the reply, and `lengths` counts its tokens.
    """
    chosen, rejected = (log_probs / lengths).unbind(dim=1)
    return chosen - rejected


def simpo_loss(margin: Tensor, beta: float, gamma: float, smoothing: float = 0) -> Tensor:
    """Return the loss of Meng et al. 2024, eq. 6, for each pair. Label smoothing is as in the authors' code."""
    logits = beta * margin - gamma
    return -(1 - smoothing) * F.logsigmoid(logits) - smoothing * F.logsigmoid(-logits)


class PreferenceData(RecordData):
    """The pairs, and the reference model if the loss has one."""

    def __init__(self, settings: DpoSettings, source: DataSource) -> None:
        self.reference = None if settings.loss_type == "simpo" else Reference(settings)
        super().__init__(settings, source, "dpo")
        self.watched = [Watched(pair.ids[: pair.prompt_len]) for pair in self.held_out[:10]]
        if self.reference:
            self.size = self.size.depending_on(self.reference.fingerprint)
            self.needs = MemoryNeeds(reference=True)


class Pair(NamedTuple):
    record: TokenizedRecord
    ref_log_probs: Tensor | None  # [2], or None without a reference model.


@dataclass(frozen=True)
class PairBatch(MicroBatch):
    ref_log_probs: Tensor | None  # [pairs, 2]
    lengths: Tensor  # [pairs, 2], the number of labeled tokens in each reply.


class Dpo(Algorithm[Pair, PairBatch]):
    def __init__(self, settings: DpoSettings, data: PreferenceData, model: LanguageModel, world: World) -> None:
        self.settings = settings
        self.data = data
        self.model = model
        seed = settings.optimization.seed
        self.reference = PairReference(data.reference, data, model, seed) if data.reference else None

    def prepare_step(self, step: Step) -> StepData[Pair]:
        records = self.data.train.records(step.indices)
        ref_log_probs = self.reference.step_log_probs(step) if self.reference else [None] * len(records)
        return StepData(updates=[[Pair(*pair) for pair in zip(records, ref_log_probs, strict=True)]])

    def collate(self, examples: Sequence[Pair]) -> PairBatch:
        runtime = self.model.runtime
        groups = self.data.likelihood_groups([pair.record for pair in examples])
        ref_log_probs = [pair.ref_log_probs for pair in examples if pair.ref_log_probs is not None]
        return PairBatch(
            tokens=collate_groups(groups, runtime),
            count=len(examples),
            ref_log_probs=runtime.put(torch.stack(ref_log_probs)) if self.reference else None,
            lengths=runtime.put(_reply_lengths(groups)),
        )

    def loss(self, batch: PairBatch) -> Loss:
        log_probs = completion_log_probs(self.model, batch.tokens).view(-1, 2)
        preference = self._pair_losses(log_probs, batch.ref_log_probs, batch.lengths).sum()
        sft = -(log_probs[:, 0] / batch.lengths[:, 0]).sum()
        # This adds the gradient and not the value, which is logged apart. So DPO's own loss still starts at ln 2.
        return Loss(preference + self.settings.sft_weight * (sft - sft.detach()), {"sft_loss": sft})

    def _margins(self, log_probs: Tensor, ref_log_probs: Tensor | None, lengths: Tensor) -> Tensor:
        """Return the chosen reply's implicit reward minus the rejected one's, before it is scaled by beta."""
        if self.settings.loss_type == "simpo":
            return simpo_margins(log_probs, lengths)
        assert ref_log_probs is not None
        return margins(log_probs, ref_log_probs)

    def _pair_losses(self, log_probs: Tensor, ref_log_probs: Tensor | None, lengths: Tensor) -> Tensor:
        settings = self.settings
        margin = self._margins(log_probs, ref_log_probs, lengths)
        if settings.loss_type == "simpo":
            return simpo_loss(margin, settings.beta, settings.target_margin, settings.label_smoothing)
        if settings.loss_type == "ipo":
            return ipo_loss(margin, settings.beta)
        return dpo_loss(margin, settings.beta, settings.label_smoothing)

    def evaluate(self, batch_size: int) -> Evaluation:
        if not self.data.held_out:
            return Evaluation({}, self._sample)
        groups = self.data.likelihood_groups(self.data.held_out)
        lengths = _reply_lengths(groups)
        ref_log_probs = self.reference.held_out_log_probs if self.reference else None
        log_probs = forward_in_batches(self.model, groups, completion_log_probs).view(-1, 2)
        reward_margins = self.settings.beta * self._margins(log_probs, ref_log_probs, lengths)
        score = self.data.ranking_score(reward_margins)
        metrics = {
            "val_loss": self._pair_losses(log_probs, ref_log_probs, lengths).mean().item(),
            "accuracy": score.score,
            "margin": reward_margins.mean().item(),
        }
        return Evaluation(metrics, self._sample, score)

    def _sample(self) -> str:
        pair = self.data.sample_record
        return sample_reply(self.model, pair.ids[: pair.prompt_len])


def _reply_lengths(groups: Sequence[PrefixGroup]) -> Tensor:
    """Return the number of labeled tokens in each reply [pairs, 2]. One that was truncated to nothing counts as 1."""
    return torch.tensor([[reply.num_labels for reply in group.completions] for group in groups]).clamp(min=1)


DPO = Stage(
    name="dpo",
    settings=DpoSettings,
    read_data=PreferenceData,
    algorithm=Dpo,
    record_type="dpo",
    min_batch_size=8,
    learning_rate_scale=0.05,
    lora_learning_rate_scale=0.5,
    starter_data=starter_pairs,
)
