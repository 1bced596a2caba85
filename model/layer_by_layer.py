"""Run a saved model in float32 with only one of its layers in memory, so that a model of any size can be checked."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..device.choice import HOST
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
    _load_on_demand(backbone, weights)

    def times_head(hidden: Tensor) -> Tensor:
        chunks = weights[saved.config.structure.head_name].split(HEAD_CHUNK)
        return torch.cat([F.linear(hidden, chunk.float()) for chunk in chunks], dim=-1)

    hidden = backbone(torch.tensor([input_ids])).hidden[0, positions]
    return backbone.logits_from(times_head, hidden).log_softmax(dim=-1)


def _load_on_demand(backbone: Backbone, weights: Weights) -> None:
    """Add hooks that load each block, and each layer outside the blocks, just before it runs and free it afterward."""

    def load(name: str, module: nn.Module, _inputs: object) -> None:
        state = module.to_empty(device=HOST).state_dict(prefix=f"{name}.")
        for stored_name, target in backbone.named_weights(state).items():
            target.copy_(weights[stored_name])

    def load_rows(name: str, module: nn.Embedding, inputs: tuple[Tensor]) -> Tensor:
        """Load only the rows of a table that are looked up, and return their new indices."""
        used_ids, indices = inputs[0].unique(return_inverse=True)
        (stored_name,) = backbone.named_weights({f"{name}.weight": module.weight})
        module.weight = nn.Parameter(weights[stored_name][used_ids].float())
        module.padding_idx = None
        return torch.as_tensor(indices)

    def unload(module: nn.Module, *_: object) -> None:
        module.to_empty(device="meta")

    names = {module: name for name, module in backbone.named_modules()}
    outside = [child for child in backbone.decoder.children() if any(True for _ in child.parameters(recurse=False))]
    for module in (*backbone.blocks.children(), *outside):
        if isinstance(module, nn.Embedding):
            module.register_forward_pre_hook(partial(load_rows, names[module]))
        else:
            module.register_forward_pre_hook(partial(load, names[module]))
            module.register_forward_hook(unload)
