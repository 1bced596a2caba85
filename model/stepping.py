"""The dense transformer once more, for one new token in each row, in as few calls as can be.

Decoding reads every weight once for each token, which flushes the processor's caches, so that every small operation
between two products costs several times its usual price. `Transformer.forward` spends two fifths of its time on them.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..device.kernels import few_rows_linear, vector_products_are_slow
from .norm import RMSNorm
from .rope import rotate
from .transformer import Transformer

Function = Callable[[Tensor], Tensor]


class Layer(NamedTuple):
    attention_norm: Function
    q: Function
    k: Function
    v: Function
    q_norm: Function | None
    k_norm: Function | None
    o: Function
    mlp_norm: Function
    gate: Function
    up: Function
    down: Function


PLACES = (
    "input_layernorm",
    *(f"self_attn.{name}" for name in ("q_proj", "k_proj", "v_proj", "q_norm", "k_norm", "o_proj")),
    "post_attention_layernorm",
    *(f"mlp.{name}" for name in ("gate_proj", "up_proj", "down_proj")),
)


class Stepper:
    """In float32. It copies the norms' weights, so it must be made again once they have been trained."""

    def __init__(self, model: Transformer) -> None:
        self._model = model
        self._for_one, self._for_several = (
            [Layer._make(_bare(block.get_submodule(place), several) for place in PLACES) for block in model.layers]
            for several in (False, True)
        )

    @torch.inference_mode()
    def __call__(self, ids: Tensor, positions: Tensor, cache: Tensor) -> Tensor:
        """The last states, from `ids` and `positions` [rows, 1], and the part of the cache that they see."""
        model, (_, _, rows, heads, window, width) = self._model, cache.shape
        # Rotating is linear, so it is one product with what it makes of the identity.
        identity = torch.eye(width, device=ids.device).expand(rows, 1, width, width)
        turn = rotate(identity, model.rope(positions, torch.float32))[:, 0]
        places = positions.view(rows, 1, 1, 1).expand(rows, heads, 1, width)
        unseen = torch.where(torch.arange(window, device=ids.device) <= positions[:, None, None], 0.0, -torch.inf)
        x = model.embed_tokens(ids[:, 0]).float()
        layers = self._for_one if rows == 1 else self._for_several
        for layer, keys, values in zip(layers, cache[:, 0], cache[:, 1], strict=True):
            normed = layer.attention_norm(x)
            query, key, value = layer.q(normed), layer.k(normed), layer.v(normed)
            query, key = query.view(rows, -1, width), key.view(rows, -1, width)
            if layer.q_norm and layer.k_norm:
                query, key = layer.q_norm(query), layer.k_norm(key)
            keys.scatter_(2, places, key.bmm(turn).unsqueeze(2))
            values.scatter_(2, places, value.view(rows, heads, 1, width))
            # The heads that share a key are its queries, so the cache is read once.
            query = query.bmm(turn).view(rows, heads, -1, width)
            x += layer.o(F.scaled_dot_product_attention(query, keys, values, unseen).reshape(rows, -1))
            normed = layer.mlp_norm(x)
            gate, up = layer.gate(normed), layer.up(normed)
            x += layer.down(F.silu(gate, inplace=True).mul_(up))
        hidden: Tensor = model.norm(x)
        return hidden


def _bare(module: nn.Module, several: bool) -> Function | None:
    """What a module computes, without the cost of calling one. An adapted layer stays as it is."""
    if isinstance(module, nn.Linear) and module.bias is None and not several and not vector_products_are_slow():
        return partial(torch.mm, mat2=module.weight.data.T)
    if isinstance(module, nn.Linear):
        return partial(few_rows_linear, weight=module.weight.data, bias=module.bias)
    if isinstance(module, RMSNorm):
        root = len(module.weight) ** 0.5
        weight, floor = module.weight.data * root, module.weight.new_tensor(root * module.eps**0.5)
        return lambda x: (x * weight).div_(torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(floor))
    return None if isinstance(module, nn.Identity) else module
