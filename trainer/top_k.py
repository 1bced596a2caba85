"""A teacher's likeliest tokens stand for its whole distribution, so it need not stay in memory while it is matched."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..device.kernels.cross_entropy import in_chunks
from ..model.batching.batch import DeviceBatch
from ..model.forward import labeled_states
from ..model.language_model import LanguageModel


def top_k_loss(logits: Tensor, tokens: Tensor, probabilities: Tensor) -> Tensor:
    """Return KL(teacher || model) at each position, over the teacher's `tokens` and one class for all others."""
    log_q = logits.log_softmax(dim=-1).gather(-1, tokens)  # [positions, k]
    log_q = torch.cat([log_q, (1 - log_q.exp().sum(-1, keepdim=True)).clamp(min=1e-6).log()], dim=-1)
    p = torch.cat([probabilities, (1 - probabilities.sum(-1, keepdim=True)).clamp(min=0)], dim=-1)
    return (torch.xlogy(p, p) - p * log_q).sum(dim=-1)


def likeliest(model: LanguageModel, batch: DeviceBatch, k: int) -> Tensor:
    """Return the likeliest tokens at each labeled position and their probabilities, as [labels, 2, k]."""
    hidden = labeled_states(model, batch).hidden[: batch.num_labels]
    chunks = hidden.split(model.runtime.logits_chunk(len(model.backbone.head)))
    tops = [model.backbone.logits(chunk).softmax(dim=-1).topk(min(k, len(model.backbone.head))) for chunk in chunks]
    return torch.cat([torch.stack([top.indices.float(), top.values], dim=1) for top in tops])


def divergences(model: LanguageModel, batch: DeviceBatch, targets: Tensor) -> Tensor:
    """Return the `top_k_loss` at each labeled position, given what `likeliest` returned for the teacher."""

    def of_chunk(hidden: Tensor, targets: Tensor) -> Tensor:
        return top_k_loss(model.backbone.logits(hidden), targets[:, 0].long(), targets[:, 1])

    hidden = labeled_states(model, batch).hidden
    padded = F.pad(targets, (0, 0, 0, 0, 0, len(hidden) - len(targets)))
    return in_chunks(of_chunk, model.runtime.logits_chunk(len(model.backbone.head)), hidden, padded)[: len(targets)]
