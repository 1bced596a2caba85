"""Check a teacher, and measure how far the student's predictions are from its."""

import logging

from torch import Tensor

from ....base.errors import UserError
from ....formats.lookup import open_model
from ....formats.minimind import find_pth
from ....formats.saved_model import SavedModel
from ....model.language_model import LanguageModel
from ...data import DataSource
from .settings import DistillSettings

log = logging.getLogger(__name__)


def open_checked_teacher(settings: DistillSettings, source: DataSource) -> SavedModel:
    is_pth = find_pth(settings.teacher, settings.output.root)  # A MiniMind file has no tokenizer of its own.
    teacher = open_model(settings.teacher, settings.output.root, settings.model.tokenizer if is_pth else None)
    if teacher.require("text").tokenizer.tokens != source.tokenizer.tokens:
        raise UserError(
            f"The teacher {settings.teacher} has another vocabulary than the student, so their predictions cannot "
            "be compared. Choose one of the same family, or a new student: --from_weight none"
        )
    log.info(f"Teacher: {teacher.config}")
    return teacher.merged()


def distillation_loss(student_logits: Tensor, teacher_logits: Tensor, temperature: float, reverse: bool) -> Tensor:
    """Return KL(teacher || student) per token, or the reverse. The T^2 keeps the gradient's size the same at any T."""
    student = (student_logits / temperature).log_softmax(dim=-1)
    teacher = (teacher_logits / temperature).log_softmax(dim=-1)
    log_p, log_q = (student, teacher) if reverse else (teacher, student)
    return temperature**2 * (log_p.exp() * (log_p - log_q)).sum(dim=-1)


def divergence(logits: Tensor, teacher: LanguageModel, teacher_hidden: Tensor, settings: DistillSettings) -> Tensor:
    """Return the loss for each of the student's `logits`. Either embedding table may have spare rows."""
    vocab_size = len(teacher.tokenizer)
    teacher_logits = teacher.backbone.logits(teacher_hidden).detach()[:, :vocab_size]
    return distillation_loss(logits[:, :vocab_size], teacher_logits, settings.temperature, settings.kl == "reverse")
