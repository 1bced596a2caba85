"""A LoRA adapter's tensors, and the record of the base model that it belongs to."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .weights import LazyWeights, Weights


@dataclass(frozen=True)
class Adapter:
    rank: int
    alpha: float
    dropout: float
    # By the layer's name, such as layers.0.self_attn.q_proj: A [rank, inputs] and B [outputs, rank].
    matrices: Mapping[str, tuple[Tensor, Tensor]] = field(repr=False)
    head: Weights = field(default_factory=dict, repr=False)  # A classifier's head is trained in full.

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @property
    def parameters(self) -> int:
        return sum(a.numel() + b.numel() for a, b in self.matrices.values())


@dataclass(frozen=True)
class BaseModelRef:
    """Identifies the base model that an adapter was trained on."""

    name: str  # A Hub id or an absolute path.
    revision: str | None = None  # The commit on the Hub.
    fingerprint: str | None = None  # None for an adapter that Kindling did not train.
    in_4_bits: bool = False  # Whether the adapter goes on these weights as they are when rounded to Q4_0.


def fingerprint(weights: Weights) -> str:
    """Return a hash of the first values of every tensor outside the head.

    Any training changes the hash. Saving the model in bfloat16 does not.
    """
    first_values = [weights[name].flatten()[:64].bfloat16() for name in weights if name.startswith("model.")]
    return hashlib.sha256(torch.cat(first_values).float().numpy().tobytes()).hexdigest()[:16]


def merge(weights: Weights, adapter: Adapter) -> Weights:
    """Add the adapter to the weights. The sum is in float32, since half precision would round much of it away."""

    def merged(name: str) -> Tensor:
        pair = adapter.matrices.get(name.removeprefix("model.").removesuffix(".weight"))
        if pair is None:
            return weights[name]
        return torch.addmm(weights[name].float(), pair[1].float(), pair[0].float(), alpha=adapter.scale)

    return LazyWeights(weights, merged)
