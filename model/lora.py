"""LoRA (Hu et al. 2021): freeze each matrix W, and learn W + (alpha / rank) B A with a thin A and B."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..base.errors import UserError
from ..device.kernels.matmul import add_low_rank
from ..formats.adapter import Adapter
from ..formats.config import Config
from .backbone import Backbone


class AdaptedLinear(nn.Module):
    def __init__(self, base: nn.Module, a: Tensor, b: Tensor, scale: float, dropout: float) -> None:
        super().__init__()
        self.base = base
        self.a = nn.Parameter(a)
        self.b = nn.Parameter(b)
        self.scale = scale
        self.dropout = dropout

    @property
    def weight(self) -> Tensor:
        """The merged matrix, for a transformers model that reads a layer's weight instead of calling the layer."""
        return torch.addmm(cast(Tensor, self.base.weight).to(self.a.dtype), self.b, self.a, alpha=self.scale)

    @property
    def bias(self) -> Tensor | None:
        return cast(Tensor | None, self.base.bias)

    def forward(self, x: Tensor) -> Tensor:
        """Return W x + scale B A x."""
        if x.dim() != 2:
            return self.forward(x.reshape(-1, x.size(-1))).view(*x.shape[:-1], -1)
        low_rank = F.linear(F.dropout(x, self.dropout, self.training), self.a)
        return add_low_rank(self.base(x), low_rank, self.b, self.scale)


def select_layers(config: Config, targets: Sequence[str], last_blocks: int | None) -> list[str]:
    """Return the names of the layers to adapt: those of the kinds in `targets`, in the last blocks. All by default."""
    layers = config.structure.linear_layers
    kinds = dict.fromkeys(name.rpartition(".")[2] for name in layers)
    if unknown := [target for target in targets if target not in kinds]:
        raise UserError(f"--lora_targets names {unknown[0]}, and this model has only {','.join(kinds)}.")
    num_blocks = config.num_hidden_layers
    first_block = num_blocks - (last_blocks or num_blocks)
    if first_block < 0:
        raise UserError(f"--lora_layers is {last_blocks}, and this model has only {num_blocks}.")
    return [name for name in layers if name.rpartition(".")[2] in (targets or kinds) and _block_of(name) >= first_block]


def _block_of(layer: str) -> int:
    return next(int(part) for part in layer.split(".") if part.isdigit())


def new_adapter(config: Config, names: Iterable[str], rank: int, alpha: float, dropout: float, seed: int) -> Adapter:
    """Return an adapter for the named layers. B starts at zero, so the model starts unchanged."""
    layers = config.structure.linear_layers
    generator = torch.Generator().manual_seed(seed)
    matrices = {}
    for name in names:
        outputs, inputs = layers[name]
        a = torch.empty(rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
        matrices[name] = (a, torch.zeros(outputs, rank))
    return Adapter(rank, alpha, dropout, matrices)


def attach(model: Backbone, adapter: Adapter) -> Adapter:
    """Freeze the model and add the adapter, unmerged. Return it with the matrices that the model now trains."""
    model.requires_grad_(False)
    device = next(model.parameters()).device
    attached = {}
    for name, pair in adapter.matrices.items():
        a, b = (matrix.to(device, model.dtype, copy=True) for matrix in pair)
        layer = AdaptedLinear(model.decoder.get_submodule(name), a, b, adapter.scale, adapter.dropout)
        model.decoder.set_submodule(name, layer)
        attached[name] = (layer.a, layer.b)
    head = dict(model.score.requires_grad_().named_parameters("score")) if model.score else {}
    return Adapter(adapter.rank, adapter.alpha, adapter.dropout, attached, head)


@contextmanager
def swapped_adapter(attached: Adapter, replacement: Adapter | None) -> Iterator[None]:
    """Temporarily give an attached adapter the values of another one. With None, the model is its base again."""
    original = {matrix: matrix.data for pair in attached.matrices.values() for matrix in pair}
    try:
        for name, pair in attached.matrices.items():
            values = replacement.matrices[name] if replacement else map(torch.zeros_like, pair)
            for matrix, value in zip(pair, values, strict=True):
                matrix.data = value.to(matrix)
        yield
    finally:
        for matrix, value in original.items():
            matrix.data = value
