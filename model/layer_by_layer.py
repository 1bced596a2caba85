"""Run a saved model with only one of its blocks in memory, so that a model of any size can be checked or quantized."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..device.choice import HOST
from ..device.runtime import Runtime
from ..formats.saved_model import SavedModel
from ..formats.weights import Weights
from .backbone import Backbone
from .loading import meta_model

HEAD_CHUNK = 16384  # This many rows of the output head are converted to float32 at a time.


@torch.no_grad()
def reference_log_probs(saved: SavedModel, input_ids: list[int], positions: list[int]) -> Tensor:
    """Return the next-token log-probabilities after each of `positions`. An adapter is merged in."""
    weights = saved.merged().weights
    backbone = meta_model(saved.config)
    _load_on_demand(backbone, weights, HOST)

    def times_head(hidden: Tensor) -> Tensor:
        chunks = weights[saved.config.structure.head_name].split(HEAD_CHUNK)
        return torch.cat([F.linear(hidden, chunk.float()) for chunk in chunks], dim=-1)

    hidden = backbone(torch.tensor([input_ids])).hidden[0, positions]
    return backbone.logits_from(times_head, hidden).log_softmax(dim=-1)


@torch.no_grad()
def run_with_products(
    saved: SavedModel, ids: Tensor, runtime: Runtime, product: Callable[[str, Tensor], Tensor]
) -> Tensor:
    """Return the last hidden states. `product` does each linear layer's work, given its weight's name and input."""
    backbone = meta_model(saved.config)
    backbone.use_stock_attention(runtime, ids.size(1))
    for name in saved.config.structure.linear_layers:
        backbone.decoder.set_submodule(name, _HandedOver(saved.weights, f"model.{name}", product))
    _load_on_demand(backbone, saved.weights, runtime.device)
    with runtime.autocast():
        hidden: Tensor = backbone.eval()(runtime.put(ids)).hidden
    return hidden


class _HandedOver(nn.Module):
    def __init__(self, weights: Weights, layer: str, product: Callable[[str, Tensor], Tensor]) -> None:
        super().__init__()
        self._weights, self._layer, self._product = weights, layer, product

    @property
    def weight(self) -> Tensor:
        """The matrix, for a transformers model that asks for its type or its device."""
        return self._weights[f"{self._layer}.weight"].float()

    def forward(self, x: Tensor) -> Tensor:
        output, bias = self._product(f"{self._layer}.weight", x), self._weights.get(f"{self._layer}.bias")
        return output if bias is None else output + bias.to(output)


def _load_on_demand(backbone: Backbone, weights: Weights, device: torch.device) -> None:
    """Add hooks that load each block, and each layer outside the blocks, just before it runs and free it afterward."""

    def load(name: str, module: nn.Module, _inputs: object) -> None:
        state = module.to_empty(device=device).state_dict(prefix=f"{name}.")
        for stored_name, target in backbone.named_weights(state).items():
            target.copy_(weights[stored_name])

    def load_rows(name: str, module: nn.Embedding, inputs: tuple[Tensor]) -> Tensor:
        """Load only the rows of a table that are looked up, and return their new indices."""
        used_ids, indices = inputs[0].unique(return_inverse=True)
        (stored_name,) = backbone.named_weights({f"{name}.weight": module.weight})
        module.weight = nn.Parameter(weights[stored_name][used_ids.cpu()].to(device, torch.float32))
        module.padding_idx = None
        return torch.as_tensor(indices)

    def unload(module: nn.Module, *_: object) -> None:
        module.to_empty(device="meta")

    for module in backbone.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer if buffer.is_meta else buffer.to(device))
    names = {module: name for name, module in backbone.named_modules()}
    outside = [child for child in backbone.decoder.children() if any(True for _ in child.parameters(recurse=False))]
    for module in (*backbone.blocks.children(), *outside):
        if isinstance(module, nn.Embedding):
            module.register_forward_pre_hook(partial(load_rows, names[module]))
        else:
            module.register_forward_pre_hook(partial(load, names[module]))
            module.register_forward_hook(unload)
