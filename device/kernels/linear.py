"""Linear layers and embeddings, computed in the way that is fastest on the device."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..capabilities import capabilities
from ..precision import compute_dtype
from .accumulation import AccumulatingEmbedding, AccumulatingLinear, gradient_buffer
from .matmul import linear

FEWEST_TOKENS_TO_FUSE = 512  # With fewer, as in decoding, joining the weights would cost more than it saves.


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        buffer = gradient_buffer(weight)
        if buffer is None or bias is not None or x.dim() != 2 or compute_dtype(x) != buffer.dtype:
            return linear(x, weight, bias)
        output: Tensor = AccumulatingLinear.apply(x, weight, buffer)
        return output


class Embedding(nn.Embedding):
    def forward(self, ids: Tensor) -> Tensor:
        buffer = gradient_buffer(self.weight)
        if buffer is None:
            return F.embedding(ids, self.weight)
        output: Tensor = AccumulatingEmbedding.apply(ids, self.weight, buffer)
        return output


def apply_each(x: Tensor, *layers: nn.Module) -> Sequence[Tensor]:
    """Return each layer's output for `x`. Layers that were fused when they were quantized take one product."""
    fused = vars(layers[0]).get("fused")
    return fused(x) if fused else [layer(x) for layer in layers]


def project(x: Tensor, *layers: nn.Linear) -> Sequence[Tensor]:
    """Return each layer's output for `x`. An accelerator fuses plain layers into one kernel launch."""
    can_fuse = x.shape[0] >= FEWEST_TOKENS_TO_FUSE and all(type(layer) is Linear for layer in layers)
    if not (can_fuse and capabilities(x.device).accelerator):
        return apply_each(x, *layers)
    weight = torch.cat([layer.weight for layer in layers])
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    outputs = F.linear(x, weight, bias).split([layer.out_features for layer in layers], dim=-1)
    return [output.contiguous() for output in outputs]  # As views, each would keep all of them in memory.
