"""Measure what a model saves for its backward pass, where no formula gives that."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ...model.language_model import LanguageModel


def saved_bytes_per_token(model: LanguageModel, length: int) -> float:
    """Run one row, and count each saved tensor instead of keeping it. Weights and their cast copies are left out."""
    backbone = model.backbone
    weight_sizes = {weight.numel() for weight in backbone.tensors()}
    seen = WeakIdKeyDictionary()
    total = 0

    def count(tensor: Tensor) -> None:
        nonlocal total
        storage = tensor.untyped_storage()
        if storage not in seen and storage.nbytes() // tensor.itemsize not in weight_sizes:
            seen[storage] = True
            total += storage.nbytes()

    length -= 1 - length % 2  # With an odd length, an activation is unlikely to have the size of a weight.
    input_ids = model.runtime.put(torch.arange(length)[None] % backbone.config.vocab_size)
    with torch.autograd.graph.saved_tensors_hooks(count, lambda _: torch.empty(0)), model.runtime.autocast():
        backbone(input_ids)
    return total / length
