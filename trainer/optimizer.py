"""The optimizers, and their step: sum the ranks' gradients, unscale them, clip them, and update the weights."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..device.distributed.sharding import is_sharded, local_shard, placed_like, total_norm
from ..device.distributed.world import SINGLE_PROCESS, World
from ..device.kernels.optimizers import foreach, has_foreach, has_fused_adamw
from ..device.runtime import Runtime
from ..model.language_model import LanguageModel
from .averaging import WeightAverage
from .muon import Muon

VALUE_HEAD_NAME = "critic"  # Checkpoints store the value head under this name.


@dataclass(frozen=True, kw_only=True)
class OptimizerKind:
    """All that Kindling knows of an optimizer. It steps the blocks' matrices, and AdamW steps all other weights."""

    # It takes the matrices. With None, AdamW steps those too.
    build: Callable[[list[Tensor], "OptimizerConfig", Runtime], torch.optim.Optimizer] | None
    moments: int  # The float32 values that it keeps for each parameter.
    can_shard: bool
    learning_rate: float  # The default for a new model of width 128.
    narrow_task_learning_rate: float  # The default for an adapter that learns labels or JSON, times the width.
    adamw_lr_scale: float = 1
    adamw_betas: tuple[float, float] = (0.9, 0.99)


# These are the choices of --optimizer. A new one needs only an entry here, if its state is all tensors and its
# learning rate is on AdamW's scale, since the defaults for tuning are the same for all.
OPTIMIZERS = {
    # Beside Muon, embeddings and norms learn best with a higher learning rate than its, and with a long memory of their
    # gradient's size, because a rare token's row gets a gradient only now and then.
    "muon": OptimizerKind(
        build=lambda matrices, config, runtime: Muon(
            matrices, config.learning_rate, config.weight_decay, runtime, config.muon_block_size
        ),
        moments=1,
        can_shard=False,
        learning_rate=6e-3,
        narrow_task_learning_rate=2.0,
        adamw_lr_scale=3.0,
        adamw_betas=(0.7, 0.999),
    ),
    "adamw": OptimizerKind(build=None, moments=2, can_shard=True, learning_rate=2.5e-3, narrow_task_learning_rate=0.9),
}


@dataclass(frozen=True)
class OptimizerConfig:
    name: str  # A key of `OPTIMIZERS`.
    learning_rate: float  # The peak of the schedule.
    weight_decay: float = 0.1
    grad_clip: float = 1.0
    decay_embeddings: bool = False
    average_weights: bool = False
    muon_block_size: int = 0


class ValueHead(NamedTuple):
    """A critic that is trained and checkpointed beside the model, and is not saved as a part of it."""

    module: nn.Module
    learning_rate: float


class AdamWGroup(NamedTuple):
    lr_scale: float
    weight_decay: float
    is_sharded: bool = False  # torch cannot step sharded and replicated weights in one call.


class Optimizer:
    def __init__(
        self,
        model: LanguageModel,
        config: OptimizerConfig,
        world: World = SINGLE_PROCESS,
        value_head: ValueHead | None = None,
    ) -> None:
        self.config = config
        self.world = world
        self.value_head = value_head
        self.weights = {name: weight for name, weight in model.backbone.named_parameters() if weight.requires_grad}
        self.scaler = model.runtime.grad_scaler()
        self.scaler.scale(torch.zeros((), device=model.runtime.device))  # This starts it, even on a rank with no data.

        chosen = OPTIMIZERS[config.name]
        matrices: list[Tensor] = []
        adamw_groups: dict[AdamWGroup, list[Tensor]] = defaultdict(list)
        for name, weight in self.weights.items():
            kind = model.backbone.parameter_kind(name)
            if chosen.build and kind == "matrix":
                matrices.append(weight)
                continue
            lr_scale = 1 if kind == "router" else chosen.adamw_lr_scale
            is_decayed = kind == "matrix" or (kind == "embedding" and config.decay_embeddings)
            # A step shrinks a weight by its learning rate times its decay, and all should shrink at the same pace.
            weight_decay = config.weight_decay / lr_scale if is_decayed else 0
            adamw_groups[AdamWGroup(lr_scale, weight_decay, is_sharded(weight))].append(weight)
        if value_head:
            self.weights |= dict(value_head.module.named_parameters(VALUE_HEAD_NAME))
            lr_scale = value_head.learning_rate / config.learning_rate
            adamw_groups[AdamWGroup(lr_scale, weight_decay=0)] += value_head.module.parameters()

        fused = has_fused_adamw(list(self.weights.values()))
        self._optimizers: list[torch.optim.Optimizer] = [
            torch.optim.AdamW(
                [{"params": weights, "lr_scale": group.lr_scale}],
                weight_decay=group.weight_decay,
                betas=chosen.adamw_betas,
                eps=1e-10,
                fused=fused,
                foreach=not fused and has_foreach(model.runtime.device),
            )
            for group, weights in adamw_groups.items()
        ]
        if chosen.build:
            self._optimizers.append(chosen.build(matrices, config, model.runtime))
        self.average = WeightAverage(self.weights) if config.average_weights else None

    @torch.no_grad()
    def clip_gradients(self) -> Tensor:
        """Sum the gradients over the ranks, unscale them and clip them. Return their norm before clipping."""
        self.world.sum_gradients(weight for weight in self.weights.values() if not is_sharded(weight))
        for optimizer in self._optimizers:
            self.scaler.unscale_(optimizer)
        gradients = [weight.grad for weight in self.weights.values() if weight.grad is not None]
        norm = total_norm(gradients, self.world)
        max_norm = self.config.grad_clip or math.inf
        foreach("mul_", [local_shard(gradient) for gradient in gradients], (max_norm / (norm + 1e-6)).clamp(max=1))
        return norm

    def step(self, learning_rate: float) -> None:
        """Update the weights from their clipped gradients."""
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate * group.get("lr_scale", 1.0)
            optimizer.step()
        if self.average:
            self.average.update()
        self.discard_gradients()

    def discard_gradients(self) -> None:
        """End an update, taken or not. If the gradients overflowed float16, the scaler lowers its scale."""
        self.zero_grad()
        self.scaler.update()

    def zero_grad(self) -> None:
        for optimizer in self._optimizers:
            optimizer.zero_grad()

    def state_dict(self) -> dict[str, Tensor]:
        """Return the state by each weight's name, so that it can be stored as safetensors and not pickled."""
        states = {weight: state for optimizer in self._optimizers for weight, state in optimizer.state.items()}
        return {
            f"{name}/{key}": value
            for name, weight in self.weights.items()
            for key, value in states.get(weight, {}).items()
        }

    def load_state_dict(self, tensors: Mapping[str, Tensor]) -> None:
        owners = {
            weight: each for each in self._optimizers for group in each.param_groups for weight in group["params"]
        }
        for path, value in tensors.items():
            name, _, key = path.partition("/")
            weight = self.weights[name]
            owners[weight].state[weight][key] = placed_like(value, weight)
