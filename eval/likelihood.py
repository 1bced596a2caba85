"""Compute a model's validation loss and bits per byte."""

import math
from importlib.resources import files

import torch
from torch import Tensor

from ..dataset.packing import Rows
from ..device.kernels.cross_entropy import IGNORED
from ..model.batching.shared_prefix import LabeledCompletion, next_token_group
from ..model.forward import completion_log_probs, forward_in_batches, token_log_probs
from ..model.language_model import LanguageModel


@torch.no_grad()
def record_totals(model: LanguageModel, rows: Rows, batch_size: int, by_row: bool = False) -> Tensor:
    """Return four sums for each record: its loss in nats, its labels, the nats of its text, and that text's bytes.

    Control tokens are not text, so they count toward the first two only. `by_row` sums over rows instead.
    """
    token_bytes = torch.tensor(list(map(len, model.tokenizer.token_bytes)))
    totals = torch.zeros(len(rows) if by_row else rows.num_records, 4, dtype=torch.float64)
    for start in range(0, len(rows), batch_size):
        indices = range(start, min(start + batch_size, len(rows)))
        batch = rows.batch(indices)
        with model.runtime.autocast():
            log_probs = token_log_probs(model, batch.to(model.runtime)).cpu()
        loss_mask = batch.labels != IGNORED
        nats = torch.zeros(loss_mask.shape, dtype=torch.float64).masked_scatter(loss_mask, -log_probs.double())
        num_bytes = token_bytes[batch.labels.clamp(min=0)] * loss_mask
        by_position = torch.stack([nats, loss_mask, nats * (num_bytes > 0), num_bytes], dim=-1)
        if by_row:
            totals[start : indices.stop] = by_position.sum(dim=1)
        else:
            totals.index_add_(0, torch.from_numpy(rows.record_indices(indices)).flatten(), by_position.flatten(0, 1))
    return totals


def likelihood_metrics(totals: Tensor) -> dict[str, float]:
    """Return `val_loss` in nats per token, and `val_bpb` in bits per byte, which does not depend on the tokenizer."""
    nats, num_labels, text_nats, num_bytes = totals.sum(dim=0).tolist()
    if not num_labels:
        return {}
    return {"val_loss": nats / num_labels, "val_bpb": text_nats / math.log(2) / max(num_bytes, 1)}


def general_paragraphs() -> list[str]:
    """Return ten short paragraphs of English on unrelated subjects. A language model wrote them for this purpose."""
    return files(__package__).joinpath("general_text.txt").read_text(encoding="utf-8").splitlines()


def general_bits_per_byte(model: LanguageModel) -> float:
    """Return the model's bits per byte on those paragraphs, which shows what tuning has cost it on ordinary prose."""
    paragraphs = general_paragraphs()
    tokenizer = model.tokenizer
    start = tokenizer.start_of_text or [tokenizer.end_of_text]
    groups = [next_token_group(start, [LabeledCompletion(ids, ids)]) for ids in tokenizer.encode_batch(paragraphs)]
    nats = -float(forward_in_batches(model, groups, completion_log_probs).sum())
    return nats / math.log(2) / sum(len(paragraph.encode()) for paragraph in paragraphs)
