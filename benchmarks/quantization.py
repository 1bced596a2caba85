"""Measure what quantized weights cost in accuracy, and what they save in memory."""

from dataclasses import replace

import torch
from torch import Tensor

from ..device.runtime import Runtime
from ..eval.likelihood import general_paragraphs
from ..formats.saved_model import SavedModel
from ..model.language_model import LanguageModel
from ..model.loading import load_saved
from ..model.quantized.filling import weight_bytes


def compare_with_float32(saved: SavedModel, runtime: Runtime, quantize: str) -> dict[str, float]:
    """Return the mean KL divergence along ten paragraphs of prose, in nats per token, and the ratio of the weights."""
    exact = load_saved(saved, Runtime(runtime.device, torch.float32))
    quantized = load_saved(replace(saved, quantize=quantize), runtime)
    divergences = []
    for ids in saved.tokenizer.encode_batch(general_paragraphs()):
        input_ids = runtime.put(torch.tensor([[*saved.tokenizer.start_of_text, *ids][: exact.context]]))
        expected = _log_probs(exact, input_ids)
        found = _log_probs(quantized, input_ids)
        divergences.append((expected.exp() * (expected - found)).sum(dim=-1))
    return {
        "KL from float32": float(torch.cat(divergences).mean()),
        "weights' share of float32's memory": weight_bytes(quantized.backbone) / weight_bytes(exact.backbone),
    }


@torch.no_grad()
def _log_probs(model: LanguageModel, input_ids: Tensor) -> Tensor:
    hidden = model.backbone(input_ids).hidden[0]
    return model.backbone.logits(hidden).log_softmax(dim=-1)
