"""Distillation (Hinton et al. 2015): learn from a teacher's whole distribution over the next token, not only the label.

The data may be plain text or conversations. Teacher and student need the same vocabulary, and nothing else in common.
"""

import logging
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ...base.errors import UserError
from ...base.settings import setting
from ...dataset.reader import detect_stage
from ...dataset.starter import starter_chats
from ...device.distributed.world import World
from ...device.kernels.cross_entropy import IGNORED, in_chunks
from ...formats.adapter import fingerprint
from ...formats.lineage import Lineage
from ...formats.lookup import open_model
from ...formats.minimind import find_pth
from ...model.batching.batch import DeviceBatch
from ...model.forward import labeled_states
from ...model.language_model import LanguageModel
from ...model.loading import load_saved
from ..algorithm import Stage
from ..data import DataSource, MemoryNeeds, PackedData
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
    temperature: float = setting(1.5, "softens both distributions, so that unlikely tokens count more", above=0)
    kl: str = setting(
        "forward",
        "forward covers all that the teacher might say; reverse keeps to its likeliest tokens",
        choices=("forward", "reverse"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.model.is_new and not self.model.tokenizer:  # A new student needs the teacher's vocabulary.
            object.__setattr__(self, "model", replace(self.model, tokenizer=self.teacher))

    def inputs(self) -> list[str]:
        return [*super().inputs(), self.teacher]


def distillation_loss(student_logits: Tensor, teacher_logits: Tensor, temperature: float, reverse: bool) -> Tensor:
    """Return KL(teacher || student) per token, or the reverse. The T^2 keeps the gradient's size the same at any T."""
    student = (student_logits / temperature).log_softmax(dim=-1)
    teacher = (teacher_logits / temperature).log_softmax(dim=-1)
    log_p, log_q = (student, teacher) if reverse else (teacher, student)
    return temperature**2 * (log_p.exp() * (log_p - log_q)).sum(dim=-1)


class DistillationData(PackedData):
    def __init__(self, settings: DistillSettings, source: DataSource) -> None:
        is_pth = find_pth(settings.teacher, settings.output.root)  # A MiniMind file has no tokenizer of its own.
        teacher = open_model(settings.teacher, settings.output.root, settings.model.tokenizer if is_pth else None)
        self.teacher = teacher.require("text").merged()
        if self.teacher.tokenizer.tokens != source.tokenizer.tokens:
            raise UserError(
                f"The teacher {settings.teacher} has another vocabulary than the student, so their predictions cannot "
                "be compared. Choose one of the same family, or a new student: --from_weight none"
            )
        super().__init__(settings, source, detect_stage(source.settings, ("sft", "pretrain")))
        self.size = self.size.depending_on(fingerprint(self.teacher.weights))
        self.needs = MemoryNeeds(other_parameters=self.teacher.config.parameters())
        log.info(f"Teacher: {self.teacher.config}")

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
            logits[:, :vocab_size], teacher_logits[:, :vocab_size], settings.temperature, settings.kl == "reverse"
        )
        hard_loss = F.cross_entropy(logits, labels, reduction="none")
        return settings.alpha * hard_loss + (1 - settings.alpha) * soft_loss * (labels != IGNORED)


DISTILL = Stage(
    name="distill",
    settings=DistillSettings,
    read_data=DistillationData,
    algorithm=Distillation,
    record_type=None,
    starter_data=starter_chats,
)
