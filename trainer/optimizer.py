"""One update: unscale, clip, and step Muon and AdamW together."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..device.runtime import Runtime
from .muon import Muon

# An embedding's row gets a gradient only from the tokens that use it, and learns best with larger steps than Muon's.
EMBEDDING_RATE = 2.5


class Optimizer:
    """With `muon`, the layers' matrices go to Muon. Embeddings, norms and routers always go to AdamW."""

    def __init__(self, model: nn.Module, runtime: Runtime, muon: bool, weight_decay: float, grad_clip: float) -> None:
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.scaler, self._grad_clip = runtime.grad_scaler(), grad_clip or math.inf
        matrices: list[Tensor] = []
        tables: list[Tensor] = []
        others: list[Tensor] = []
        for name, weight in self.weights.items():
            if name.startswith(("embed_tokens", "lm_head")):
                tables.append(weight)
            else:
                (matrices if weight.dim() > 1 and "router" not in name else others).append(weight)
        groups: list[dict[str, Any]] = [{"params": tables, "rate": EMBEDDING_RATE if muon else 1.0}, {"params": others}]
        if not muon:
            groups.append({"params": matrices, "weight_decay": weight_decay})
        self._parts: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(groups, betas=(0.8 if muon else 0.9, 0.99), eps=1e-10, weight_decay=0, fused=True)
        ]
        if muon:
            self._parts.append(Muon(matrices, 0, weight_decay, runtime.matmul_dtype))

    def clip(self) -> Tensor:
        """Returns the gradient's norm before clipping."""
        for part in self._parts:
            self.scaler.unscale_(part)
        return nn.utils.clip_grad_norm_(self.weights.values(), self._grad_clip)

    def step(self, learning_rate: float, skip: bool = False) -> None:
        """`skip` is for a float16 overflow, which the scaler answers by lowering its scale."""
        for part in self._parts:
            for group in part.param_groups:
                group["lr"] = learning_rate * group.get("rate", 1.0)
            if not skip:
                part.step()
            part.zero_grad()
        self.scaler.update()

    def state(self) -> dict[str, Tensor]:
        """Keyed by each weight's name, so it can be stored as safetensors rather than pickled."""
        states = {weight: state for part in self._parts for weight, state in part.state.items()}
        return {
            f"{name}/{kind}": value
            for name, weight in self.weights.items()
            for kind, value in states.get(weight, {}).items()
        }

    def load_state(self, tensors: Mapping[str, Tensor]) -> None:
        owners = {weight: part for part in self._parts for group in part.param_groups for weight in group["params"]}
        for key, value in tensors.items():
            name, _, kind = key.partition("/")
            weight = self.weights[name]
            owners[weight].state[weight][kind] = value.to(weight.device, copy=True)
