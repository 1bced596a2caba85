"""How well a model predicts given tokens. Training and validation share the forward pass here."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..dataset.packing import Batch, Rows
from ..device.kernels import causal_attention, document_attention
from ..model.folder import LanguageModel
from ..model.loss import IGNORED, token_losses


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
    hidden, labels = hidden.flatten(0, 1), batch.labels.flatten()
    places = (labels != IGNORED).nonzero().flatten()
    if len(places) < len(labels):
        padding = (
            0,
            -len(places) % max(1, len(labels) // 16),
        )  # At most 16 shapes, since each costs memory for its kernels.
        hidden, labels = (
            hidden.index_select(0, runtime.put(F.pad(places, padding))),
            F.pad(labels[places], padding, value=IGNORED),
        )
    return Labelled(hidden, runtime.put(labels), routing)


@torch.no_grad()
def measure_likelihood(model: LanguageModel, rows: Rows, batch_size: int) -> dict[str, float]:
    """`val_loss` in nats per token, and `val_bpb` in bits per byte, which compares models with different tokenizers.

    Control tokens stand for no bytes, so bits per byte leaves them out.
    """
    token_bytes = model.runtime.put(torch.tensor([len(spelling) for spelling in model.tokenizer.token_bytes]))
    totals = torch.zeros(4, dtype=torch.float64, device="cpu")
    for start in range(0, len(rows), batch_size):
        batch = rows.batch(range(start, min(start + batch_size, len(rows))))
        with model.runtime.autocast():
            hidden, labels, _ = labelled_states(model, batch)
            head = model.transformer.head
            losses = token_losses(hidden, head, labels, model.runtime.logits_chunk(len(head)))
        sizes = token_bytes[labels.clamp(min=0)] * (labels != IGNORED)
        totals += torch.stack(
            [losses.sum(), (labels != IGNORED).sum(), (losses * (sizes > 0)).sum(), sizes.sum()]
        ).cpu()
    nats, tokens, text_nats, size = totals.tolist()
    return {"val_loss": nats / tokens, "val_bpb": text_nats / math.log(2) / max(size, 1)} if tokens else {}
