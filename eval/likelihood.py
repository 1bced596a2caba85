"""How well a model predicts given tokens. Training and validation share the forward pass here."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..dataset.packing import Batch, Rows
from ..device.attention import causal_attention
from ..device.packed import document_attention
from ..model.folder import LanguageModel
from ..model.loss import IGNORED, label_log_probs


class Labelled(NamedTuple):
    hidden: Tensor  # [labelled positions, width]
    labels: Tensor
    routing: Tensor | None


def labelled_states(model: LanguageModel, batch: Batch) -> Labelled:
    """Run the model, and keep the positions that have a label: only they need logits.

    Positions run on from one document to the next in a row. RoPE sees only distances, so that changes nothing.
    """
    runtime = model.runtime
    attend = document_attention(batch.documents, runtime) if batch.isolated else causal_attention
    hidden, routing = model.transformer(runtime.put(batch.ids), attend)
    places = (batch.labels.flatten() != IGNORED).nonzero().flatten()
    if len(places) == batch.labels.numel():
        return Labelled(hidden.flatten(0, 1), runtime.put(batch.labels.flatten()), routing)
    return Labelled(*keep_labelled(model, hidden, batch.labels, places, max(1, batch.labels.numel() // 16)), routing)


def keep_labelled(
    model: LanguageModel, hidden: Tensor, labels: Tensor, places: Tensor, multiple: int
) -> tuple[Tensor, Tensor]:
    """Padded with IGNORED to a `multiple`, since each new shape costs memory for its kernels."""
    put, padding = model.runtime.put, (0, -len(places) % multiple)
    kept = hidden.flatten(0, 1).index_select(0, put(F.pad(places, padding)))
    return kept, put(F.pad(labels.flatten()[places], padding, value=IGNORED))


@torch.no_grad()
def row_totals(model: LanguageModel, rows: Rows, batch_size: int) -> Tensor:
    """For each row: nats, labels, the nats of its text, and that text's bytes. Control tokens stand for no bytes."""
    token_bytes, totals = torch.tensor(list(map(len, model.tokenizer.token_bytes))), [torch.zeros(0, 4).double()]
    for start in range(0, len(rows), batch_size):
        batch = rows.batch(range(start, min(start + batch_size, len(rows))))
        with model.runtime.autocast():
            hidden, labels, _ = labelled_states(model, batch)
            head = model.transformer.head
            log_probs = label_log_probs(hidden, head, labels, model.runtime.logits_chunk(len(head))).cpu()
        counted = batch.labels != IGNORED
        nats = torch.zeros(counted.shape, dtype=torch.float64).masked_scatter(counted, -log_probs.double())
        sizes = token_bytes[batch.labels.clamp(min=0)] * counted
        totals.append(torch.stack([nats, counted, nats * (sizes > 0), sizes], dim=-1).sum(dim=1))
    return torch.cat(totals)


def measure_likelihood(model: LanguageModel, rows: Rows, batch_size: int) -> dict[str, float]:
    """`val_loss` in nats per token, and `val_bpb` in bits per byte, which compares models with different tokenizers."""
    nats, tokens, text_nats, size = row_totals(model, rows, batch_size).sum(dim=0).tolist()
    return {"val_loss": nats / tokens, "val_bpb": text_nats / math.log(2) / max(size, 1)} if tokens else {}
