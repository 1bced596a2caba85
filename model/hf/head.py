"""What a transformers model does between its last hidden states and its logits: scaling, soft-capping, or anything."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...device.kernels.cross_entropy import vocabulary_logits
from ...formats.hf.modules import CausalLM

LARGE_LOGIT = 300.0  # Soft-capping bends a logit of this size far from a straight line.


class OutputMatrix(nn.Module):
    """The output layer, with float32 logits and a gradient that every device sums correctly."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.weight = layer.weight
        self.bias = layer.bias
        self.product: Callable[[Tensor], Tensor] | None = None  # If it is set, it stands in for the whole layer.

    def forward(self, hidden: Tensor) -> Tensor:
        if self.product:
            return self.product(hidden)
        logits = vocabulary_logits(hidden, self.weight)
        return logits if self.bias is None else logits + self.bias


class Head:
    """The model's own forward pass, with a stand-in for its decoder that returns the hidden states it is given."""

    def __init__(self, causal_lm: CausalLM) -> None:
        module = causal_lm.module
        layer = module.get_output_embeddings()
        self.matrix = OutputMatrix(layer)
        module.set_submodule(next(name for name, each in module.named_modules() if each is layer), self.matrix)
        self.children = {name: child for name, child in module.named_children() if name != causal_lm.decoder_name}
        self._module = copy.copy(module)
        self._module._modules = {**self.children, causal_lm.decoder_name: _GivenStates(causal_lm.decoder)}

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._module(inputs_embeds=hidden.reshape(1, -1, hidden.size(-1)), use_cache=False).logits
        return logits.float().view(*hidden.shape[:-1], -1)

    @torch.no_grad()
    def measure_scale(self, dtype: torch.dtype) -> float | None:
        """Return s if the logits are s * hidden @ weight.T, and otherwise None."""
        weight = self.matrix.weight
        if any(other is not weight for other in self._module.parameters()):
            return None
        hidden = torch.randn(2, weight.size(1), generator=torch.Generator().manual_seed(0)).to(weight.device, dtype)
        hidden *= LARGE_LOGIT / self.matrix(hidden).abs().max()
        product, logits = (values.cpu().double() for values in (self.matrix(hidden), self.logits(hidden)))
        if logits.shape != product.shape:
            return None
        scale = float((logits * product).sum() / product.square().sum())
        error = (logits - scale * product).abs().max() / logits.abs().max()
        return float(f"{scale:.7g}") if error < 0.02 else None


class _GivenStates(nn.Module):
    """It also has the decoder's constants, since a model may read its logits' scale from there."""

    def __init__(self, decoder: nn.Module) -> None:
        super().__init__()
        vars(self).update({name: value for name, value in vars(decoder).items() if isinstance(value, float)})

    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> "_DecoderOutput":
        return _DecoderOutput([inputs_embeds])

    @property
    def decoder(self) -> nn.Module:
        """Some models call a decoder one level further down."""
        return self


class _DecoderOutput(list[Tensor]):
    """It has the last hidden states, and None for whatever else a model passes on from its decoder."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None
