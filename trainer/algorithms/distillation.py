"""Distillation (Hinton et al. 2015): learn from a teacher's whole distribution over the next token, not only the label.

The data may be plain text or conversations. Teacher and student need the same vocabulary, and nothing else in common.

On-policy distillation (Agarwal et al. 2024) has the student write the replies. So it is corrected in the very states
that its own mistakes lead to, and the data needs only prompts.
"""

import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ...base.errors import UserError
from ...base.settings import setting
from ...dataset.reader import detect_stage
from ...dataset.starter import starter_chats
from ...device.distributed.world import World
from ...device.kernels.cross_entropy import IGNORED, in_chunks
from ...eval.episodes.episode import Episode
from ...eval.statistics import ratio
from ...formats.adapter import fingerprint
from ...formats.lineage import Lineage
from ...formats.lookup import open_model
from ...formats.minimind import find_pth
from ...formats.saved_model import SavedModel
from ...model.batching.batch import DeviceBatch
from ...model.batching.shared_prefix import collate_groups
from ...model.forward import labeled_states
from ...model.language_model import LanguageModel
from ...model.loading import load_saved
from ...model.lora import swapped_adapter
from ...text.messages import with_default_system
from ..algorithm import Evaluation, Loss, MicroBatch, Stage, Step, StepData
from ..data import DataSource, MemoryNeeds, PackedData
from ..rl.data import RlData
from ..rl.on_policy import MeanMetrics, OnPolicy
from ..rl.rollout import to_prefix_group
from ..rl.settings import RlSettings
from ..settings import ModelSettings, OutputSettings, ReplaySettings, TrainSettings
from .sft import NextTokenPrediction

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class DistillSettings(TrainSettings):
    TITLE = "Distillation"
    ALIASES = {"from_weight": "from_student_weight", "teacher": "from_teacher_weight"}
    HAS_BALANCE_LOSS = True

    model: ModelSettings = ModelSettings(from_weight="pretrain")
    rehearsal: ReplaySettings = ReplaySettings()
    output: OutputSettings = OutputSettings(save_weight="distill")
    teacher: str = setting("full_sft", "the model to learn from: a stage name, folder or Hub id")
    alpha: float = setting(0.5, "the weight of the label loss; the KL divergence gets the rest", least=0, most=1)
    temperature: float = setting(
        1.5, "softens both distributions, so that unlikely tokens count more; 1 on-policy", above=0
    )
    kl: str = setting(
        "forward",
        "forward covers all that the teacher might say; reverse, the default on-policy, keeps to its likeliest tokens",
        choices=("forward", "reverse"),
    )
    on_policy: bool = setting(False, "learn from the teacher's predictions in the student's own replies to the prompts")
    max_gen_len: int = setting(256, "on-policy: the maximum length of a reply, in tokens", least=1)
    teacher_system: str | None = setting(None, "on-policy: a system prompt that only the teacher sees")

    def __post_init__(self) -> None:
        super().__post_init__()
        unused = {"alpha", "router_aux_loss_coef"} if self.on_policy else {"max_gen_len", "teacher_system"}
        if ignored := self.changed().keys() & unused:
            raise UserError(f"--{min(ignored)} does not apply with --on_policy {self.on_policy:d}. Leave it out.")
        if self.on_policy:  # It has no dropout, as in reinforcement learning.
            object.__setattr__(self, "lora", RolloutsOnly.of(self).lora)
        if self.model.is_new and not self.model.tokenizer:  # A new student needs the teacher's vocabulary.
            object.__setattr__(self, "model", replace(self.model, tokenizer=self.teacher))

    @classmethod
    def implied_defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        return {"temperature": 1.0, "kl": "reverse"} if values.get("on_policy") else {}

    def inputs(self) -> list[str]:
        return [*super().inputs(), self.teacher]


class RolloutsOnly(RlSettings):
    """The teacher's predictions take the place of a reward."""

    @property
    def default_rewards(self) -> tuple[str, ...]:
        return ()

    @classmethod
    def of(cls, settings: DistillSettings) -> Self:
        return settings.convert(cls, num_generations=1, temperature=1.0)


def distillation_loss(student_logits: Tensor, teacher_logits: Tensor, temperature: float, reverse: bool) -> Tensor:
    """Return KL(teacher || student) per token, or the reverse. The T^2 keeps the gradient's size the same at any T."""
    student = (student_logits / temperature).log_softmax(dim=-1)
    teacher = (teacher_logits / temperature).log_softmax(dim=-1)
    log_p, log_q = (student, teacher) if reverse else (teacher, student)
    return temperature**2 * (log_p.exp() * (log_p - log_q)).sum(dim=-1)


def _checked_teacher(settings: DistillSettings, source: DataSource) -> SavedModel:
    is_pth = find_pth(settings.teacher, settings.output.root)  # A MiniMind file has no tokenizer of its own.
    teacher = open_model(settings.teacher, settings.output.root, settings.model.tokenizer if is_pth else None)
    if teacher.require("text").tokenizer.tokens != source.tokenizer.tokens:
        raise UserError(
            f"The teacher {settings.teacher} has another vocabulary than the student, so their predictions cannot "
            "be compared. Choose one of the same family, or a new student: --from_weight none"
        )
    log.info(f"Teacher: {teacher.config}")
    return teacher.merged()


class DistillationData(PackedData):
    def __init__(self, settings: DistillSettings, source: DataSource) -> None:
        self.teacher = _checked_teacher(settings, source)
        super().__init__(settings, source, detect_stage(source.settings, ("sft", "pretrain")))
        self.size = self.size.depending_on(fingerprint(self.teacher.weights))
        self.needs = MemoryNeeds(other_parameters=self.teacher.config.parameters())

    def trained_lineage(self, lineage: Lineage) -> Lineage:
        return replace(super().trained_lineage(lineage), starter=lineage.starter and self.teacher.lineage.starter)


class Distillation(NextTokenPrediction):
    def __init__(self, settings: DistillSettings, data: DistillationData, model: LanguageModel, world: World) -> None:
        super().__init__(settings, data, model, world)
        self.settings = settings
        self.teacher = load_saved(data.teacher, model.runtime)

    def token_loss(self, hidden: Tensor, tokens: DeviceBatch) -> Tensor:
        with torch.no_grad():
            teacher_hidden = labeled_states(self.teacher, tokens).hidden
        chunk = self.model.runtime.logits_chunk(len(self.model.tokenizer))
        return in_chunks(self._losses, chunk, hidden, teacher_hidden, tokens.labels).sum()

    def _losses(self, hidden: Tensor, teacher_hidden: Tensor, labels: Tensor) -> Tensor:
        settings = self.settings
        logits = self.model.backbone.logits(hidden)
        teacher_logits = self.teacher.backbone.logits(teacher_hidden).detach()
        vocab_size = len(self.model.tokenizer)  # Either embedding table may have spare rows.
        soft_loss = distillation_loss(
            logits[:, :vocab_size],
            teacher_logits[:, :vocab_size],
            settings.temperature,
            settings.kl == "reverse",
        )
        hard_loss = F.cross_entropy(logits, labels, reduction="none")
        return settings.alpha * hard_loss + (1 - settings.alpha) * soft_loss * (labels != IGNORED)


class OnPolicyData(RlData):
    def __init__(self, settings: DistillSettings, source: DataSource) -> None:
        self.teacher = _checked_teacher(settings, source)
        teacher_fingerprint = fingerprint(self.teacher.weights)
        super().__init__(RolloutsOnly.of(settings), source, needs_reference=False, teacher=teacher_fingerprint)
        start = self.reference and fingerprint(self.reference.saved.weights)  # These are the weights under any adapter.
        self.teacher_is_base = bool(settings.lora.lora_rank) and start == teacher_fingerprint
        other_parameters = 0 if self.teacher_is_base else self.teacher.config.parameters()
        (told,) = self.tokenizer.encode_batch([settings.teacher_system or ""])
        length = self.needs.rollout_length + len(told)
        if told and length > (context := self.teacher.config.max_position_embeddings):
            raise UserError(
                f"With --teacher_system the teacher reads up to {length:,} tokens, and its context is {context:,}. "
                "Shorten that, or --max_gen_len."
            )
        self.needs = replace(self.needs, reference=False, other_parameters=other_parameters, rollout_length=length)

    def trained_lineage(self, lineage: Lineage) -> Lineage:
        return replace(super().trained_lineage(lineage), starter=lineage.starter and self.teacher.lineage.starter)


@dataclass(frozen=True)
class TaughtBatch(MicroBatch):
    teacher_hidden: Tensor  # [labels, the teacher's width]


class OnPolicyDistillation(OnPolicy[Episode, TaughtBatch]):
    def __init__(self, settings: DistillSettings, data: OnPolicyData, model: LanguageModel, world: World) -> None:
        super().__init__(RolloutsOnly.of(settings), data, model, world)
        self.settings = settings
        self.teacher = model if data.teacher_is_base else load_saved(data.teacher, model.runtime)

    def prepare_step(self, step: Step) -> StepData[Episode]:
        metrics = MeanMetrics()
        episodes = [episode for (episode,) in self.sample_step(step, metrics)]
        return StepData([episodes], metrics.compute(self.world))

    def collate(self, examples: Sequence[Episode]) -> TaughtBatch:
        runtime = self.model.runtime
        tokens = collate_groups([to_prefix_group([each]) for each in examples], runtime)
        seen = tokens
        if self.settings.teacher_system is not None:
            seen = collate_groups([to_prefix_group([self._as_teacher_sees(each)]) for each in examples], runtime)
        lora = self.model.lora if self.teacher is self.model else None
        self.teacher.backbone.eval()
        with torch.no_grad(), runtime.autocast(), swapped_adapter(lora[0], None) if lora else nullcontext():
            teacher_hidden = labeled_states(self.teacher, seen).hidden
        return TaughtBatch(tokens, tokens.num_labels, teacher_hidden[: tokens.num_labels])

    def loss(self, batch: TaughtBatch) -> Loss:
        return Loss(self._divergences(batch).sum())

    def evaluate(self, batch_size: int) -> Evaluation:
        """Measure the divergence from the teacher per token, in a sampled reply to each held-out prompt."""
        episodes, means = self.sample_held_out(temperature=1), []
        if not self.data.prompts.held_out:
            return Evaluation({}, lambda: str(episodes[0]))
        for start in range(0, len(episodes), batch_size):
            some = episodes[start : start + batch_size]
            with torch.no_grad(), self.model.runtime.autocast():
                parts = self._divergences(self.collate(some)).split([len(each.log_probs) for each in some])
            means += [part.mean().item() for part in parts]
        score = ratio("val_loss", means, [1] * len(means)).beside(self.data.prompts.groups)
        return Evaluation({"val_loss": score.score}, lambda: str(episodes[0]), score)

    def _divergences(self, batch: TaughtBatch) -> Tensor:
        vocab_size, settings = len(self.model.tokenizer), self.settings

        def divergence(hidden: Tensor, teacher_hidden: Tensor) -> Tensor:
            student = self.model.backbone.logits(hidden)[:, :vocab_size]
            teacher = self.teacher.backbone.logits(teacher_hidden).detach()[:, :vocab_size]
            return distillation_loss(student, teacher, settings.temperature, settings.kl == "reverse")

        hidden = labeled_states(self.model, batch.tokens).hidden
        teacher_hidden = F.pad(batch.teacher_hidden, (0, 0, 0, len(hidden) - batch.count))
        return in_chunks(divergence, self.model.runtime.logits_chunk(vocab_size), hidden, teacher_hidden)[: batch.count]

    def _as_teacher_sees(self, episode: Episode) -> Episode:
        """Its own system prompt takes the place of the student's. The sampled tokens stay as they are."""
        turns = [turn for turn in episode.problem.prompt if turn["role"] != "system"]
        prompt = with_default_system(turns, self.settings.teacher_system)
        return replace(
            episode, prompt_ids=self.data.renderer.prompt(prompt, self.data.task.toolbox(episode.problem).schemas)
        )


_OFF_POLICY: Stage[DistillSettings, Any] = Stage(
    name="distill",
    settings=DistillSettings,
    read_data=DistillationData,
    algorithm=Distillation,
    record_type=None,
    starter_data=starter_chats,
)
_ON_POLICY = replace(
    _OFF_POLICY, read_data=OnPolicyData, algorithm=OnPolicyDistillation, record_type="grpo", min_batch_size=8
)
DISTILL = replace(_OFF_POLICY, variants={"on_policy": _ON_POLICY})
