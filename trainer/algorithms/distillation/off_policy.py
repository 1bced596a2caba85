"""Distillation on the data's own tokens (Hinton et al. 2015), which may be plain text or conversations."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ....dataset.reader import detect_stage
from ....device.distributed.world import World
from ....device.kernels.cross_entropy import IGNORED, in_chunks
from ....formats.adapter import fingerprint
from ....formats.lineage import Lineage
from ....model.batching.batch import DeviceBatch
from ....model.forward import labeled_states
from ....model.language_model import LanguageModel
from ....model.loading import load_saved
from ...data import DataSource, MemoryNeeds, PackedData
from ..sft import NextTokenPrediction
from .settings import DistillSettings
from .teacher import divergence, open_checked_teacher


class DistillationData(PackedData):
    def __init__(self, settings: DistillSettings, source: DataSource) -> None:
        self.teacher = open_checked_teacher(settings, source)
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
        soft_loss = divergence(logits, self.teacher, teacher_hidden, settings)
        hard_loss = F.cross_entropy(logits, labels, reduction="none")
        return settings.alpha * hard_loss + (1 - settings.alpha) * soft_loss * (labels != IGNORED)
