"""One update: unscale, clip, and step Muon and AdamW together."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..model.folder import LanguageModel
from .algorithm import Companion
from .muon import Muon
from .settings import TrainSettings

# Beside Muon, embeddings and norms learn best with larger steps than its, and with a long memory of their gradient's
# size: a rare token's row gets a gradient only now and then.
RATE_BESIDE_MUON, BETAS_BESIDE_MUON = 3.0, (0.7, 0.999)
BETAS = (0.9, 0.99)


class Optimizer:
    """With `muon`, the layers' matrices go to Muon. Embeddings, norms and routers always go to AdamW."""

    def __init__(self, model: LanguageModel, settings: TrainSettings, companion: Companion | None = None) -> None:
        runtime, muon, weight_decay = model.runtime, settings.optimizer == "muon", settings.weight_decay
        self.weights = {name: weight for name, weight in model.transformer.named_parameters() if weight.requires_grad}
        self.scaler, self._grad_clip, self.companion = runtime.grad_scaler(), settings.grad_clip or math.inf, companion
        matrices: list[Tensor] = []
        routers: list[Tensor] = []
        others: list[Tensor] = []
        for name, weight in self.weights.items():
            is_matrix = weight.dim() > 1 and name.startswith("layers")
            (routers if "router" in name else matrices if is_matrix else others).append(weight)
        groups: list[dict[str, Any]] = [
            {"params": others, "rate": RATE_BESIDE_MUON if muon else 1},
            {"params": routers},
        ]
        if not muon:
            groups.append({"params": matrices, "weight_decay": weight_decay})
        if companion:
            assert settings.learning_rate
            self.weights |= dict(companion.module.named_parameters(companion.name))
            groups.append(
                {"params": companion.module.parameters(), "rate": companion.learning_rate / settings.learning_rate}
            )
        adamw = torch.optim.AdamW(
            groups, betas=BETAS_BESIDE_MUON if muon else BETAS, eps=1e-10, weight_decay=0, fused=True
        )
        self._parts: list[torch.optim.Optimizer] = [adamw] if others or companion or not muon else []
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
