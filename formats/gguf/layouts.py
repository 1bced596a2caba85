"""The ways in which llama.cpp stores a tensor differently from transformers. Each can be undone."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Layout(NamedTuple):
    """A change to one tensor, and its inverse."""

    store: Callable[[Tensor], Tensor]
    restore: Callable[[Tensor], Tensor]
    on_columns: bool = False  # Of a LoRA pair, a change to the columns applies to A, and one to the rows to B.

    def then(self, other: "Layout") -> "Layout":
        return Layout(lambda x: other.store(self.store(x)), lambda x: self.restore(other.restore(x)))


UNCHANGED = Layout(lambda x: x, lambda x: x)
# Some norms multiply by 1 + weight. llama.cpp stores the sum.
PLUS_ONE = Layout(lambda x: x.float() + 1, lambda x: x.float() - 1)
NORMS = "attn_norm attn_q_norm attn_k_norm post_attention_norm ffn_norm post_ffw_norm output_norm".split()
NORMS_PLUS_ONE = {f"{name}.weight": PLUS_ONE for name in NORMS}
# A state-space layer learns log(-A). llama.cpp stores A.
NEGATIVE_EXP = Layout(lambda x: -x.float().exp(), lambda x: (-x.float()).log())
# A depthwise convolution is [channels, 1, width] in torch.
CONVOLUTION = Layout(lambda x: x.squeeze(1), lambda x: x.unsqueeze(1))
AS_COLUMN = Layout(lambda x: x.unsqueeze(1), torch.flatten)
AS_ROW = Layout(lambda x: x.unsqueeze(0), torch.flatten)


def reordered(order: Tensor, dim: int = 0) -> Layout:
    """Return the layout whose row i is the original's row `order[i]`. With `dim` 1, it reorders columns."""

    def select(tensor: Tensor, indices: Tensor) -> Tensor:
        if tensor.size(dim) != len(indices):
            raise ValueError(f"a tensor's size is {tensor.size(dim)}, and its heads add up to {len(indices)}")
        return tensor.index_select(dim, indices.to(tensor.device))

    return Layout(lambda x: select(x, order), lambda x: select(x, order.argsort()), on_columns=dim == 1)


def adjacent_pairs(heads: int, head_dim: int) -> Layout:
    """Return the layout of a query or key projection for a RoPE that rotates adjacent rows of a head together.

    transformers pairs the head's two halves instead.
    """
    return reordered(torch.arange(heads * head_dim).view(heads, 2, -1).transpose(1, 2).flatten())


def tiled_heads(key_heads: int, value_heads: int, size: int, after: int = 0, dim: int = 0) -> Layout:
    """Return the layout in which value head i uses key head i % `key_heads`, as ggml broadcasts them.

    transformers keeps the value heads of one key head together. The heads have `size` rows each, and follow `after`
    rows that stay in place.
    """
    heads = torch.arange(value_heads * size).view(key_heads, -1, size).transpose(0, 1).flatten()
    return reordered(torch.cat([torch.arange(after), after + heads]), dim)
