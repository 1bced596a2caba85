"""Run a saved model in float32 with only one of its layers in memory, so that a model of any size can be checked."""

from collections.abc import Iterable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...device.choice import HOST
from ..hf.config import HfConfig
from ..io.folder import SavedModel
from ..io.weights import EMBEDDING, LM_HEAD, Weights, meta_model, to_hf_weights

HEAD_CHUNK = 16384  # This many rows of the output head are converted to float32 at a time.


@torch.no_grad()
def reference_log_probs(saved: SavedModel, input_ids: list[int], positions: list[int]) -> Tensor:
    """Return the next-token log-probabilities after each of `positions`. An adapter is merged in."""
    weights = saved.merged().weights
    ids = torch.tensor([input_ids])
    head = _ChunkedHead(weights)
    if isinstance(saved.config, HfConfig):
        from ..hf.modules import build_causal_lm

        causal_lm = build_causal_lm(saved.config.transformers_config())
        _load_on_demand(causal_lm.decoder, causal_lm.blocks.children(), weights, is_ours=False)
        causal_lm.module.set_output_embeddings(head)
        logits: Tensor = causal_lm.module(ids, use_cache=False, logits_to_keep=torch.tensor(positions)).logits[0]
    else:
        model = meta_model(saved.config)
        _load_on_demand(model, model.blocks, weights, is_ours=True)
        logits = head(model(ids).hidden[0, positions])
    return logits.log_softmax(dim=-1)


class _ChunkedHead(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.weights = weights

    def forward(self, hidden: Tensor) -> Tensor:
        matrix = self.weights[LM_HEAD if LM_HEAD in self.weights else EMBEDDING]
        return torch.cat([F.linear(hidden, chunk.float()) for chunk in matrix.split(HEAD_CHUNK)], dim=-1)


def _load_on_demand(decoder: nn.Module, blocks: Iterable[nn.Module], weights: Weights, is_ours: bool) -> None:
    """Add hooks that load each block, and each layer outside the blocks, just before it runs and free it afterward."""

    def load(name: str, module: nn.Module, _inputs: object) -> None:
        state = module.to_empty(device=HOST).state_dict(prefix=f"{name}." if is_ours else f"model.{name}.")
        for stored_name, target in (to_hf_weights(state) if is_ours else state).items():
            target.copy_(weights[stored_name])

    def load_rows(name: str, module: nn.Embedding, inputs: tuple[Tensor]) -> Tensor:
        """Load only the rows of a table that are looked up, and return their new indices."""
        used_ids, indices = inputs[0].unique(return_inverse=True)
        module.weight = nn.Parameter(weights[f"model.{name}.weight"][used_ids].float())
        module.padding_idx = None
        return torch.as_tensor(indices)

    def unload(module: nn.Module, *_: object) -> None:
        module.to_empty(device="meta")

    names = {module: name for name, module in decoder.named_modules()}
    outside = [child for child in decoder.children() if any(True for _ in child.parameters(recurse=False))]
    for module in (*blocks, *outside):
        if isinstance(module, nn.Embedding):
            module.register_forward_pre_hook(partial(load_rows, names[module]))
        else:
            module.register_forward_pre_hook(partial(load, names[module]))
            module.register_forward_hook(unload)
